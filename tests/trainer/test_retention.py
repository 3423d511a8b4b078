"""Which files stay: after restarts, after a NaN, and in a new folder."""

import contextlib
import itertools
import math
import os
import shutil
import signal
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger

from support import sweeps
from support.folders import Killed, Tiny, at_step, every, fit, steps_in
from support.ranks import ddp, on_ranks
from support.runs import QUIET


def best(k, folder="run", **options):
    return ModelCheckpoint(folder, "{epoch}", monitor="score", save_top_k=k, **options)


SAVERS = {
    "newest and a copy": lambda folder: [every(2, folder, save_last=True)],
    "newest and a link": lambda folder: [every(2, folder, save_last="link")],
    "best two and a link": lambda folder: [best(2, folder, save_last="link")],
    "best weights and newest": lambda folder: [best(1, folder, save_weights_only=True), every(3, folder)],
    "best and newest": lambda folder: [best(1, folder), ModelCheckpoint(folder, "{step}", save_last=True)],
}


@contextlib.contextmanager
def killed_at(monkeypatch, change):
    """Just before the given rename or deletion of a checkpoint."""
    counter = itertools.count()

    def counted(real):
        def call(*paths):
            if str(paths[-1]).endswith(".ckpt") and next(counter) == change:
                raise Killed
            return real(*paths)

        return call

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", counted(os.replace))
        patch.setattr(os, "remove", counted(os.remove))
        yield counter


@pytest.mark.parametrize(
    ("name", "ckpt_path"),
    [
        *((name, "auto") for name in SAVERS),
        ("newest and a link", "last"),
        *(sweeps.slow(name, "last") for name in ("newest and a copy", "best two and a link", "best and newest")),
    ],
)
def test_a_kill_at_any_change_of_the_folder_leaves_the_unbroken_runs_files(name, ckpt_path, monkeypatch):
    savers = SAVERS[name]
    with killed_at(monkeypatch, None) as counter:
        fit(12, *savers("unbroken"))
    # At first there is no last.ckpt, or only a file of weights.
    changes = range(4 if ckpt_path == "last" else 2 if "weights" in name else 0, next(counter))
    for change in sweeps.sample(changes):
        with killed_at(monkeypatch, change), pytest.raises(Killed):
            fit(12, *savers(f"run{change}"), ckpt_path=ckpt_path)
        assert fit(12, *savers(f"run{change}"), ckpt_path=ckpt_path).warnings == []
        assert steps_in(f"run{change}") == steps_in("unbroken"), f"killed at change {change}"


def test_restarts_leave_no_more_than_save_top_k_files_and_the_users_own():
    for steps in (2, 4, 6):
        fit(steps, every(2)).trainer.save_checkpoint(f"run/mine-{steps}.ckpt")
    fit(8, every(2))
    assert sorted(steps_in()) == ["mine-2.ckpt", "mine-4.ckpt", "mine-6.ckpt", "step=8.ckpt"]
    fit(10, every(2))
    assert "step=8.ckpt" not in steps_in()


def test_a_file_that_the_user_named_or_wanted_kept_stays():
    class KeepsSix(ModelCheckpoint):
        def _should_remove_checkpoint(self, trainer, previous, current):
            return "step=6" not in previous and super()._should_remove_checkpoint(trainer, previous, current)

    fit(4, every(2, save_top_k=-1))
    fit(6, every(2), ckpt_path="run/step=4.ckpt")
    fit(6, every(2))
    assert sorted(steps_in().values()) == [2, 4, 6]
    for steps in (6, 8, 10):
        fit(steps, KeepsSix("other", every_n_train_steps=2))
    assert sorted(steps_in("other").values()) == [6, 10]


@pytest.mark.parametrize("save_last", [True, "link"])
def test_last_follows_a_signal_and_the_signals_file_goes_once_it_is_superseded(save_last):
    with pytest.raises(SystemExit):
        fit(8, every(2, save_last=save_last), at_step(2, lambda: os.kill(os.getpid(), signal.SIGTERM)))
    assert steps_in() == {"step=2.ckpt": 2, "last-interrupted.ckpt": 3, "last.ckpt": 3}
    assert fit(6, every(2, save_last=save_last)).steps == [3, 4, 5]
    assert steps_in() == {"step=6.ckpt": 6, "last.ckpt": 6} and os.path.islink("run/last.ckpt") == (save_last == "link")


def test_a_link_does_not_go_back_to_the_best_file_after_a_restart():
    fit(8, best(3, save_last="link"))
    fit(10, best(3, save_last="link"))  # this epoch's score is too poor to be saved
    assert os.readlink("run/last.ckpt") == "epoch=3.ckpt"


def test_a_numbered_last_file_of_an_earlier_release_is_replaced():
    saver = every(2, save_last=True)
    saver.CHECKPOINT_NAME_LAST = "last-v1"
    fit(2, saver)
    fit(4, every(2, save_last=True))
    assert steps_in() == {"step=4.ckpt": 4, "last.ckpt": 4}


def finite_steps():
    files = [torch.load(path, weights_only=True) for path in Path("run").glob("*.ckpt")]
    return {file["global_step"] for file in files if file["state_dict"]["layer.weight"].isfinite().all()}


