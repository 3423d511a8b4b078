import copy
import os
import pickle
import signal
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

jax = pytest.importorskip("jax")
optax = pytest.importorskip("optax")

from jax import numpy as jnp  # noqa: E402

from restrike import Callback, JaxModule, Trainer  # noqa: E402
from restrike.compat.results import Results  # noqa: E402
from restrike.data import Pipeline, readers  # noqa: E402
from restrike.data.jax import data_iterator  # noqa: E402
from restrike.plugins.jax import JaxPlugin  # noqa: E402
from support.runs import BARE, Recorder, TraceLogger, run  # noqa: E402

X = np.random.default_rng(0).standard_normal((22, 3), np.float32)
Y = X @ np.float32([1, -2, 3])
ADAM = optax.adam(optax.exponential_decay(0.1, 1, 0.9))


def rows(size=22, **settings):
    return Pipeline(readers.arrays(x=X[:size], y=Y[:size]), **{"batch_size": 4, "shuffle": True, **settings})


def first_params():
    return {"w": jnp.full(3, 0.5), "b": jnp.zeros(())}


def loss(params, batch, key):
    x = batch["x"] if key is None else batch["x"] * jax.random.bernoulli(key, 0.8, batch["x"].shape)
    error = x @ params["w"] + params["b"] - batch["y"]
    return (error**2).mean(), {"distance": abs(error)}


class Line(JaxModule):
    def __init__(self, optimizer=ADAM, params=None, loss=loss):
        super().__init__(params or first_params(), jax.random.key(3))
        self.optimizer, self.loss, self.trace = optimizer, loss, []

    def forward(self, params, batch):
        return batch["x"] @ params["w"] + params["b"]

    def configure_optimizers(self):
        return self.optimizer


class Remembering(JaxModule):
    def __init__(self, params, rate=0.1):
        super().__init__(params)
        self.save_hyperparameters()

    def configure_optimizers(self):
        return optax.sgd(self.hparams.rate)


class Traced(Line):
    def train_dataloader(self):
        return rows(20)

    def val_dataloader(self):
        return rows(8)

    def on_train_epoch_start(self):
        self.trace_starts = True  # an overridden start hook makes a resume load the weights twice

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.trace.append((self.global_step, batch["index"].tolist(), outputs["loss"].item()))


@partial(jax.jit, static_argnums=(0, 5, 6))
def step(optimizer, state, key, total, batch, accumulation, update):
    (params, moments), (key, step_key) = state, jax.random.split(key)
    value, gradients = jax.value_and_grad(lambda params: loss(params, batch, step_key)[0] / accumulation)(params)
    total = gradients if total is None else jax.tree.map(jnp.add, total, gradients)
    if update:
        updates, moments = optimizer.update(total, moments, params)
        params, total = optax.apply_updates(params, updates), None
    return (params, moments), key, total, value * accumulation


def by_hand(pipeline, epochs=2, accumulation=1, optimizer=ADAM):
    state, key, total, losses = (first_params(), optimizer.init(first_params())), jax.random.key(3), None, []
    iterator = pipeline.iterator(output="numpy")
    for _ in range(epochs):
        for number, batch in enumerate(iterator, 1):
            update = number % accumulation == 0 or number == len(iterator)
            state, key, total, value = step(optimizer, state, key, total, batch, accumulation, update)
            losses.append(value.item())
    return state[0], losses


def fit(module, *loaders, **flags):
    trainer = Trainer(**{**BARE, "devices": 1, "max_epochs": 2, **flags})
    trainer.fit(module, *loaders)
    return trainer


def plain(tree):
    return jax.tree.map(lambda leaf: leaf.tolist(), tree)


def assert_close(tree, expected):
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5), tree, expected)


def test_equals_a_hand_written_loop_and_logs_its_values():
    given, logged = first_params(), []
    trainer = fit(module := Line(params=given), rows(), rows(10), logger=TraceLogger(logged), log_every_n_steps=4)
    params, losses = by_hand(rows())
    assert plain(module.params) == plain(params)
    assert plain(given) == plain(first_params())  # the user's arrays were not donated
    steps = [(step, values["train_loss_step"]) for _, step, values in logged if "train_loss_step" in values]
    assert steps == [(step, losses[step]) for step in (3, 7, 11)]
    metrics, error = trainer.callback_metrics, X[:10] @ np.asarray(params["w"]) + np.asarray(params["b"]) - Y[:10]
    assert metrics["train_loss_step"] == losses[-1]
    assert metrics["train_loss_epoch"] == pytest.approx(np.average(losses[6:], weights=[4] * 5 + [2]))
    assert_close([metrics["val_loss"], metrics["val_distance"]], [(error**2).mean(), abs(error).mean()])


