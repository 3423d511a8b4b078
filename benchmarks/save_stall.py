"""How long a checkpoint of 1 GB holds up training, beside stock Lightning's save of the same state."""

import argparse
import statistics
import tempfile
import time

import pytorch_lightning as pl
import torch
from common import BARE, quietly, report
from pytorch_lightning.callbacks import ModelCheckpoint

import restrike

SAVES = 3


class Model(pl.LightningModule):
    """Trains a small part of a large state, at an even pace."""

    def __init__(self, megabytes, steps_between):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.Linear(1024, 1))
        for number in range(megabytes // 4):
            self.register_buffer(f"part{number}", torch.rand(10**6))
        self.steps_between, self.starts = steps_between, []

    def training_step(self, batch):
        self.starts.append(time.perf_counter())
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-4)

    def steps(self):
        return [later - earlier for earlier, later in zip(self.starts, self.starts[1:], strict=False)]

    def usual_step(self):
        return statistics.median(self.steps()[: self.steps_between - 1])

    def stalls(self):
        """For each save: the wait for the next step, and how much slower than usual the steps up to the next were."""
        steps, usual, apart = self.steps(), self.usual_step(), self.steps_between
        saves = range(apart - 1, SAVES * apart, apart)
        return [(steps[at] - usual, statistics.mean(steps[at + 1 : at + apart - 1]) / usual - 1) for at in saves]


def measure(trainer_class, options, apart, save_last, **flags):
    model, steps = Model(options.megabytes, apart), (SAVES + 1) * apart - 1
    with tempfile.TemporaryDirectory(dir=options.folder) as folder, quietly():
        saver = ModelCheckpoint(folder, every_n_train_steps=apart, save_last=save_last)
        flags = {**BARE, "enable_checkpointing": True, "max_epochs": 1, "callbacks": [saver], **flags}
        trainer_class(**flags).fit(model, torch.utils.data.DataLoader([torch.randn(256, 1024)] * steps, None))
    waits, slowdowns = zip(*model.stalls(), strict=True)
    return waits, statistics.median(slowdowns), model.usual_step()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--steps", type=int, help="between saves; by default, twice as long as Lightning's save")
    parser.add_argument("--folder", help="where to write; by default the temporary folder")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for title, save_last in (("one file", False), ("with save_last", True)):
        stock, _, step = measure(pl.Trainer, options, 20, save_last)
        # Only one snapshot is held, so a save that comes before the last one is written would time the disk.
        apart = options.steps or max(20, round(2 * max(stock) / step))
        ours, slowdown, step = measure(restrike.Trainer, options, apart, save_last, async_checkpoints=True)
        best = min(stock)
        report(f"Longest stall, {title}", max(ours), "Lightning's shortest", best, "s", at_most=0.2)
        print(f"  the saves were {apart * step:.0f} s apart; steps between took {1 + slowdown:.2f} x their usual time")


if __name__ == "__main__":
    main()
