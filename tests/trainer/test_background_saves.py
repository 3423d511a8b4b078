"""`async_checkpoints=True`: the same files as without it, however late they are written."""

import os
import threading
import time
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback, LearningRateFinder, ModelCheckpoint
from pytorch_lightning.plugins import TorchCheckpointIO
from pytorch_lightning.strategies import SingleDeviceStrategy

from restrike import Trainer, seed_everything
from support.runs import QUIET, Recorder, TraceLogger, assert_resumes_from_everywhere

pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory", "ignore::restrike.ResumeWarning")


class Held(TorchCheckpointIO):
    """A disk that writes nothing until it is released, or for `seconds`."""

    def __init__(self, seconds=60):
        super().__init__()
        self.released, self.seconds, self.addresses = threading.Event(), seconds, []

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        self.released.wait(self.seconds)
        self.addresses.append(checkpoint["state_dict"]["large"].data_ptr())
        super().save_checkpoint(checkpoint, path)


class Large(Recorder):
    def __init__(self):
        super().__init__()
        self.register_buffer("large", torch.zeros(64, 64))

    def on_train_batch_end(self, *args):
        self.large += 1


class Changing(Large):
    """Has state of many kinds, and changes all of it in place at every step."""

    def __init__(self):
        super().__init__()
        self.register_buffer("half_precision", torch.zeros(3001, dtype=torch.bfloat16))
        self.scale, self.sparse = torch.nn.Parameter(torch.zeros(2000)), torch.eye(3).to_sparse()
        self.settings = Namespace(steps=[], array=torch.zeros(3).numpy(), hidden=torch.zeros(5000))

    def on_train_batch_end(self, *args):
        for value in (self.large, self.half_precision, self.scale.data, self.sparse.values(), self.settings.hidden):
            value += 1
        self.settings.array += 1
        self.settings.steps.append(self.global_step)

    def on_save_checkpoint(self, checkpoint):
        extra = {"view": self.large.T[3:5], "scale": self.scale, "sparse": self.sparse, "empty": torch.zeros(0, 2)}
        checkpoint.update(extra, settings=self.settings)


def fit(*callbacks, module=Changing, **flags):
    seed_everything(0)
    flags = {**QUIET, "logger": False, "max_epochs": 1, "async_checkpoints": True, **flags}
    trainer = Trainer(callbacks=list(callbacks), **flags)
    trainer.fit(module())
    return trainer


def at_step(step, action):
    return LambdaCallback(on_train_batch_start=lambda trainer, *_: trainer.global_step == step and action(trainer))


def files_in(folder):
    return [path for path in folder.iterdir() if not path.name.startswith(".restrike-")]


def steps_by_name(folder):
    return {path.name: torch.load(path, weights_only=False)["global_step"] for path in files_in(folder)}


def test_every_background_save_resumes_exactly(tmp_path):
    assert_resumes_from_everywhere(Large, tmp_path, async_checkpoints=True, accumulate_grad_batches=2, max_epochs=1)


@pytest.mark.gpu
def test_background_saves_of_a_gpu_resume_exactly(tmp_path):
    assert_resumes_from_everywhere(Large, tmp_path, async_checkpoints=True, accelerator="gpu", devices=1)


def test_training_goes_on_and_the_files_hold_the_step_of_their_save(tmp_path):
    disk, seen = Held(), []
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_last=True)
    look = at_step(3, lambda _: (seen.extend(files_in(tmp_path)), seen.append("looked"), disk.released.set()))
    fit(saver, look, plugins=[disk], max_steps=4)
    assert seen == ["looked"]
    assert steps_by_name(tmp_path) == {"step=4.ckpt": 4, "last.ckpt": 4}


def test_no_file_mixes_two_steps_and_one_snapshot_serves_all(tmp_path):
    disk = Held(0.05)
    trainer = fit(ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1), plugins=[disk])
    assert len(disk.addresses) == trainer.global_step > 3
    assert len(set(disk.addresses)) == 1 and trainer.lightning_module.large.data_ptr() not in disk.addresses
    for step in range(1, trainer.global_step + 1):
        saved = torch.load(tmp_path / f"step={step}.ckpt", weights_only=False)
        state, settings, sparse = saved["state_dict"], saved["settings"], saved["sparse"].coalesce().values()
        values = [state["large"], state["half_precision"], saved["view"], saved["scale"], settings.hidden]
        assert all((value == step).all() for value in [*values, settings.array, sparse - 1])
        assert settings.steps == list(range(1, step + 1)) and saved["empty"].shape == (0, 2)
        assert isinstance(saved["scale"], torch.nn.Parameter) and saved["view"].stride() == (1, 64)
        assert saved["view"].untyped_storage().data_ptr() == state["large"].untyped_storage().data_ptr()


