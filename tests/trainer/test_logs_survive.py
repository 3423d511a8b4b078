import shutil
from pathlib import Path

import pytest
from pytorch_lightning.callbacks import LearningRateMonitor, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger

from restrike import Trainer, seed_everything
from support.logs import history
from support.runs import QUIET, Recorder

pytestmark = pytest.mark.filterwarnings("ignore:(Checkpoint directory|The dirpath has changed|Experiment logs)")


class Crashing(Recorder):
    def __init__(self, at):
        super().__init__()
        self.at = at

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == self.at:
            raise MemoryError


def fit(logger, crash_at=None, ckpt_path="auto"):
    seed_everything(0)
    callbacks = [ModelCheckpoint(filename="{step}", every_n_train_steps=3, save_top_k=-1), LearningRateMonitor()]
    trainer = Trainer(logger=logger, callbacks=callbacks, max_epochs=3, log_every_n_steps=1, **QUIET)
    try:
        trainer.fit(Crashing(crash_at), ckpt_path=ckpt_path)
    except MemoryError:
        assert crash_at is not None
    return Path(logger.log_dir)


@pytest.mark.parametrize("kind", [CSVLogger, TensorBoardLogger])
@pytest.mark.parametrize("version", [None, "fixed"])
def test_two_crashes_leave_the_unbroken_log(kind, version, tmp_path):
    expected = history(fit(kind(tmp_path / "unbroken")))
    assert [int(step) for step, _ in expected["loss_step"]] == list(range(15))
    folders = [fit(kind(tmp_path / "broken", version=version), crash_at) for crash_at in (4, 11, None)]
    assert len(set(folders)) == 1 and history(folders[0]) == expected
    assert any((folders[0] / "superseded").iterdir())


@pytest.mark.parametrize("kind", [CSVLogger, TensorBoardLogger])
def test_a_new_version_gets_a_copy_of_the_history_and_the_old_one_stays(kind, tmp_path):
    first = fit(kind(tmp_path))
    expected = history(first)
    second = fit(kind(tmp_path), ckpt_path=first / "checkpoints" / "step=6.ckpt")
    assert second != first and history(second) == expected == history(first)


def test_a_moved_folder_and_a_torn_last_row(tmp_path):
    expected = history(fit(CSVLogger(tmp_path / "unbroken")))
    with open(fit(CSVLogger(tmp_path / "before"), crash_at=8) / "metrics.csv", "a") as file:
        file.write("0.12,,3")
    shutil.move(tmp_path / "before", tmp_path / "after")
    assert history(fit(CSVLogger(tmp_path / "after"))) == expected