@settings(derandomize=True, deadline=None, max_examples=3, database=None)
@given(st.integers(5, 22), st.integers(1, 4), st.sampled_from([1, 2, 4]))
def test_accumulation_and_devices_follow_the_hand_written_loop(size, accumulation, devices):
    trainer = fit(module := Line(), rows(size), accumulate_grad_batches=accumulation, devices=devices)
    assert_close(module.params, by_hand(rows(size), accumulation=accumulation)[0])
    assert trainer.global_step == trainer.estimated_stepping_batches == 2 * -(-size // (4 * accumulation))
    assert module.params["w"].devices() == set(jax.devices("cpu")[:devices])


def test_batches_are_split_and_old_parameters_are_donated():
    seen, shards = [], []

    def inspecting(params, batch, key):
        shape = batch["x"].shape
        jax.debug.inspect_array_sharding(batch["x"], callback=lambda found: shards.append(found.shard_shape(shape)))
        return loss(params, batch, key)

    class Watch(Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            seen.append(module.params["w"])
            module.log("rows", jnp.float32(len(batch["x"])), on_epoch=True)

    trainer = fit(Line(loss=inspecting), rows(batch_size=8), devices="auto", max_epochs=1, callbacks=[Watch()])
    assert set(shards) == {(2, 3), (6, 3)}  # the last batch has 6 rows, which 4 devices cannot share
    assert [weights.is_deleted() for weights in seen] == [True, True, False]
    assert trainer.callback_metrics["rows_epoch"] == pytest.approx((8 * 8 + 8 * 8 + 6 * 6) / 22)


def test_a_value_is_waited_for_only_when_it_is_needed(monkeypatch):
    """The device is made to look busy for ever, and the test notes at which steps values are taken all the same."""
    taken, log = set(), Results.log
    monkeypatch.setattr(type(jnp.zeros(1)), "is_ready", lambda array: False)

    def noting(*args, **kwargs):
        taken.add(module.global_step)
        log(*args, **kwargs)

    class Reader(Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if trainer.global_step == 2:
                assert trainer.callback_metrics["train_loss_step"] == outputs["loss"].item()

    monkeypatch.setattr(Results, "log", noting)
    flags = {"logger": TraceLogger([]), "log_every_n_steps": 7, "enable_progress_bar": True, "callbacks": [Reader()]}
    fit(module := Line(), rows(batch_size=2), max_epochs=1, **flags)
    assert taken == {2, 7, 11}  # by the callback, the logger and the end of the epoch


@pytest.mark.parametrize(
    "flags", [{"devices": 1, "accumulate_grad_batches": 2, "val_check_interval": 3}, {"devices": 4}]
)
def test_resumes_exactly(tmp_path, flags):
    unbroken = run(Traced, tmp_path / "unbroken", log_every_n_steps=2, **flags)
    for number in (2, 5, 6):  # with accumulation: half an update, the last batch, the end of the epoch
        path, done = unbroken.saves[number]
        saved = torch.load(path, weights_only=True)
        assert list(saved["state_dict"]) == ["params.b", "params.w"]
        resumed = run(Traced, tmp_path / str(number), resume=path, most=0, log_every_n_steps=2, **flags)
        assert resumed.trace == unbroken.trace[done:] and resumed.ending == unbroken.ending
        assert not resumed.warnings


def test_resumes_on_other_devices_and_refuses_another_optimizer(tmp_path):
    unbroken = run(Traced, tmp_path / "unbroken", devices=4, most=2)
    path = unbroken.saves[1][0]
    assert_close(run(Traced, tmp_path / "two", resume=path, most=0, devices=2).module.params, unbroken.module.params)
    with pytest.raises(ValueError, match=r"optimizer state does not fit.*optimizer\.0\.count is gone"):
        run(partial(Traced, optax.sgd(0.1)), tmp_path / "sgd", resume=path)
    with pytest.raises(RuntimeError, match=r"params\.w had shape \(3,\) and now has \(2,\)"):
        Line.load_from_checkpoint(path, params={"w": jnp.ones(2), "b": 0.0})
    with pytest.raises(RuntimeError, match=r'(?s)Missing.*"params\.v".*Unexpected.*"params\.w"'):
        Line.load_from_checkpoint(path, params={"v": jnp.ones(3), "b": 0.0})


def test_a_signal_saves_and_the_run_goes_on_with_bfloat16_and_keys_in_the_optimizer(tmp_path):
    class Preempt(Callback):
        def on_train_batch_start(self, trainer, *args):
            if trainer.global_step == 2:
                os.kill(os.getpid(), signal.SIGTERM)

    def module():
        params = {"w": jnp.ones(3, jnp.bfloat16), "b": 0.0}
        return Line(optax.chain(optax.add_noise(0.01, 0.5, jax.random.key(1)), ADAM), params)

    with pytest.raises(SystemExit):
        fit(module(), rows(20), callbacks=[Preempt()], default_root_dir=tmp_path)
    (path,) = tmp_path.rglob("*.ckpt")
    saved = torch.load(path, weights_only=True)
    assert (saved["global_step"], saved["state_dict"]["params.w"].dtype) == (3, torch.bfloat16)
    fit(resumed := module(), rows(20), resume_from_checkpoint=path)
    fit(unbroken := module(), rows(20))
    assert plain(resumed.params) == plain(unbroken.params)


def test_stock_callbacks_and_the_other_entry_points(tmp_path, capsys):
    saver = pl.callbacks.ModelCheckpoint(tmp_path, monitor="val_loss")
    callbacks = [saver, pl.callbacks.EarlyStopping("val_loss", stopping_threshold=1e9), pl.callbacks.TQDMProgressBar()]
    trainer = Trainer(max_epochs=9, accelerator="cpu", callbacks=callbacks, logger=pl.loggers.CSVLogger(tmp_path))
    trainer.fit(module := Line(), rows(20), rows(8))
    assert trainer.global_step == 5 and isinstance(trainer.training_type_plugin, JaxPlugin)
    assert "train_loss_step=" in capsys.readouterr().out
    assert plain(Line.load_from_checkpoint(saver.best_model_path).params) == plain(module.params)
    predicted = np.concatenate(trainer.predict(Line(), rows(10, shuffle=False), ckpt_path=saver.best_model_path))
    assert_close(predicted, X[:10] @ np.asarray(module.params["w"]) + np.asarray(module.params["b"]))
    filled, partial_last = trainer.test(module, [rows(10, last_batch="fill"), rows(7)], verbose=False)
    distances = abs(predicted - Y[:10])
    assert filled["test_distance/dataloader_idx_0"] == pytest.approx(distances.mean(), rel=1e-5)
    assert partial_last["test_distance/dataloader_idx_1"] == pytest.approx(distances[:7].mean(), rel=1e-5)


@pytest.mark.filterwarnings("error:You defined a `validation_step`")
@pytest.mark.parametrize("source", ["DataLoader", "decorated", "reset hook"])
def test_other_sources(source):
    class Doubling(JaxPlugin):
        def on_reset_train_dataloader(self, dataloader):
            return dataloader.pipeline.replace(batch_size=4)

    samples = [{"x": x, "y": y, "name": "text", "small": torch.ones(2).bfloat16()} for x, y in zip(X, Y, strict=True)]
    loader = {
        "DataLoader": DataLoader(samples[:20], batch_size=4),
        "decorated": data_iterator(rows)(20, shuffle=False),
        "reset hook": rows(20, shuffle=False, batch_size=2),
    }[source]
    plugin = (Doubling if source == "reset hook" else JaxPlugin)(jax.devices("cpu")[2:])
    fit(module := Line(), loader, plugins=[plugin], devices="auto")
    assert module.params["w"].devices() == set(jax.devices("cpu")[2:])
    assert_close(module.params, by_hand(rows(20, shuffle=False))[0])


@pytest.mark.parametrize(("algorithm", "clip"), [("norm", optax.clip_by_global_norm), ("value", optax.clip)])
def test_gradient_clipping(algorithm, clip):
    fit(module := Line(optax.sgd(0.1)), rows(8), gradient_clip_val=0.3, gradient_clip_algorithm=algorithm)
    assert_close(module.params, by_hand(rows(8), optimizer=optax.chain(clip(0.3), optax.sgd(0.1)))[0])


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: fit(Line(), rows(batch_size=6), devices=4), "batch_size=6.*among 4 JAX devices"),
        (lambda: fit(Line(), rows(), devices=5), "more than the 4 cpu device"),
        (lambda: fit(Line(), rows(), strategy="ddp"), "strategy='ddp' cannot run a JaxModule"),
        (lambda: fit(Line(), rows(), precision="bf16-mixed"), "acts on torch alone"),
        (lambda: fit(Recorder(), plugins=[JaxPlugin()]), "Recorder is none"),
        (lambda: fit(Line([ADAM]), rows()), "returned a list.*one optax optimizer"),
        (lambda: fit(Line(loss=lambda *_: (1.0, 2.0)), rows()), r"returned a tuple of \['float', 'float'\]"),
        (lambda: fit(Line(loss=lambda *_: None), rows()), "gave a NoneType for 'loss'"),
        (lambda: fit(Line(loss=lambda p, *_: p["w"]), rows()), r"shape \(3,\) for 'loss'.*each of 4 rows"),
        (lambda: fit(Line(loss=lambda *_: (1.0, {}, {"stats": 0})), rows()), r"new entries \['stats'\]"),
        (lambda: fit(line := Line(loss=lambda p, *_: line.log("b", p["b"])), rows()), "cannot work inside jit"),
        (lambda: fit(Line(), DataLoader([{"id": 2**40}])), "'id' holds int64 values"),
        (lambda: fit(line := Line(loss=lambda *_: line.current_epoch), rows()), "current_epoch cannot work inside"),
        (lambda: fit(line := Line(loss=lambda *_: line.global_step), rows()), "global_step cannot work inside"),
        (lambda: fit(Line(), data_iterator(rows, devices=jax.devices("cpu"))()), "pmap's layout"),
        (lambda: fit(Remembering(first_params()), rows()), r"ignore=\['params'\]"),
        (lambda: Line(params={"w": torch.ones(3)}), r"params\.w is a Tensor"),
        (lambda: JaxModule({}, key=0), r"Pass jax\.random\.key"),
        (lambda: JaxPlugin(devices=2), r"Trainer\(devices=2\)"),
        (lambda: type("Old", (JaxModule,), {"training_step": print}), "never calls. Define `loss"),
    ],
)
def test_mistakes_are_named(attempt, message):
    expected = (TypeError, ValueError, OverflowError, pl.utilities.exceptions.MisconfigurationException)
    with pytest.raises(expected, match=message):
        attempt()


