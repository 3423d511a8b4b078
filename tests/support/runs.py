"""A small module that records all that the resume contract covers, and the means to run and resume it."""

import functools
import os
import random
import warnings
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torchmetrics
from lightning_fabric.utilities import registry
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.loggers import Logger
from torch import nn
from torch.utils.data import DataLoader

from restrike import Callback, LightningModule, ResumeWarning, Trainer, seed_everything
from restrike.checkpoints import step_notes
from restrike.loops import self_check, verdict
from support import loaders, sweeps

# Each new Trainer would read every installed package's metadata, and the tests make thousands.
if hasattr(registry, "entry_points"):
    registry.entry_points = functools.cache(registry.entry_points)

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
BARE = {**QUIET, "logger": False, "enable_checkpointing": False}
NOTED = "noted"  # see `run`


def scramble():
    seed = int.from_bytes(os.urandom(4), "little")
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def samples(trace, epoch=0):
    return [index for entry in trace if entry[:2] == ("train", epoch) for index in entry[5]]


def merged(batch):
    """One batch out of a CombinedLoader's several."""
    if isinstance(batch, dict) and "x" in batch:
        return batch
    parts = [part for part in (batch.values() if isinstance(batch, dict) else batch) if part is not None]
    return {key: torch.cat([part[key] for part in parts]) for key in ("x", "y", "index")}


class Recorder(LightningModule):
    def __init__(self, train=loaders.shuffled, val=lambda: DataLoader(loaders.Noisy(6), batch_size=3), dropout=0.3):
        super().__init__()
        self.make_train, self.make_val = train, val
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(dropout), nn.Tanh(), nn.Linear(8, 2))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=2)
        self.val_accuracy = torchmetrics.Accuracy("multiclass", num_classes=2)
        self.trace = []

    def train_dataloader(self):
        return self.make_train()

    def val_dataloader(self):
        return self.make_val()

    def loss(self, batch, metric):
        logits = self.net(batch["x"].to(self.dtype))
        metric(logits.float(), batch["y"])
        return nn.functional.cross_entropy(logits, batch["y"])

    def training_step(self, batch, batch_idx):
        batch = merged(batch)
        loss = self.loss(batch, self.accuracy)
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=len(batch["y"]))
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx="max")
        self.log("accuracy", self.accuracy, on_step=True, on_epoch=True)
        rates = [optimizer.param_groups[0]["lr"] for optimizer in self.trainer.optimizers]
        where = (self.current_epoch, batch_idx, self.global_step, self.trainer.is_last_batch)
        self.trace.append(("train", *where, batch["index"].tolist(), batch["x"].tolist(), loss.item(), rates))
        return loss

    def validation_step(self, batch, batch_idx):
        loss = self.loss(batch, self.val_accuracy)
        self.log_dict({"val_loss": loss, "val_accuracy": self.val_accuracy}, batch_size=len(batch["y"]))
        self.trace.append(("validate", self.global_step, batch_idx, loss.item()))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.05)
        each_step = {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}
        return [optimizer], [each_step, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)]


class TraceLogger(Logger):
    name, version = "trace", 0

    def __init__(self, trace):
        super().__init__()
        self.trace = trace

    def log_metrics(self, metrics, step):
        self.trace.append(("logged", step, dict(metrics)))

    def log_hyperparams(self, *args, **kwargs):
        pass


class Saving:
    """Saves at the given hooks, and notes how long the trace was. After `most` files it only takes notes."""

    def __init__(self, folder, hooks, most=1000):
        self.folder, self.most, self.saves = Path(folder), most, []
        for hook in hooks:
            setattr(self, hook, self.save)

    def save(self, trainer, module, *args):
        if not trainer.sanity_checking:
            path = self.folder / f"{len(self.saves)}.ckpt"
            if len(self.saves) < self.most:
                trainer.save_checkpoint(path)
            self.saves.append((path, len(module.trace)))


class Saver(Saving, Checkpoint):
    """Runs last in each event."""


class EarlySaver(Saving, Callback):
    """An ordinary callback, so the module's hook and the monitoring callbacks come after it."""


BOUNDARIES = ("on_train_batch_end", "on_validation_end", "on_train_epoch_end")


@dataclass
class Run:
    trainer: Trainer
    module: Recorder
    saves: list
    warnings: list = field(default_factory=list)
    self_check: list = field(default_factory=list)  # the lines that it printed

    @property
    def trace(self):
        return self.module.trace

    @property
    def ending(self):
        trainer = self.trainer
        metrics = {name: value.item() for name, value in trainer.callback_metrics.items()}
        weights = {name: value.tolist() for name, value in self.module.state_dict().items()}
        return trainer.global_step, trainer.current_epoch, metrics, weights


