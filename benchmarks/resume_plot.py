"""Draws the README's plot: one script trained unbroken, and killed and resumed, by Restrike and by Lightning.

python benchmarks/resume_plot.py [docs/images/resume.svg]
"""

import multiprocessing
import os
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
from common import BARE, quietly
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import restrike

SAVE_EVERY, KILL_AT = 20, 47  # of 113 steps


class Digits(pl.LightningModule):
    def __init__(self, log_file, kill_at):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 10))
        self.log_file, self.kill_at = log_file, kill_at

    def training_step(self, batch):
        if self.global_step == self.kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        with open(self.log_file, "a") as file:
            print(self.global_step, repr(loss.item()), file=file)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.005)


def train(library, folder, kill_at):
    torch.set_num_threads(1)
    images, labels = load_digits(return_X_y=True)
    rows, last = TensorDataset(torch.tensor(images / 16).float(), torch.tensor(labels)), folder / "last.ckpt"
    with quietly():
        pl.seed_everything(0)
        # The two libraries shuffle the first epoch alike, so one unbroken run stands for both.
        loader = DataLoader(rows, batch_size=16, shuffle=True)
        saver = pl.callbacks.ModelCheckpoint(folder, every_n_train_steps=SAVE_EVERY, save_last=True)
        flags = {**BARE, "enable_checkpointing": True, "callbacks": [saver], "max_epochs": 1}
        trainer = {"Restrike": restrike.Trainer, "Lightning": pl.Trainer}[library](**flags)
        trainer.fit(Digits(folder / "losses.txt", kill_at), loader, ckpt_path=last if last.exists() else None)


def losses(library, *kills):
    """The loss of each step, with one new process for each of `kills` and one that finishes."""
    with tempfile.TemporaryDirectory() as name:
        for kill_at in (*kills, None):
            process = multiprocessing.Process(target=train, args=(library, Path(name), kill_at))
            process.start()
            process.join()
            assert process.exitcode == (0 if kill_at is None else -signal.SIGKILL)
        return np.array(list(dict(np.loadtxt(Path(name) / "losses.txt")).values()))  # of a repeated step, the later


def draw(unbroken, resumed, path):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9, "font.family": "sans-serif"})
    figure, (top, bottom) = plt.subplots(2, sharex=True, figsize=(7, 3.6), height_ratios=(5, 2), layout="constrained")
    top.plot(unbroken, color="#c4c4c4", linewidth=5, label="Unbroken run (the same in both)")
    for library, color in (("Lightning", "#d55e00"), ("Restrike", "#0060a8")):
        values = resumed[library][: len(unbroken)]
        top.plot(values, color=color, linewidth=1.2, label=f"{library}, killed and resumed")
        bottom.plot(values - unbroken[: len(values)], color=color, linewidth=1.2)
    saved = KILL_AT // SAVE_EVERY * SAVE_EVERY
    for axes in (top, bottom):
        axes.axvline(saved, color="#555555", linestyle=":", linewidth=1)
        axes.spines[["top", "right"]].set_visible(False)
    note = f"killed at step {KILL_AT}, \nresumed from step {saved} "
    top.text(saved, 0.04, note, transform=top.get_xaxis_transform(), horizontalalignment="right")
    top.set(ylabel="Training loss", ylim=(0, None))
    bottom.set(xlabel="Step", ylabel="Difference\nfrom unbroken", xlim=(0, len(unbroken)))
    top.legend(frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    multiprocessing.set_start_method("forkserver")  # the new processes share only the imports
    multiprocessing.set_forkserver_preload(["restrike.trainer", "sklearn.datasets", "torch._dynamo"])
    unbroken = losses("Restrike")
    assert np.array_equal(unbroken, losses("Lightning")), "the unbroken runs differ, so one line cannot show both"
    resumed = {library: losses(library, KILL_AT) for library in ("Restrike", "Lightning")}
    for library, values in resumed.items():
        gaps = [abs(one - other) for one, other in zip(values, unbroken, strict=False)]
        differing = f"{np.count_nonzero(gaps)} losses differ from the unbroken run's, by up to {max(gaps):.3f}"
        print(f"{library}, killed at step {KILL_AT} and resumed: {len(values)} of {len(unbroken)} steps; {differing}")
    draw(unbroken, resumed, Path(sys.argv[1] if sys.argv[1:] else Path(__file__).parents[1] / "docs/images/resume.svg"))
