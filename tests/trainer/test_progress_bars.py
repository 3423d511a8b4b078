import re
import time

import pytest
from pytorch_lightning.callbacks import LambdaCallback, RichProgressBar, TQDMProgressBar
from torch.utils.data import DataLoader

from support import loaders
from support.runs import Recorder, run


def long_epoch():
    return Recorder(lambda: DataLoader(loaders.Fixed(100), batch_size=2), list)


@pytest.fixture(scope="module")
def after_45_of_50(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    run(long_epoch, folder, hooks=(), max_steps=45).trainer.save_checkpoint(folder / "45.ckpt")
    return folder / "45.ckpt"


@pytest.mark.parametrize(
    ("limits", "total"), [({"max_epochs": 1}, 50), ({"max_epochs": -1, "max_steps": 48}, 48)], ids=["epochs", "steps"]
)
def test_tqdm_starts_at_the_saved_batch_with_an_honest_rate(after_45_of_50, limits, total, tmp_path, capsys):
    def callbacks():
        return [TQDMProgressBar(), LambdaCallback(on_train_batch_start=lambda *args: time.sleep(0.05))]

    capsys.readouterr()
    run(long_epoch, tmp_path, resume=after_45_of_50, hooks=(), callbacks=callbacks, enable_progress_bar=True, **limits)
    frames = re.findall(r"Epoch 0:.*?\| ([1-9]\d*)/(\d+) \[.*?, *([\d.?]+)it/s", capsys.readouterr().out)
    assert sorted({int(done) for done, _, _ in frames}) == list(range(45, total + 1))
    assert {shown for _, shown, _ in frames} == {str(total)}
    # A batch takes at least 0.05 s. Counting the first 45 as just done would show hundreds a second.
    assert all(float(rate) <= 20 for _, _, rate in frames if rate != "?")


def test_rich_starts_at_the_saved_batch_with_an_honest_rate(after_45_of_50, tmp_path):
    bar, frames = RichProgressBar(), []

    def look(*args):
        task = bar.progress.tasks[bar.train_progress_bar_id]
        frames.append((task.completed, task.total, (task.speed or 0) <= 20))
        time.sleep(0.05)

    callbacks = [bar, LambdaCallback(on_train_batch_start=look)]
    run(
        long_epoch,
        tmp_path,
        resume=after_45_of_50,
        hooks=(),
        callbacks=callbacks.copy,
        enable_progress_bar=True,
        max_epochs=1,
    )
    assert frames == [(done, 50, True) for done in range(45, 50)]