def test_a_finished_run_that_is_resumed_and_saved_again_keeps_its_optimizer(tmp_path):
    fit(Line(), rows(8), max_epochs=1).save_checkpoint("first.ckpt")
    fit(Line(), rows(8), max_epochs=1, resume_from_checkpoint="first.ckpt").save_checkpoint("again.ckpt")
    fit(module := Line(), rows(8), resume_from_checkpoint="again.ckpt")
    assert plain(module.params) == plain(by_hand(rows(8))[0])


def test_a_counter_reaches_the_loss_in_the_batch():
    class Annealed(Line):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return {**batch, "current_epoch": self.current_epoch}

    module = Annealed(loss=lambda params, batch, key: (params["b"], {"epoch": batch["current_epoch"]}))
    assert fit(module, rows(4), max_epochs=3).callback_metrics["train_epoch_step"] == 2


def test_a_trained_module_can_be_copied_and_pickled():
    fit(module := Line(), rows(4))
    module.optimizer = module.trainer = None  # optax's closures cannot be pickled
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert plain(twin.params) == plain(module.params)


@pytest.mark.slow
def test_torch_users_do_not_import_jax():
    script = "import sys, restrike.plugins; from restrike import *; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.gpu
def test_trains_and_resumes_on_a_gpu(tmp_path):
    if jax.default_backend() != "gpu":
        pytest.skip("needs a JAX that is built for CUDA")
    flags = {"accelerator": "auto", "devices": 1}
    unbroken = run(Traced, tmp_path / "unbroken", **flags)
    assert unbroken.module.params["w"].devices() == {jax.devices()[0]}
    assert_close(unbroken.module.params, by_hand(rows(20))[0])
    assert run(Traced, tmp_path / "resumed", resume=unbroken.saves[2][0], **flags).ending == unbroken.ending
