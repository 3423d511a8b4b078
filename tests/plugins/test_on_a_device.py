"""Training and resuming on a device that is not the CPU: the stand-in of tests/support."""

import gc
import math
from collections import Counter, UserDict, namedtuple
from functools import partial
from unittest.mock import create_autospec

import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from pytorch_lightning.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint, StochasticWeightAveraging
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader

from restrike import Callback, LightningModule, Trainer, seed_everything
from restrike.accelerators import CPUAccelerator
from restrike.checkpoints.snapshot import SnapshotBuffers
from restrike.compat import cuda
from restrike.data import Pipeline, readers
from restrike.plugins import SingleDevicePlugin
from support import loaders, standin, sweeps
from support.runs import BARE, Recorder, assert_resumes_from_everywhere, run
from support.standin import on_device

DEVICE = standin.flags()


def resumes(module, folder, **options):
    on_device(lambda: assert_resumes_from_everywhere(module, folder, **DEVICE, **options) and None)


def test_the_stand_in_is_as_strict_as_a_gpu():
    def work():
        rows, host = torch.ones(3, device=standin.NAME), torch.ones(3)
        for mixing in (lambda: rows + host, lambda: torch.stack([rows[0], host[0]]), lambda: host[0].add_(rows[0])):
            with pytest.raises(RuntimeError, match="same device"):
                mixing()
        with pytest.raises(TypeError, match="numpy"):
            rows.numpy()
        before = torch.get_rng_state()
        assert torch.rand_like(rows).tolist() != torch.rand_like(rows).tolist()
        assert torch.equal(before, torch.get_rng_state())
        standin.syncs.clear()
        rows * host[0], torch.empty(3, pin_memory=True).to(rows.device, non_blocking=True)
        assert not standin.syncs
        rows[0].item(), rows.cpu(), host.to(rows.device), host.to(rows.device, non_blocking=True)
        assert len(standin.syncs) == 4

    on_device(work)


class Labels(torchmetrics.Metric):
    """Keeps one of its lists on the host, to save the device's memory."""

    def __init__(self):
        super().__init__()
        self.add_state("here", [], "cat")
        self.add_state("on_host", [], "cat")

    def update(self, labels):
        self.here.append(labels)
        self.on_host.append(labels.cpu())

    def compute(self):
        return torch.cat(self.here).tolist(), torch.cat(self.on_host).numpy().tolist()


class Normalised(Recorder):
    def __init__(self, *args):
        super().__init__(*args)
        self.net.insert(1, nn.BatchNorm1d(8))
        self.register_buffer("centre", torch.zeros(4), persistent=False)
        self.scores = torchmetrics.CatMetric(compute_on_cpu=True)
        self.labels = Labels()

    def training_step(self, batch, batch_idx):
        self.scores.update(batch["x"][:, 0])
        self.labels.update(batch["y"])
        self.trace.append(("devices", {name: one.device.type for name, one in self.trainer.callback_metrics.items()}))
        self.log("on_host", torch.tensor(float(batch_idx)), on_epoch=True)
        return super().training_step({**batch, "x": batch["x"] - self.centre}, batch_idx)

    def on_train_epoch_end(self):
        scores = self.scores.compute()
        self.trace.append(("scores", scores.device.type, scores.tolist(), self.labels.compute()))
        self.scores.reset()
        self.labels.reset()
        self.trace.append(("mean", self.trainer.callback_metrics["on_host"].device.type))


class OneScheduler(Recorder):
    def configure_optimizers(self):
        optimizers, schedulers = super().configure_optimizers()
        return optimizers, schedulers[1:]


def watchers():
    return [EarlyStopping("val_loss", patience=9), ModelCheckpoint(monitor="val_loss", save_top_k=2, save_last=True)]


def scaled():
    return [pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler(standin.NAME, growth_interval=2))]


