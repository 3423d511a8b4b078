"""Stock Lightning is the independent answer: the same hooks, logs and weights."""

import inspect
from functools import partial

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.tuner import Tuner
from pytorch_lightning.utilities import CombinedLoader
from torch.utils.data import DataLoader, IterableDataset

from restrike import Callback, Trainer, seed_everything
from support import loaders
from support.runs import BARE, QUIET, Recorder, TraceLogger

CALLBACK_HOOKS = [name for name in vars(Callback) if name.startswith("on_") or name in ("setup", "teardown")]
MODULE_HOOKS = [
    *(name for name in dir(pl.LightningModule) if name.startswith("on_") and name != "on_gpu"),
    *("setup", "teardown", "prepare_data", "backward", "optimizer_step", "optimizer_zero_grad", "lr_scheduler_step"),
    *("configure_gradient_clipping", "transfer_batch_to_device", "train_dataloader", "val_dataloader"),
]


def fixed(size=loaders.SIZE, **options):
    return DataLoader(loaders.Fixed(size), batch_size=4, **options)


class Unsized(IterableDataset):
    def __iter__(self):
        return map(loaders.sample, range(loaders.SIZE))


def noting(name, hook):
    def wrapper(self, *args, **kwargs):
        module = args[1] if isinstance(self, Callback) else self
        trainer = module.trainer
        numbers = [arg for arg in args if type(arg) is int]
        where = (trainer.current_epoch, trainer.global_step, trainer.is_last_batch, str(trainer.state.stage))
        module.trace.append((type(self).__name__, name, numbers, *where, module.training, torch.is_grad_enabled()))
        return hook(self, *args, **kwargs)

    wrapper.__signature__ = inspect.signature(hook)
    return wrapper


Listener = type("Listener", (Callback,), {name: noting(name, getattr(Callback, name)) for name in CALLBACK_HOOKS})


class Everything(type("Noting", (Recorder,), {name: noting(name, getattr(Recorder, name)) for name in MODULE_HOOKS})):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        loss = self.loss(batch, self.val_accuracy)
        self.log("val_loss", loss, on_step=True, batch_size=len(batch["y"]))
        return loss

    test_step = validation_step

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return self.net(batch["x"].to(self.dtype)).tolist()

    def test_dataloader(self):
        return self.make_val()

    predict_dataloader = test_dataloader


class Manual(Everything):
    def __init__(self, *args):
        super().__init__(*args)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(loss := super().training_step(batch, batch_idx))
            optimizer.step()
        return loss

    def configure_optimizers(self):
        return [torch.optim.SGD(layer.parameters(), lr=0.1) for layer in (self.net[0], self.net[3])]


class SecondOrder(Everything):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), max_iter=2)


class Skipping(Everything):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if (self.current_epoch, batch_idx) == (0, 3) else None

    def training_step(self, batch, batch_idx):
        return None if batch_idx == 1 else {"loss": super().training_step(batch, batch_idx), "extra": 1}


class OwnIterator(Everything):
    def training_step(self, dataloader_iter):
        batch, batch_idx, _ = next(dataloader_iter)
        self.trace.append((batch_idx, dataloader_iter.done, dataloader_iter.fetched, dataloader_iter.length))
        return self.loss(batch, self.accuracy)


class NothingOverridden(Recorder):
    """Takes the loop's shortest way."""

    predict_step, test_step = Everything.predict_step, Recorder.validation_step
    test_dataloader = predict_dataloader = Recorder.val_dataloader

    def on_validation_start(self):
        self.trace.append({name: value.item() for name, value in self.trainer.callback_metrics.items()})


