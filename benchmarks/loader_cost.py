"""What it costs to keep a DataLoader resumable, beside the bare DataLoader. Nothing trains on the batches.

The added time per batch is taken on rows of a tensor in memory, the cheapest samples that there are. The ratio is
taken on the same batches with 5 ms of arithmetic added to each.
"""

import argparse
import random
import statistics
import time
from functools import partial

import torch
from common import quietly, report_rounds
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader

from restrike.data.sources import Shard, training_source

ROWS, BATCHES, TURN = 32, 200, 20
SLOW_SECONDS = 0.005
MATRIX = torch.ones(64, 64)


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


class OwnSampler:
    def __iter__(self):
        return iter(torch.randperm(ROWS * BATCHES).tolist())


class YieldingSampler:
    def __iter__(self):
        yield from torch.randperm(ROWS * BATCHES).tolist()


WEIGHTED = WeightedRandomSampler(torch.ones(ROWS * BATCHES), ROWS * BATCHES)
LOADERS = {
    "sequential": partial(DataLoader, rows()),
    "shuffled": partial(DataLoader, rows(), shuffle=True),
    "shuffled, 2 million samples": partial(DataLoader, rows(2 * 10**6), shuffle=True),
    "shuffled, a worker": partial(DataLoader, rows(), shuffle=True, num_workers=1),
    "weighted sampler": partial(DataLoader, rows(), sampler=WEIGHTED),
    "own sampler that lists": partial(DataLoader, rows(), sampler=OwnSampler()),
    "own sampler that yields": partial(DataLoader, rows(), sampler=YieldingSampler()),
    "iterable data set": partial(DataLoader, Stream()),
    "iterable data set with a state": partial(DataLoader, StatefulStream()),
    "iterable data set, a worker": partial(DataLoader, Stream(), num_workers=1),
    "torchdata, shuffled": partial(StatefulDataLoader, rows(), shuffle=True),
    "torchdata, iterable data set": partial(StatefulDataLoader, StatefulStream()),
    "torchdata, iterable data set, a worker": partial(StatefulDataLoader, StatefulStream(), num_workers=1),
}


def collate(products, samples):
    for _ in range(products):
        MATRIX @ MATRIX
    return default_collate(samples)


def seconds_per_batch(batches, clock):
    began = clock()
    for _ in range(TURN):
        next(batches)
    return (clock() - began) / TURN


def products_for_a_slow_batch(clock):
    """How many matrix products, with the loading of its rows, make a batch take SLOW_SECONDS."""

    def seconds(products):
        batches = iter(DataLoader(rows(), ROWS, collate_fn=partial(collate, products)))
        return statistics.median(seconds_per_batch(batches, clock) for _ in range(5))

    cheap = seconds(0)
    return round(500 * (SLOW_SECONDS - cheap) / (seconds(500) - cheap))


def one_pass(loader, order, clock):
    """Pairs of (ours, bare). They take short turns in a random order, so that a change in load falls on both."""
    source = training_source(loader, "the loader", Shard())
    source.start(0, None)  # with no limit, a loader's own state is copied before every batch
    both = [source, iter(loader)]
    turns = [{n: seconds_per_batch(both[n], clock) for n in order.sample((0, 1), 2)} for _ in range(BATCHES // TURN)]
    source.close()
    return [(turn[0], turn[1]) for turn in turns[1:]]  # the first turn starts the pass


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="count only this process's time, for a busy machine")
    options = parser.parse_args()
    torch.set_num_threads(1)
    order, clock = random.Random(0), time.process_time if options.cpu_time else time.perf_counter

    def measure(make, products):
        with quietly():
            loader = make(batch_size=ROWS, collate_fn=partial(collate, products))
            return [pair for _ in range(options.rounds) for pair in one_pass(loader, order, clock)]

    products = products_for_a_slow_batch(clock)
    for title, make in LOADERS.items():
        added = statistics.median(ours - bare for ours, bare in measure(make, 0))
        print(f"Resumable, {title}: {added * 1e6:+.0f} microseconds per batch", flush=True)
        slow = [(ours * 1e3, bare * 1e3) for ours, bare in measure(make, products)]
        report_rounds("    With 5 ms batches", "bare", slow, "ms", at_most=1.05)


if __name__ == "__main__":
    main()
