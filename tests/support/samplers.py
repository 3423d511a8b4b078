"""Samplers of every habit, over `SIZE` samples, and loaders made of them."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from support.loaders import Batches, Fixed

SIZE = 29


class Sized:
    def __len__(self):
        return SIZE


class Yielding(Sized):
    """Draws each index from the global generators when it is asked for."""

    def __iter__(self):
        left = list(range(SIZE))
        while left:
            yield left.pop((random.randrange(SIZE) + np.random.randint(SIZE)) % len(left))


class WithGenerator(Sized):
    def __init__(self):
        self.rng = random.Random(3)

    def __iter__(self):
        left = list(range(SIZE))
        while left:
            yield left.pop(self.rng.randrange(len(left)))


class ByEpoch(Sized):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(np.random.default_rng(self.epoch).permutation(SIZE).tolist())


class ShuffledInSetEpoch(Sized):
    """By the global generator, which differs among ranks."""

    def __init__(self):
        self.order = list(range(SIZE))

    def set_epoch(self, epoch):
        random.shuffle(self.order)

    def __iter__(self):
        return iter(self.order)


class Unsized:
    def __iter__(self):
        return iter(torch.randperm(SIZE).tolist())


class Buckets:
    """Batches of unequal sizes, whatever the layout."""

    def __len__(self):
        return 8

    def __iter__(self):
        order, cuts = torch.randperm(SIZE).tolist(), [0, 2, 7, 10, 14, 15, 21, 24, SIZE]
        return (order[cuts[number] : cuts[number + 1]] for number in range(8))


class Grouped(Sized):
    """Sorts within groups of batches, as transformers' LengthGroupedSampler does."""

    def __init__(self, batch_size):
        self.group = 2 * batch_size

    def __iter__(self):
        order = torch.randperm(SIZE).tolist()
        return iter([one for start in range(0, SIZE, self.group) for one in sorted(order[start : start + self.group])])


def seeded():
    return torch.Generator().manual_seed(1)


WEIGHTS = torch.arange(1.0, SIZE + 1)
OWN_ORDER = {  # which follows from the sampler alone
    "weighted, own generator": lambda: WeightedRandomSampler(WEIGHTS, SIZE, generator=seeded()),
    "own generator": WithGenerator,
    "by epoch": ByEpoch,
    "list": lambda: list(range(SIZE))[::-1],
}
GLOBAL_ORDER = {
    "weighted": lambda: WeightedRandomSampler(WEIGHTS, SIZE),
    "subset": lambda: SubsetRandomSampler(range(3, SIZE)),
    "with replacement": lambda: RandomSampler(range(SIZE), replacement=True, num_samples=40),
    "yielding": Yielding,
    "unsized": Unsized,
}
SAMPLERS = {**OWN_ORDER, **GLOBAL_ORDER, "shuffled in set_epoch": ShuffledInSetEpoch}


def loader(name, rows, rank=0, ranks=1, **options):
    if name == "buckets":
        return DataLoader(Fixed(SIZE), batch_sampler=Buckets(), **options)
    if name == "whole batches":
        return DataLoader(Batches(SIZE), None, sampler=BatchSampler(ByEpoch(), rows, False), **options)
    if name == "shuffled" or (name == "distributed or shuffled" and ranks == 1):
        return DataLoader(Fixed(SIZE), rows, shuffle=True, **options)
    if name.startswith("torchdata"):
        torchdata = pytest.importorskip("torchdata.stateful_dataloader")
        distributed = torchdata.sampler.StatefulDistributedSampler
        sampler = distributed(Fixed(SIZE), ranks, rank) if name.endswith("distributed") else Yielding()
        return torchdata.StatefulDataLoader(Fixed(SIZE), rows, sampler=sampler, **options)
    sampler = DistributedSampler(Fixed(SIZE), ranks, rank, seed=4) if "distributed" in name else SAMPLERS[name]()
    return DataLoader(Fixed(SIZE), rows, sampler=sampler, **options)