class Rebinding(NothingOverridden):
    def doubled_step(self, batch, batch_idx):
        return 2 * Recorder.training_step(self, batch, batch_idx)

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 2:
            self.training_step = self.doubled_step if self.current_epoch == 0 else super().training_step

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.on_after_backward = lambda: self.trace.append(("assigned after", batch_idx))

    def on_test_batch_end(self, outputs, batch, batch_idx):
        self.trainer.callbacks = self.trainer.callbacks[1:]

    def on_predict_batch_end(self, outputs, batch, batch_idx):
        self.on_predict_batch_start = lambda *_: self.trace.append("assigned in prediction")

    def on_validation_batch_start(self, batch, batch_idx):
        if batch_idx == 0:
            vars(self).pop("spare", None)  # so that the number of attributes stays
            self.on_after_batch_transfer = lambda batch, _: self.trace.append("assigned transfer") or batch

    def on_validation_start(self):
        self.spare = None


def stopping_in(*hooks):
    def stop(self, *arguments):
        if arguments[-1] == 1:
            raise StopIteration

    return type("Stopping", (NothingOverridden,), dict.fromkeys(hooks, stop))


CASES = {
    "hooks that change inside a pass": {"module": Rebinding},
    **{
        f"StopIteration at a batch's {edge}": {
            "module": stopping_in(*(f"on_{word}_batch_{edge}" for word in ("train", "validation", "test", "predict")))
        }
        for edge in ("start", "end")
    },
    "nothing overridden": {"module": NothingOverridden, "log_every_n_steps": 3},
    "nothing overridden, clipped": {
        "module": NothingOverridden,
        "gradient_clip_val": 0.05,
        "accumulate_grad_batches": 2,
    },
    "defaults": {},
    "accumulation and clipping": {"accumulate_grad_batches": 3, "gradient_clip_val": 0.05, "log_every_n_steps": 2},
    "intervals and limits": {"val_check_interval": 0.5, "limit_train_batches": 4, "limit_val_batches": 1},
    "validation across epochs": {"val_check_interval": 4, "check_val_every_n_epoch": None},
    "every other epoch": {"check_val_every_n_epoch": 2, "max_epochs": 3, "reload_dataloaders_every_n_epochs": 2},
    "max_steps": {"max_steps": 7, "max_epochs": -1},
    "fast_dev_run": {"fast_dev_run": 2},
    "overfit": {"overfit_batches": 2, "train": partial(fixed, shuffle=True)},
    "bf16": {"precision": "bf16-mixed"},
    "double": {"precision": "64-true", "inference_mode": False},
    "profiled": {"profiler": "simple"},
    "drawing in this process": {"train": partial(loaders.shuffled, shuffle=False)},
    "first shuffle": {"train": loaders.shuffled, "max_epochs": 1},
    "own sampler": {"train": loaders.QUIET["weighted sampler"]},
    "persistent workers": {"train": partial(fixed, num_workers=1, persistent_workers=True)},
    "no length": {"train": lambda: DataLoader(Unsized(), batch_size=4), "accumulate_grad_batches": 2},
    "several loaders": {"train": lambda: {"a": fixed(), "b": fixed(7)}, "val": lambda: [fixed(5), fixed(9)]},
    "min_size": {"train": lambda: CombinedLoader([fixed(), fixed(9)], "min_size")},
    "max_size": {"train": lambda: CombinedLoader([fixed(9), fixed()], "max_size")},
    "manual": {"module": Manual},
    "closure": {"module": SecondOrder},
    "skipped steps": {"module": Skipping},
    "dataloader_iter": {"module": OwnIterator},
    "stock strategy": {"strategy": pl.strategies.SingleDeviceStrategy},
}


def record(trainer_class, module=Everything, train=fixed, val=lambda: fixed(6), strategy=lambda: "auto", **flags):
    seed_everything(3)
    model = module(train, val)
    flags = {**QUIET, "max_epochs": 2, "log_every_n_steps": 1, "enable_checkpointing": False, **flags}
    trainer = trainer_class(callbacks=[Listener()], logger=TraceLogger(model.trace), strategy=strategy(), **flags)
    trainer.fit(model)
    results = [trainer.validate(model, verbose=False), trainer.test(model, verbose=False), trainer.predict(model)]
    weights = {name: value.tolist() for name, value in model.state_dict().items()}
    return model.trace, results, weights, trainer.fit_loop.state_dict()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", CASES)