@contextmanager
def noting(folder, resume):
    """Gives the `ckpt_path` for a `fit`, and a list that fills with what its self-check prints.

    With `resume=NOTED`, the notes on every save are kept, and they end up in `folder`, beside the saves.
    """

    def move(file):
        if os.path.exists(file.path):
            os.replace(file.path, Path(folder) / step_notes.NAME)

    lines = []
    with ExitStack() as patches:
        for module in (verdict, self_check):
            patches.enter_context(mock.patch.object(module, "rank_zero_info", lines.append))
        if resume == NOTED:
            patches.enter_context(mock.patch.object(step_notes, "KEPT", 1000))
            patches.enter_context(mock.patch.object(step_notes.NotesFile, "remove", move))
        yield "auto" if resume == NOTED else resume, lines


def assert_self_check_matched(path, lines):
    """A run that resumed from `path` must have said that it matched, if any step after that save was noted."""
    notes = step_notes.NotesFile(str(Path(path).parent))
    notes.read()
    mark = notes.saves and torch.load(path, weights_only=True)["restrike"]["ranks"][0]["components"]["self_check"]
    assert ["matched" in line for line in lines] == [True] * bool(mark and mark["id"] in notes.saves), (path, lines)


def run(
    make_module, folder, *, resume=None, callbacks=list, plugins=list, hooks=BOUNDARIES, saver=Saver, most=1000, **flags
):
    """A fresh run is seeded. A resumed one starts from a scrambled random state, and so from other weights.

    With `resume=NOTED` it is a fresh run under "auto", by whose notes a resume from any of its saves checks itself.
    """
    if resume in (None, NOTED):
        seed_everything(7)
    else:
        scramble()
    module, saving = make_module(), saver(folder, hooks, most)
    flags = {**QUIET, "max_epochs": 2, "log_every_n_steps": 1, "logger": TraceLogger(module.trace), **flags}
    trainer = Trainer(callbacks=[*callbacks(), saving], plugins=plugins(), default_root_dir=folder, **flags)
    with warnings.catch_warnings(record=True) as caught, noting(folder, resume) as (ckpt_path, lines):
        warnings.simplefilter("always", ResumeWarning)
        trainer.fit(module, ckpt_path=ckpt_path)
    said = [str(w.message) for w in caught if w.category is ResumeWarning]
    return Run(trainer, module, saving.saves, said, lines)


def assert_goes_on_exactly(make_module, folder, unbroken, save, **options):
    """From one save of a run with `resume=NOTED`: the same trace and ending, no warning, and a self-check's match."""
    path, done = unbroken.saves[save]
    resumed = run(make_module, folder / f"from {path.stem}", resume=path, **{"most": 0, **options})
    assert (resumed.trace, resumed.ending, resumed.warnings) == (unbroken.trace[done:], unbroken.ending, [])
    assert_self_check_matched(path, resumed.self_check)


def assert_resumes_from_everywhere(make_module, folder, *, warns=None, **options):
    """Resumes from the saves of an unbroken run, and from saves of resumed runs. Returns the unbroken run.

    It takes every save under --all, else a sample.
    """
    unbroken = run(make_module, folder / "unbroken", resume=NOTED, **options)
    assert unbroken.saves and not unbroken.warnings
    numbers, said = range(len(unbroken.saves)), []
    chosen = sweeps.sample(numbers)
    second_saves = {1: 2, 4: 2} if sweeps.exhaustive() else {chosen[0]: 1}
    for number in [*chosen, *(number for number in numbers if number not in chosen)]:
        # Only some saves lead to the expected warning, so go on past the sample until one has.
        if number not in chosen and (not warns or any(warns in message for message in said)):
            break
        path, done = unbroken.saves[number]
        unbroken.trainer.strategy.barrier()
        assert "restrike" in torch.load(path, weights_only=True)
        most = second_saves.get(number, 0)
        resumed = run(make_module, folder / f"resumed{number}", resume=path, most=most, **options)
        assert resumed.module.trace == unbroken.module.trace[done:], f"from save {number}"
        assert resumed.ending == unbroken.ending, f"from save {number}"
        assert len(resumed.saves) == len(unbroken.saves) - number - 1, f"from save {number}"
        assert_self_check_matched(path, resumed.self_check)
        said += resumed.warnings
        for again, (second_path, more) in enumerate(resumed.saves[:most]):
            twice = run(make_module, folder / f"twice{number}-{again}", resume=second_path, most=0, **options)
            assert twice.module.trace == unbroken.module.trace[done + more :], f"from save {number}, then {again}"
            assert twice.ending == unbroken.ending
    assert any(warns in message for message in said) if warns else not said
    return unbroken
