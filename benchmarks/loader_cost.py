"""The rate of a DataLoader that Restrike keeps resumable, beside the bare DataLoader's. Nothing trains on the batches.

Most samples are rows of a tensor in memory, the cheapest that there are, so that any added cost shows.
"""

import argparse
import random
import time

import torch
from common import quietly, report_rounds
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from restrike.data.sources import Shard, training_source
from restrike.data.sources.unlabelled import unlabelled

ROWS, BATCHES, TURN = 32, 1000, 50


def rows(count=ROWS * BATCHES):
    return TensorDataset(torch.randn(count, 32), torch.randn(count, 1))


class Stream(IterableDataset):
    def __init__(self):
        self.rows = rows()

    def __iter__(self):
        return (self.rows[number] for number in range(len(self.rows)))


class StatefulStream(Stream):
    place = 0

    def __iter__(self):
        for number in range(len(self.rows)):
            self.place = number + 1
            yield self.rows[number]

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        raise NotImplementedError("The benchmark does not resume.")


class Pictures(IterableDataset):
    """As much work for each sample as CIFAR's usual flip, crop and scaling."""

    def __iter__(self):
        for picture in torch.randint(256, (ROWS * BATCHES, 3, 32, 32), dtype=torch.uint8):
            top, left = torch.randint(9, (2,)).tolist()
            padded = torch.nn.functional.pad(picture.flip(-1) if torch.rand(()) < 0.5 else picture, [4] * 4)
            yield (padded[:, top : top + 32, left : left + 32] / 255 - 0.5) / 0.25


def weighted():
    return DataLoader(rows(), ROWS, sampler=WeightedRandomSampler(torch.ones(ROWS * BATCHES), ROWS * BATCHES))


class OwnSampler:
    def __iter__(self):
        return iter(torch.randperm(ROWS * BATCHES).tolist())


class YieldingSampler:
    def __iter__(self):
        yield from torch.randperm(ROWS * BATCHES).tolist()


LOADERS = {
    "sequential": lambda: DataLoader(rows(), ROWS),
    "shuffled": lambda: DataLoader(rows(), ROWS, shuffle=True),
    "shuffled, 2 million samples": lambda: DataLoader(rows(2 * 10**6), ROWS, shuffle=True),
    "shuffled, a worker": lambda: DataLoader(rows(), ROWS, shuffle=True, num_workers=1),
    "weighted sampler": weighted,
    "own sampler that lists": lambda: DataLoader(rows(), ROWS, sampler=OwnSampler()),
    "own sampler that yields": lambda: DataLoader(rows(), ROWS, sampler=YieldingSampler()),
    "iterable data set": lambda: DataLoader(Stream(), ROWS),
    "iterable data set with a state": lambda: DataLoader(StatefulStream(), ROWS),
    "iterable data set of small pictures": lambda: DataLoader(Pictures(), ROWS),
    "iterable data set, a worker": lambda: DataLoader(Stream(), ROWS, num_workers=1),
    "torchdata, shuffled": lambda: StatefulDataLoader(rows(), ROWS, shuffle=True),
    "torchdata, iterable data set, a worker": lambda: StatefulDataLoader(StatefulStream(), ROWS, num_workers=1),
    "torchdata, iterable data set": lambda: StatefulDataLoader(StatefulStream(), ROWS),
}


def rate(batches):
    began = time.perf_counter()
    for _ in range(TURN):
        next(batches)
    return TURN / (time.perf_counter() - began)


def resumable(loader):
    source = training_source(loader, "the loader", Shard())
    source.start(0, None)
    return source


def rates(loader, order):
    """Ours, bare, and bare with no profiler label. They take short turns, so that a change in load falls on all.

    Who opens first and who follows whom is drawn by lot, so that no place favours one of them.
    """
    openers = [resumable, iter, lambda loader: unlabelled(iter(loader))]
    contenders = {opener: opener(loader) for opener in order.sample(openers, 3)}
    turns = [{one: rate(contenders[one]) for one in order.sample(openers, 3)} for _ in range(BATCHES // TURN)]
    contenders[resumable].close()
    return [[turn[opener] for opener in openers] for turn in turns[1:]]  # the first turn starts the pass


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()
    torch.set_num_threads(1)
    order = random.Random(0)
    for title, make in LOADERS.items():
        with quietly():
            loader = make()
            turns = [turn for _ in range(options.rounds) for turn in rates(loader, order)]
        report_rounds(f"Resumable, {title}", "bare", [turn[:2] for turn in turns], "batches/s", at_least=0.95)
        if not loader.num_workers:
            report_rounds("    The same", "bare, with no label", [turn[::2] for turn in turns], "batches/s")


if __name__ == "__main__":
    main()