def test_hooks_logs_results_weights_and_counters(case):
    if case == "skipped steps" and not hasattr(pl.callbacks, "EMAWeightAveraging"):
        pytest.skip("before 2.6, Lightning does not step its schedulers when an epoch is cut short; we always do")
    for ours, stock in zip(record(Trainer, **CASES[case]), record(pl.Trainer, **CASES[case]), strict=True):
        assert ours == stock


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_validation_end", "on_train_epoch_end"])
def test_checkpoint_callbacks_run_after_the_modules_hook(hook):
    heard = []
    saver = type("Saver", (pl.callbacks.Checkpoint,), {hook: lambda *args: heard.append("saver")})()
    module = type("Module", (Recorder,), {hook: lambda *args: heard.append("module")})()
    other = pl.callbacks.LambdaCallback(**{hook: lambda *args: heard.append("other")})
    Trainer(fast_dev_run=True, callbacks=[saver, other], logger=False, **QUIET).fit(module)
    assert heard == ["other", "module", "saver"]


class Tunable(Recorder):
    def __init__(self):
        super().__init__(val=list)
        self.lr, self.batch_size = 0.1, 2

    def train_dataloader(self):
        return DataLoader(loaders.Fixed(), batch_size=self.batch_size)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr)


@pytest.mark.slow
def test_the_tuner_finds_the_same():
    found = []
    for trainer_class in (Trainer, pl.Trainer):
        seed_everything(3)
        model, trainer = Tunable(), trainer_class(max_epochs=9, **BARE)
        losses = Tuner(trainer).lr_find(model, num_training=30).results["loss"]
        size = Tuner(trainer).scale_batch_size(model, max_trials=3)
        trainer.fit(model)
        found.append((losses, model.lr, size, trainer.global_step))
    assert found[0] == found[1]


def test_profilers_name_the_same_actions():
    actions = []
    for trainer_class in (Trainer, pl.Trainer):
        trainer = trainer_class(max_epochs=1, profiler="simple", **BARE)
        trainer.fit(Recorder())
        actions.append({name.replace("Plugin", "Strategy") for name in trainer.profiler.recorded_durations})
    assert actions[0] == actions[1]


def test_arguments_come_from_the_environment_too(monkeypatch):
    monkeypatch.setenv("PL_TRAINER_MAX_STEPS", "7")
    assert (Trainer(**BARE).max_steps, Trainer(max_steps=3, **BARE).max_steps) == (7, 3)


def test_data_that_runs_dry_does_not_spin_for_ever():
    trainer = Trainer(max_steps=100, **BARE)
    with pytest.warns(UserWarning, match="gave no batch"):
        trainer.fit(Recorder(lambda: (batch for batch in fixed()), list))
    assert trainer.global_step == 5


@pytest.mark.parametrize(
    "kind",
    [
        lambda: DataLoader,
        lambda: type("Subclass", (DataLoader,), {}),
        lambda: pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader,
    ],
    ids=["plain", "subclass", "torchdata"],
)
def test_prediction_takes_a_loader_whose_arguments_were_given_by_position(kind):
    class Indices(pl.callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, batch_indices, *rest):
            written.append(batch_indices)

    class Positional(Recorder):
        def predict_dataloader(self):
            return loader_class(loaders.Fixed(5), 2, False, drop_last=True)

        def predict_step(self, batch):
            return batch["index"].tolist()

    written, loader_class = [], kind()
    assert Trainer(callbacks=[Indices()], **BARE).predict(Positional()) == written == [[0, 1], [2, 3], [4]]


def test_the_users_combined_loader_has_its_length_during_a_fit():
    combined, lengths = CombinedLoader([fixed(), fixed(9)], "min_size"), []
    note = pl.callbacks.LambdaCallback(on_train_batch_end=lambda *_: lengths.append(len(combined)))
    Trainer(max_epochs=1, callbacks=[note], **BARE).fit(Recorder(lambda: combined))
    assert lengths == [3, 3, 3] and len(list(iter(combined))) == 3