def test_a_change_between_two_saves_of_one_step_reaches_only_the_second(tmp_path):
    def save_twice(trainer):
        trainer.save_checkpoint(tmp_path / "before.ckpt")
        trainer.lightning_module.large.data[-1, -1] = -7
        trainer.save_checkpoint(tmp_path / "after.ckpt")

    fit(at_step(1, save_twice), plugins=[Held(0.1)], enable_checkpointing=False)
    saved = [torch.load(tmp_path / name, weights_only=False)["state_dict"] for name in ("before.ckpt", "after.ckpt")]
    assert [state["large"][-1, -1] for state in saved] == [1, -7]


@pytest.mark.parametrize(
    "options",
    [
        {"filename": "same", "save_top_k": -1},
        {"filename": "same", "save_top_k": 2, "monitor": "step", "mode": "max"},
        {"save_last": True},
        {"save_last": "link"},
    ],
    ids=str,
)
def test_names_and_pruning_are_those_of_ordinary_saves(tmp_path, options):
    for folder, background in (("ordinary", False), ("background", True)):
        saver = ModelCheckpoint(tmp_path / folder, every_n_train_steps=1, **options)
        fit(saver, plugins=[Held(0.03 * background)], async_checkpoints=background)
    assert steps_by_name(tmp_path / "background") == steps_by_name(tmp_path / "ordinary") != {}


def test_the_older_file_stays_until_the_newer_is_written(tmp_path):
    disk, seen = Held(), []
    disk.released.set()
    callbacks = [
        at_step(1, lambda trainer: (trainer.wait_for_checkpoints(), disk.released.clear())),
        at_step(2, lambda _: (time.sleep(0.05), seen.append(steps_by_name(tmp_path)), disk.released.set())),
    ]
    fit(ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1), *callbacks, plugins=[disk])
    assert seen == [{"step=1.ckpt": 1}]


@pytest.mark.parametrize("max_steps", [2, -1], ids=["at the end of fit", "during training"])
def test_a_failed_write_is_raised_and_nothing_is_pruned(tmp_path, max_steps):
    blocked = at_step(1, lambda _: (tmp_path / "step=2.ckpt" / "in the way").mkdir(parents=True))
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, enable_version_counter=False)
    with pytest.raises(OSError, match=r"Could not write .*step=2\.ckpt"):
        fit(saver, blocked, max_steps=max_steps)
    assert sorted(os.listdir(tmp_path)) == ["step=1.ckpt", "step=2.ckpt"]
    assert not [thread for thread in threading.enumerate() if "checkpoints" in thread.name]


def test_an_error_in_training_lets_the_write_finish(tmp_path):
    with pytest.raises(ZeroDivisionError):
        fit(
            ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2), at_step(2, lambda _: 1 / 0), plugins=[Held(0.2)]
        )
    assert steps_by_name(tmp_path) == {"step=2.ckpt": 2}


def test_whoever_reads_finds_the_file(tmp_path):
    found = []

    class Uploader(TraceLogger):
        def after_save_checkpoint(self, saver):
            found.append(Path(saver.best_model_path).exists())

    class Copier(ModelCheckpoint):
        def _save_checkpoint(self, trainer, path):
            super()._save_checkpoint(trainer, path)
            found.append(Path(path).exists())

    fit(ModelCheckpoint(tmp_path / "a"), logger=Uploader([]), plugins=[Held(0.1)])
    fit(Copier(tmp_path / "c"), plugins=[Held(0.1)])
    saver = ModelCheckpoint(tmp_path / "b")
    at_end = LambdaCallback(on_train_end=lambda *_: found.append(Path(saver.best_model_path).exists()))
    fit(saver, at_end, plugins=[Held(0.1)]).save_checkpoint(tmp_path / "after.ckpt")
    assert found == [True] * 3 and (tmp_path / "after.ckpt").exists()


def test_a_finder_inside_training_reads_back_what_it_saved(tmp_path):
    class EachEpoch(LearningRateFinder):
        def on_fit_start(self, *args):
            pass

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                self.lr_find(trainer, module)

    weights = []
    for background in (False, True):
        finder, flags = EachEpoch(num_training_steps=3, update_attr=False), {"default_root_dir": tmp_path}
        trainer = fit(finder, module=Recorder, async_checkpoints=background, max_epochs=2, **flags)
        weights.append(trainer.lightning_module.net[0].weight)
    assert torch.equal(*weights) and not list(tmp_path.glob(".lr_find*"))


def test_a_save_in_inference_mode_does_not_spoil_the_next(tmp_path):
    def save(trainer):
        trainer.save_checkpoint(tmp_path / f"{trainer.global_step}.ckpt")

    fit(at_step(1, torch.inference_mode()(save)), at_step(2, save), enable_checkpointing=False)
    assert steps_by_name(tmp_path) == {"1.ckpt": 1, "2.ckpt": 2}


def test_a_strategy_that_saves_by_itself_is_refused():
    class Sharded(SingleDeviceStrategy):
        def save_checkpoint(self, *args, **kwargs):
            raise AssertionError

    with pytest.raises(ValueError, match="async_checkpoints=True cannot work with Sharded"):
        Trainer(strategy=Sharded(), async_checkpoints=True)