@pytest.mark.parametrize(
    ("options", "background"),
    [
        ({}, False),
        ({"save_last": "link"}, False),
        ({"save_last": True}, True),
        ({"save_last": True, "save_top_k": 0}, True),
        ({"filename": "model"}, False),
    ],
    ids=str,
)
def test_the_last_finite_file_is_kept_and_preferred(options, background):
    (warning,) = fit(10, every(2, **options), nan_at=4, async_checkpoints=background).warnings
    assert "holds NaN or infinite weights, first in `layer.weight`" in warning and "of step 4, is kept" in warning
    assert finite_steps() == {4} and set(steps_in().values()) == {4, 10}
    again = fit(8, every(2, **options), async_checkpoints=background)
    assert again.steps == [4, 5, 6, 7] and "at step 10, which holds NaN" in again.warnings[0]
    assert set(steps_in().values()) == finite_steps() == {8} and not any("-v1" in name for name in steps_in())


@pytest.mark.slow
@pytest.mark.parametrize("save_last", [True, "link"])
def test_two_ranks_keep_the_same_files_as_one(save_last):
    def job(ranks):
        os.chdir(here)
        for steps, nan_at, ckpt_path in ((2, None, "auto"), (8, 4, "auto"), (10, None, "auto"), (12, None, "last")):
            saver = every(2, f"run{ranks}", save_last=save_last)
            last = fit(steps, saver, nan_at=nan_at, ckpt_path=ckpt_path, **ddp(ranks))
            yield last.steps, steps_in(f"run{ranks}") if last.trainer.is_global_zero else None

    here = os.getcwd()
    assert on_ranks(2, lambda: list(job(2)))[0] == list(job(1))


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
def test_a_folder_of_stock_lightning_is_taken_over():
    for steps in (2, 4):  # the second start saves to last-v1.ckpt
        saver = every(2, filename="{epoch}/{step}", save_last=True)
        pl.Trainer(callbacks=[saver], max_steps=steps, **{**QUIET, "logger": False}).fit(Tiny())
    assert fit(8, every(2, filename="{epoch}/{step}", save_last=True)).steps == [4, 5, 6, 7]
    steps = {path.name: torch.load(path, weights_only=True)["global_step"] for path in Path("run").rglob("*.ckpt")}
    assert steps["last.ckpt"] == steps["step=8.ckpt"] == 8 and not {"last-v1.ckpt", "step=6.ckpt"} & steps.keys()


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
def test_a_second_fit_of_one_trainer_keeps_the_first_ones_finite_file():
    trainer = fit(4, every(2)).trainer
    trainer.fit_loop.epoch_loop.max_steps, trainer.model.nan_at = 8, 4
    with pytest.warns(match="of step 4, is kept"):
        trainer.fit(trainer.model)
    assert steps_in() == {"step=4.ckpt": 4, "step=8.ckpt": 8}


def test_a_file_without_notes_is_looked_into():
    fit(6, every(2, save_top_k=-1), nan_at=3)
    for path in Path("run").iterdir():
        checkpoint = torch.load(path, weights_only=True)
        del checkpoint["restrike"]["file"]
        torch.save(checkpoint, path)
    assert fit(3, every(2, save_top_k=-1)).steps == [2]


def test_with_no_finite_file_both_the_save_and_the_resume_say_so():
    assert "has saved no finite one" in fit(2, every(2), nan_at=0).warnings[0]
    assert "although it holds NaN" in fit(4, every(2)).warnings[0] and steps_in() == {"step=4.ckpt": 4}


def test_a_save_on_an_exception_does_not_overwrite_the_last_finite_file():
    if "save_on_exception" not in vars(every(2)):
        pytest.skip("needs Lightning 2.5.3")
    with pytest.raises(ZeroDivisionError):
        fit(8, every(2, save_top_k=0, save_last=True, save_on_exception=True), at_step(3, lambda: 1 / 0), nan_at=2)
    assert finite_steps() == {2} and steps_in()["last.ckpt"] == 3


def test_infinities_that_belong_to_the_model_are_no_divergence():
    module = Tiny()
    module.register_buffer("mask", torch.tensor([-math.inf, math.nan]))
    module.forbidden = torch.nn.Parameter(torch.tensor([-math.inf, 0.0]))
    module.large = torch.nn.Parameter(torch.full((4,), 6e4, dtype=torch.float16))  # its sum overflows
    assert fit(4, every(2), module=module).warnings == [] and steps_in() == {"step=4.ckpt": 4}


@pytest.mark.parametrize("k", [1, 2])
def test_a_resume_into_a_new_version_keeps_the_best_scores(k):
    def train(steps, name, ckpt_path=None):
        fit(steps, saver := best(k, None), logger=CSVLogger("logs", name), ckpt_path=ckpt_path)
        assert all(map(os.path.isfile, saver.best_k_models))
        return saver, ({Path(path).name: score for path, score in saver.best_k_models.items()}, saver.best_model_score)

    first, _ = train(4, "cut")
    second, scores = train(10, "cut", first.best_model_path)
    assert scores == train(10, "whole")[1] and second.best_model_path == first.best_model_path
    assert train(12, "cut", second.best_model_path)[1] == train(12, "whole")[1]
    assert all(map(os.path.isfile, first.best_k_models))  # the old version is left as it was


def test_a_moved_folder_goes_on_with_its_own_files():
    fit(6, best(2, "first"))
    shutil.copytree("first", "run")
    fit(12, saver := best(2))
    assert sorted(steps_in()) == ["epoch=1.ckpt", "epoch=5.ckpt"] == sorted(map(os.path.basename, saver.best_k_models))
    assert sorted(steps_in("first")) == ["epoch=1.ckpt", "epoch=2.ckpt"]