SETUPS = {
    "callbacks": (loaders.shuffled, {"callbacks": watchers, "accumulate_grad_batches": 2, "val_check_interval": 2}),
    "pipeline": (loaders.pipeline, {"gradient_clip_val": 0.5}),
    "scaler": (loaders.shuffled, {"plugins": scaled, "accumulate_grad_batches": 3}),
    "averaging": (loaders.shuffled, {"callbacks": lambda: [StochasticWeightAveraging(0.01, 1, device=None)]}),
}


@pytest.mark.parametrize("name", ["callbacks", "pipeline", *map(sweeps.slow, list(SETUPS)[2:])])
def test_it_resumes_bit_for_bit(name, tmp_path):
    source, options = SETUPS[name]
    resumes(partial(OneScheduler if name == "averaging" else Normalised, source), tmp_path, **options)


@pytest.mark.slow
def test_a_save_inside_validation_repeats_it_and_goes_on_exactly(tmp_path):
    def work():
        unbroken = run(Normalised, tmp_path, hooks=["on_validation_batch_end"], **DEVICE)
        path, done = unbroken.saves[1]
        resumed = run(Normalised, tmp_path, resume=path, hooks=["on_validation_batch_end"], most=0, **DEVICE)
        assert resumed.trace == unbroken.trace[done - 2 :] and resumed.ending == unbroken.ending

    on_device(work)


@pytest.mark.slow
def test_every_stage_gives_what_lightning_gives():
    class Staged(Recorder):
        test_step = Recorder.validation_step

        def predict_step(self, batch):
            return self.net(batch["x"]).tolist()

    def stages(trainer_class):
        seed_everything(1)
        data = DataLoader(loaders.Fixed(), batch_size=4)
        strategy = pl.strategies.SingleDeviceStrategy(torch.device(standin.NAME, 0))
        trainer = trainer_class(
            **{**BARE, **DEVICE, "strategy": strategy} if trainer_class is pl.Trainer else {**BARE, **DEVICE},
            max_epochs=1,
        )
        trainer.fit(model := Staged(), data, data)
        return model.trace, trainer.test(model, data, verbose=False), trainer.predict(model, data)

    ours, theirs = on_device(lambda: (stages(Trainer), stages(pl.Trainer)))
    assert ours == theirs


class Average(Callback):
    """As the usual EMA callback: it loads its weights on the CPU, and moves them when training starts."""

    weights = None

    def on_train_start(self, trainer, module):
        self.weights = [one.detach().to(module.device, copy=True) for one in self.weights or module.parameters()]

    def on_train_batch_end(self, trainer, module, *args):
        self.weights = [old.lerp(new.detach(), 0.1) for old, new in zip(self.weights, module.parameters(), strict=True)]
        module.trace.append(("average", self.weights[0].tolist()))

    def state_dict(self):
        return {"weights": self.weights}

    def load_state_dict(self, state):
        self.weights = state["weights"]


def test_what_a_start_hook_moved_to_the_device_stays_there(tmp_path):
    resumes(Recorder, tmp_path, callbacks=lambda: [Average()], hooks=["on_train_batch_end"], max_epochs=1)


def test_epoch_outputs_return_to_their_own_devices(tmp_path):
    class Collecting(Recorder):
        def on_train_epoch_start(self):
            self.outputs = []

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.outputs.append({"loss": outputs["loss"], "labels": batch["y"].cpu()})

        def on_train_epoch_end(self):
            losses, labels = ([output[key] for output in self.outputs] for key in ("loss", "labels"))
            self.trace.append(("epoch", torch.stack(losses).tolist(), torch.cat(labels).numpy().tolist()))

    resumes(Collecting, tmp_path, hooks=["on_train_batch_end"], max_epochs=1)


class Named(dict):
    def __init__(self, name, **members):
        super().__init__(**members)
        self.name = name

    def to(self, device):
        return Named(self.name, **{key: member.to(device) for key, member in self.items()})


class Encoding(UserDict):
    """As a tokenizer's `BatchEncoding`, which has more than its items."""

    word_ids = None

    def to(self, device):
        self.data = {key: member.to(device) for key, member in self.items()}
        return self


