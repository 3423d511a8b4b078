"""Time from `fit(ckpt_path=...)` to the first batch, 90% into an epoch of 10 million samples.

The peer is what people do with stock Lightning: read the loader up to the saved batch and drop what it gives. Here it
skips indices only and loads no sample, which flatters it.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from common import BARE, quietly, report
from torch.utils.data import DataLoader, WeightedRandomSampler

from restrike import LightningModule, Trainer
from restrike.data import Pipeline, readers

FLAGS = {**BARE, "max_epochs": 1}


class Numbers:
    def __init__(self, size):
        self.size, self.loaded = size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.loaded.append(index)
        return {"x": np.float32(index)}

    def __getitems__(self, indices):
        self.loaded.extend(indices)
        return {"x": torch.tensor(indices, dtype=torch.float32)}


class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.first_batch_at = None

    def training_step(self, batch):
        self.first_batch_at = self.first_batch_at or time.perf_counter()
        return self.weight * 0

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def unchanged(batch):
    return batch


def pipeline(data, rows):
    return Pipeline(data, batch_size=rows, shuffle=True, num_threads=2)


def shuffled(data, rows):
    return DataLoader(data, rows, shuffle=True, collate_fn=unchanged)


def weighted(data, rows):
    return DataLoader(data, rows, sampler=WeightedRandomSampler(torch.ones(len(data)), len(data)), collate_fn=unchanged)


def measure(make, size, rows, folder):
    """Really trains on 90% of the epoch, and then resumes three times."""
    data, steps, path = Numbers(size), size * 9 // 10 // rows, folder / "90.ckpt"
    if make is pipeline:  # a row at a time in Python would take minutes; the order is the same for any reader
        first = Pipeline(readers.arrays(x=np.zeros(size, np.float32)), batch_size=rows, shuffle=True)
        data.fingerprint = first.reader.fingerprint
        with first.iterator("numpy") as batches:
            consumed = np.concatenate([batch["index"] for batch in itertools.islice(batches, steps)])
    else:
        first = make(data, rows)
    trainer = Trainer(max_steps=steps, **FLAGS)
    trainer.fit(Model(), first)
    trainer.save_checkpoint(path)
    consumed = consumed if make is pipeline else np.array(data.loaded)
    seconds = []
    for _ in range(3):
        data.loaded, model, loader = [], Model(), make(data, rows)
        trainer, begin = Trainer(max_steps=steps + 1, **FLAGS), time.perf_counter()
        trainer.fit(model, loader, ckpt_path=path)
        seconds.append(model.first_batch_at - begin)
    # Sampling with replacement repeats indices by itself, so there the count of loads is what tells.
    again = len(data.loaded) - rows if make is weighted else int(np.isin(data.loaded, consumed).sum())
    return statistics.median(seconds), again


def skip_indices(size, rows):
    begin = time.perf_counter()
    next(itertools.islice(shuffled(Numbers(size), rows).batch_sampler, size * 9 // 10 // rows, None))
    return time.perf_counter() - begin


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=10_000_000)
    parser.add_argument("--batch-size", type=int, default=1000)
    options = parser.parse_args()
    peer = statistics.median(skip_indices(options.samples, options.batch_size) for _ in range(3))
    for make in (pipeline, shuffled, weighted):
        with tempfile.TemporaryDirectory() as folder, quietly():
            seconds, again = measure(make, options.samples, options.batch_size, Path(folder))
        report(f"Resume, {make.__name__}, {again} consumed samples loaded", seconds, "skipping sampler", peer, "s")


if __name__ == "__main__":
    main()
