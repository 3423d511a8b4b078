"""CPU seconds of a short `fit` on a stream that holds a million (path, label) rows, beside stock Lightning.

There are 2 epochs of 4 steps, and 2 saves. Restrike searches the rows for state, and saves their order if it changes.
"""

import argparse
import gc
import random
import tempfile
import time

import pytorch_lightning as pl
import torch
from common import BARE, quietly, report_rounds
from torch.utils.data import DataLoader, IterableDataset

import restrike

FEATURES = torch.randn(10, 4)


class Rows(IterableDataset):
    def __init__(self, count, shuffles):
        self.rows, self.shuffles = [(f"images/{number}.jpg", number % 10) for number in range(count)], shuffles

    def __iter__(self):
        if self.shuffles:
            random.shuffle(self.rows)
        return (FEATURES[label] for _, label in self.rows)


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def seconds(trainer, count, shuffles):
    """Of the `fit` alone, and with the making of the rows."""
    began = time.process_time()
    loader = DataLoader(Rows(count, shuffles), 8)
    making = time.process_time() - began
    gc.collect()
    with tempfile.TemporaryDirectory() as folder, quietly():
        saver = pl.callbacks.ModelCheckpoint(folder, every_n_train_steps=3)
        flags = {**BARE, "enable_checkpointing": True, "callbacks": [saver]}
        began = time.process_time()
        trainer(max_epochs=2, limit_train_batches=4, **flags).fit(Model(), loader)
        fitting = time.process_time() - began
    return fitting, making + fitting


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10**6)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    trainers = restrike.Trainer, pl.Trainer
    for trainer in trainers:  # the first `fit` imports much
        seconds(trainer, 100, False)
    for title, shuffles in ("Rows in a fixed order", False), ("Rows shuffled in place", True):
        rounds = [[seconds(trainer, options.rows, shuffles) for trainer in trainers] for _ in range(options.rounds)]
        for place, what in enumerate(["fit alone", "with making them"]):
            pairs = [(ours[place], theirs[place]) for ours, theirs in rounds]
            report_rounds(f"{title}, {what}", "Lightning", pairs, "s", at_most=2)


if __name__ == "__main__":
    main()