def test_a_batch_of_any_class_arrives_whole():
    tensordict = pytest.importorskip("tensordict")

    def work():
        x, encoding, pair = torch.ones(3), Encoding(x=torch.ones(3)), namedtuple("Pair", "x y")
        encoding.word_ids = [0, 0, 1]
        batch = [tensordict.TensorDict({"x": x}, [3]), encoding, Named("mine", x=x), pack_sequence([x]), pair(x, "y")]
        table, encoding, named, packed, pair = SingleDevicePlugin(standin.NAME).batch_to_device(batch)
        assert (table.batch_size, encoding.word_ids, named.name) == ((3,), [0, 0, 1], "mine")
        assert {one.device.type for one in (table["x"], encoding["x"], named["x"], packed.data, pair.x)} == {
            standin.NAME
        }
        assert packed.batch_sizes.device.type == "cpu"

    on_device(work)


class Plain(LightningModule):
    """Its own code never waits for the device."""

    def __init__(self, width=2):
        super().__init__()
        self.net = nn.Linear(4, width)

    def training_step(self, batch, batch_idx):
        loss = self.net(batch["x"]).square().mean()
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        return loss

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def syncs_in_ordinary_steps(module, data, **flags):
    """From the end of the third batch to the end of the eighth, in which nothing is saved or written to a logger."""
    marks = []
    marking = LambdaCallback(on_train_batch_end=lambda *args: marks.append(len(standin.syncs)))
    trainer = Trainer(max_epochs=1, callbacks=[marking], default_root_dir=type(data).__name__, **{**DEVICE, **flags})
    trainer.fit(module, data, ckpt_path="auto")
    return Counter(standin.syncs[marks[2] : marks[7]])


@pytest.mark.parametrize("count", [1, 2])
def test_an_ordinary_step_never_waits_for_the_device(count):
    def work():
        flags = {**standin.flags(count), "gradient_clip_val": 1, "accumulate_grad_batches": 2}
        pipeline = Pipeline(readers.arrays(x=torch.ones(40, 4).numpy()), batch_size=2, shuffle=True)
        sources = DataLoader(loaders.Fixed(40), batch_size=2), pipeline
        return [syncs_in_ordinary_steps(Plain(), source, **flags) for source in sources]

    assert standin.on_devices(count, work) == [[{}, {}]] * count


def test_a_step_that_reads_a_value_is_counted():
    class Reading(Plain):
        def on_train_batch_end(self, outputs, *args):
            outputs["loss"].item()

    counted = on_device(lambda: syncs_in_ordinary_steps(Reading(), DataLoader(loaders.Fixed(20), batch_size=2)))
    assert [(place.partition(":")[2], count) for place, count in counted.items()] == [("on_train_batch_end", 5)]


def test_dalis_host_outputs_cross_without_a_wait(tmp_path):
    pytest.importorskip("nvidia.dali", reason="needs the dali extra")
    from support.dali import Samples

    def work():
        for pipeline in (samples.file(batch_size=2), samples.coco(batch_size=2)):
            with pipeline.iterator(device=standin.NAME) as iterator:
                standin.syncs.clear()
                batches = list(iterator)
            assert not standin.syncs
            assert {value.device.type for batch in batches for value in batch.values()} == {standin.NAME}
            with pipeline.iterator() as on_host:
                torch.testing.assert_close(batches, list(on_host), rtol=0, atol=0, check_device=False)

    samples = Samples(tmp_path, 7)
    on_device(work)


@pytest.mark.parametrize("kind", ["cuda", "mps", "xpu"])
def test_each_kind_of_generator_is_called_as_torch_declares_it(kind, monkeypatch):
    backend, device, state = pytest.importorskip(f"torch.{kind}"), torch.device(kind, 0), torch.ones(16).byte()
    read, write = create_autospec(backend.get_rng_state, return_value=state), create_autospec(backend.set_rng_state)
    monkeypatch.setattr(backend, "get_rng_state", read)
    monkeypatch.setattr(backend, "set_rng_state", write)
    if kind != "mps":
        assert backend.is_initialized() or CPUAccelerator().get_random_state(device) is None
        monkeypatch.setattr(backend, "is_initialized", lambda: True)
    CPUAccelerator().set_random_state(CPUAccelerator().get_random_state(device), device)
    assert write.call_args.args[0] is state


