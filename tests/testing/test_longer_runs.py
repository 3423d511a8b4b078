"""What only a run with whole epochs, one with many epochs, or a restart can show."""

import random
import time
import uuid
from functools import partial
from pathlib import Path

import pytest
import torch
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader

from restrike import LightningModule, Trainer, seed_everything
from restrike.testing import ResumeDiverged, check_resume
from support.runs import BARE, QUIET


class Model(LightningModule):
    def __init__(self, batches=3):
        super().__init__()
        self.drop, self.net, self.batches = nn.Dropout(0.0), nn.Linear(2, 1), batches

    def training_step(self, batch):
        return self.net(self.drop(batch)).square().mean()

    def train_dataloader(self):
        return DataLoader(torch.randn(2 * self.batches, 2, generator=torch.Generator().manual_seed(0)), batch_size=2)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def train(module=Model, **flags):
    seed_everything(0)
    Trainer(**BARE, **flags).fit(module())


def failure(function, **options):
    with pytest.raises(ResumeDiverged) as caught:
        check_resume(function, **options)
    return caught.value.report


class Shuffled:
    """As in `datasets`, its shuffle buffer lives in the iterator. It starts to use one after a few batches."""

    def __init__(self, saves_buffer):
        self.saves_buffer = saves_buffer
        self.load_state_dict({"read": 0, "buffer": []})

    def __iter__(self):
        read, buffer = self.state_dict().values()
        self.state_dict = lambda: {"read": read, "buffer": list(buffer) if self.saves_buffer else []}
        while (read := read + 1) < 24:
            buffer.append(read)
            if read <= 5 or len(buffer) > 3:
                yield torch.full((1, 2), buffer.pop(random.Random(read).randrange(len(buffer))) / 24)

    def load_state_dict(self, state):
        self.state_dict = lambda: {"read": state["read"], "buffer": list(state["buffer"])}


def test_a_shuffle_buffer_that_is_lost_only_after_the_brief_runs_stops():
    def streaming(saves_buffer):
        seed_everything(0)
        Trainer(**BARE, max_epochs=1).fit(Model(), Shuffled(saves_buffer))

    assert "The end of a whole epoch" in str(check_resume(partial(streaming, False), steps=0))
    report = failure(partial(streaming, False))
    assert "stopped after batch 6 of epoch 0" in str(report) and "difference is in batch," in str(report)
    assert "Raise `--steps`" not in str(check_resume(partial(streaming, True)))


@pytest.mark.parametrize(
    ("epoch", "batches"), [(1, 3), pytest.param(6, 1000, marks=pytest.mark.slow)], ids=["whole", "cut"]
)
def test_a_switch_at_one_epoch_though_it_is_undone_later(epoch, batches):
    class Switching(Model):
        def on_train_epoch_start(self):
            self.drop.p = {epoch: 0.5, epoch + 2: 0.0}.get(self.current_epoch, self.drop.p)

    report = failure(partial(train, lambda: Switching(batches), max_epochs=epoch + 4), epochs=1, steps=40)
    assert report.causes == ["Switching.drop.p"] and report.stops[-1] == f"after batch 0 of epoch {epoch + 1}"


def test_a_switch_at_one_step():
    class Switching(Model):
        def on_train_batch_end(self, *_):
            if self.global_step == 11:
                self.drop.p = 0.5

    report = failure(partial(train, lambda: Switching(20), max_epochs=1))
    assert report.causes == ["Switching.drop.p"] and report.stops[-1] == "after batch 10 of epoch 0"


def test_ok_says_what_was_covered_and_what_was_not_as_the_docs_show():
    class Stopping(Model):
        def on_train_epoch_end(self):
            self.log("flat", 1.0)

    def job():
        train(lambda: Stopping(100), max_epochs=90, callbacks=EarlyStopping("flat", patience=1))

    page = (Path(__file__).parents[2] / "docs" / "reference/check-resume.md").read_text(encoding="utf-8")
    assert f"```text\n{check_resume(job, epochs=1, steps=16)}\n```" in page


def test_a_longer_run_that_fails_unbroken_is_checked_as_far_as_it_gets():
    class Failing(Model):
        def on_train_batch_start(self, batch, batch_idx):
            assert batch_idx < 9, "a bad sample"

    text = str(check_resume(partial(train, lambda: Failing(20), max_epochs=1)))
    assert "failed even unbroken, after batch 8 of epoch 0" in text and "a bad sample" in text
    assert "A run with whole epochs: 9 batches" in text


@pytest.mark.slow
def test_changes_past_the_last_stop_for_them_are_named():
    class Staged(Model):
        def on_train_batch_start(self, batch, batch_idx):
            vars(self).update({f"stage_{number}": True for number in range(self.global_step + 1)})

    report = check_resume(partial(train, lambda: Staged(11), max_epochs=1))
    assert "as there were too many: Staged.stage_9, Staged.stage_10." in str(report)


def test_a_warning_that_every_stop_gives_is_shown_once():
    class Streaming(Model):
        def train_dataloader(self):
            return (torch.ones(1, 2) for _ in range(100))

    (note,) = check_resume(partial(train, Streaming, max_epochs=1), steps=9).notes
    assert "fast-forward" in note


def restarting(flags):
    seed_everything(0)
    Trainer(**QUIET, **{"logger": False, "max_epochs": 1, **flags()}).fit(Model(), ckpt_path="auto")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (lambda: {"callbacks": ModelCheckpoint(uuid.uuid4().hex)}, "the same at each start"),
        (lambda: {"callbacks": ModelCheckpoint(save_weights_only=True)}, "No ModelCheckpoint saves more than weights"),
        slow(lambda: {"enable_checkpointing": False}, "No ModelCheckpoint saves more than weights"),
        slow(lambda: {"default_root_dir": time.strftime("%H-%M-%S")}, "the same at each start"),
        slow(lambda: {"default_root_dir": time.strftime("%Y-%m-%d")}, "the same at each start"),
        slow(lambda: {"logger": CSVLogger(".", version=uuid.uuid4().hex)}, "the same at each start"),
        slow(lambda: {"logger": (log := CSVLogger(".")), "callbacks": ModelCheckpoint(log.log_dir)}, "version_1"),
    ],
    ids=["random id", "weights only", "no saves", "time", "date", "logger's version", "numbered folder"],
)
def test_a_job_whose_auto_finds_nothing(flags, message):
    report = failure(partial(restarting, flags), steps=0)
    assert report.causes == ["ckpt_path"] and '"auto" finds nothing' in str(report) and message in str(report)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    "flags",
    [
        lambda: {"logger": CSVLogger("logs"), "max_epochs": 2},
        slow(lambda: {"max_epochs": 2}),
        slow(lambda: {"callbacks": ModelCheckpoint("saved", every_n_train_steps=1000)}),
    ],
    ids=["logger", "defaults", "no save yet"],
)
def test_a_job_whose_auto_finds_its_checkpoint(flags):
    text = str(check_resume(partial(restarting, flags), steps=0))
    assert 'A restart with ckpt_path="auto", which found' in text
    assert ("Whether the job ever saves" in text) == ("callbacks" in flags())
    assert not list(Path().iterdir())


def test_the_restart_can_be_ignored():
    function = partial(restarting, lambda: {"enable_checkpointing": False})
    assert "finds its checkpoint: ckpt_path is ignored" in str(check_resume(function, steps=0, ignore=["ckpt_path"]))