class Recurrent(Recorder):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 4, num_layers=2, dropout=0.5)

    def loss(self, batch, metric):
        return super().loss({**batch, "x": self.lstm(batch["x"])[0]}, metric)


def test_cudnns_dropout_resumes_exactly_or_warns(tmp_path):
    def work():
        options = {**DEVICE, "hooks": ["on_train_batch_end"], "max_epochs": 1}
        unbroken = run(Recurrent, tmp_path, **options)
        resumed = run(Recurrent, tmp_path, resume=unbroken.saves[1][0], most=0, **options)
        assert resumed.ending != unbroken.ending
        assert ["['lstm']" in message and "deterministic=True" in message for message in resumed.warnings] == [True]
        assert_resumes_from_everywhere(Recurrent, tmp_path, deterministic=True, **options)

    on_device(work)


@pytest.mark.slow
def test_a_checkpoint_moves_between_kinds_of_device(tmp_path):
    def work():
        options = {"hooks": ["on_train_batch_end"], "max_epochs": 1, "accumulate_grad_batches": 2, "most": 1}
        for number, (before, after) in enumerate([(DEVICE, {}), ({}, DEVICE), (DEVICE, DEVICE)]):
            path = run(Recorder, tmp_path / str(number), **before, **options).saves[0][0]
            if before is after:  # another kind of generator has a state of another size
                checkpoint = torch.load(path)
                checkpoint["restrike"]["ranks"][0]["components"]["rng"]["device"] = torch.zeros(16, dtype=torch.uint8)
                torch.save(checkpoint, path)
            assert run(Recorder, tmp_path / "resumed", resume=path, **after, **options).trainer.global_step == 3

    on_device(work)


def test_a_background_save_pins_its_own_size_and_gives_it_back(tmp_path):
    def work():
        from support.standin.cuda import allocated, registered

        def note(*args):
            trainer.wait_for_checkpoints()
            held.append(sum(registered.values()) + sum(size for size in allocated.values() if size > 4096))

        held, model, saver = [], Plain(width=1100), ModelCheckpoint(tmp_path, "last", every_n_train_steps=1)
        callbacks = [saver, LambdaCallback(on_train_end=note, on_train_epoch_end=note)]
        flags = {**BARE, **DEVICE, "enable_checkpointing": True, "max_epochs": 1}
        trainer = Trainer(async_checkpoints=True, callbacks=callbacks, **flags)
        gc.disable()
        trainer.fit(model, DataLoader(loaders.Fixed(), batch_size=6))
        assert held == [3 * sum(4 * math.prod(one.shape) for one in model.parameters()), 0]  # with Adam's two moments
        torch.testing.assert_close(torch.load(saver.best_model_path)["state_dict"], model.state_dict(), rtol=0, atol=0)

    on_device(work)


def test_a_snapshot_of_a_device_without_pinned_memory_is_on_the_host():
    """As on Apple's MPS, which the writing thread must not use."""

    def work():
        cuda.DEVICE_TYPES.remove(standin.NAME)
        weights = torch.arange(2000.0).to(standin.NAME)
        snapshot = SnapshotBuffers().take([weights, weights[1::2], weights])
        weights.zero_()
        expected = torch.arange(2000.0)
        torch.testing.assert_close(snapshot.load(), [expected, expected[1::2], expected], rtol=0, atol=0)

    on_device(work)


def test_a_learning_rate_on_the_device_returns_there(tmp_path):
    class Scheduled(Recorder):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), torch.tensor(0.1, device=self.device))
            schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            rates = [self.optimizers().param_groups[0]["lr"], *self.lr_schedulers().base_lrs]
            self.trace[-1] = [(rate.device.type, rate.item()) for rate in rates]
            return loss

    resumes(Scheduled, tmp_path, hooks=["on_train_batch_end"], max_epochs=1)
