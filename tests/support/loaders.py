"""Every kind of training data that the resume contract covers. Each batch is a dict with `x`, `y` and `index`."""

import random

import numpy as np
import pytest
import torch
from pytorch_lightning.utilities import CombinedLoader
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)

from restrike.data import Pipeline, readers

SIZE, BATCH = 18, 4
X = np.random.default_rng(0).normal(size=(1000, 4)).astype(np.float32)
Y = (X.sum(axis=1) > 0).astype(np.int64)


def noise():
    return 0.1 * (torch.rand(()).item() + np.random.rand() + random.random())


def sample(index, shift=0.0):
    return {"x": torch.from_numpy(X[index] + np.float32(shift)), "y": Y[index], "index": int(index)}


class Fixed(Dataset):
    def __init__(self, size=SIZE):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return sample(index)


class Noisy(Fixed):
    """Draws from all three global generators, and from one of its own."""

    def __init__(self, size=SIZE):
        super().__init__(size)
        self.rng = np.random.default_rng(np.random.randint(1000))

    def __getitem__(self, index):
        return sample(index, noise() + self.rng.random())


class Counted(Fixed):
    """A map-style data set with a state."""

    loads = 0

    def __getitem__(self, index):
        self.loads += 1
        return sample(index, self.loads / 100)

    def state_dict(self):
        return {"loads": self.loads}

    def load_state_dict(self, state):
        self.loads = state["loads"]


class LazySampler:
    """Draws each index when it is asked for, between the model's own draws."""

    def __len__(self):
        return SIZE

    def __iter__(self):
        for _ in range(SIZE):
            yield (random.randrange(SIZE) + np.random.randint(SIZE) + int(torch.randint(SIZE, ()))) % SIZE


class RememberingBatchSampler:
    """Uneven batches from a list that it shuffles in place, a generator and an epoch counter of its own."""

    def __init__(self):
        self.indices, self.rng, self.epoch = list(range(SIZE)), random.Random(3), 0

    def __len__(self):
        return 4

    def __iter__(self):
        self.epoch += 1
        self.rng.shuffle(self.indices)
        cuts = [0, 2 + self.epoch, 8, 13, SIZE]
        return (self.indices[cuts[n] : cuts[n + 1]] for n in range(4))


class Stream(IterableDataset):
    def __init__(self):
        self.order = list(range(SIZE))

    def __iter__(self):
        worker = get_worker_info()
        order = self.order if worker is None else self.order[worker.id :: worker.num_workers]
        random.shuffle(order)
        for index in order:
            yield sample(index, noise())


class SizedStream(Stream):
    def __len__(self):
        return SIZE


class CountingStream(IterableDataset):
    """Counts its passes wherever it runs."""

    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        return (sample(index + 20 * self.passes, noise()) for index in range(10))


class StatefulStream(IterableDataset):
    def __init__(self):
        self.position = self.epoch = 0

    def __iter__(self):
        order = np.random.default_rng(self.epoch).permutation(SIZE)
        while self.position < SIZE:
            self.position += 1
            yield sample(order[self.position - 1], noise())
        self.position, self.epoch = 0, self.epoch + 1

    def state_dict(self):
        return {"position": self.position, "epoch": np.int64(self.epoch)}

    def load_state_dict(self, state):
        self.position, self.epoch = state["position"], int(state["epoch"])


class ContinuingLoader:
    """Goes on from where it was left, and closes an epoch only if it is asked for one batch too many."""

    def __init__(self):
        self.position = self.epoch = 0

    def __len__(self):
        return 4

    def __iter__(self):
        while self.position < 4:
            self.position += 1
            yield self.batch(self.position)
        self.position, self.epoch = 0, self.epoch + 1

    def batch(self, number):
        return torch.utils.data.default_collate([sample(20 * self.epoch + 4 * number + n, noise()) for n in range(4)])

    def state_dict(self):
        return {"position": self.position, "epoch": self.epoch}

    def load_state_dict(self, state):
        self.position, self.epoch = state["position"], state["epoch"]


class RestartingLoader(ContinuingLoader):
    """Starts a new epoch at each `iter`, unless a state has just been loaded."""

    loaded = False

    def __iter__(self):
        if not self.loaded:
            self.position, self.epoch = 0, self.epoch + 1
        self.loaded = False
        while self.position < 4:
            self.position += 1
            yield self.batch(self.position)

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.loaded = True


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __iter__(self):
        yield from self.inner


def jitter(one, rng):
    return {**one, "x": one["x"] + rng.normal(size=4).astype(np.float32)}


def pipeline(size=SIZE, **options):
    options = {"batch_size": BATCH, "shuffle": True, "seed": 5, **options}
    return Pipeline(readers.arrays(x=X[:size], y=Y[:size]), [jitter], **options)


def endless():
    while True:
        yield torch.utils.data.default_collate([sample(random.randrange(SIZE), noise()) for _ in range(BATCH)])


def torchdata(dataset, **options):
    return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader(dataset, batch_size=BATCH, **options)


def shuffled(dataset=Noisy, **options):
    return DataLoader(dataset(), **{"batch_size": BATCH, "shuffle": True, **options})


def with_sampler(sampler, **options):
    return DataLoader(Noisy(), batch_size=BATCH, sampler=sampler, **options)


# These never load a consumed sample again, and resume without a warning.
QUIET = {
    "pipeline": pipeline,
    "pipeline, drop": lambda: pipeline(last_batch="drop", num_threads=3),
    "pipeline, fill": lambda: pipeline(last_batch="fill", num_threads=0),
    "sequential": lambda: DataLoader(Noisy(), batch_size=BATCH),
    "shuffled": shuffled,
    "shuffled by a generator": lambda: shuffled(generator=torch.Generator().manual_seed(1), drop_last=True),
    "workers": lambda: shuffled(num_workers=2),
    "persistent workers": lambda: shuffled(num_workers=2, persistent_workers=True),
    "weighted sampler": lambda: with_sampler(WeightedRandomSampler(torch.arange(1.0, SIZE + 1), SIZE)),
    "random subset": lambda: with_sampler(SubsetRandomSampler(np.random.permutation(SIZE)[:15].tolist())),
    "repeating, by the global generator": lambda: with_sampler(
        RandomSampler(range(7), num_samples=SIZE, generator=torch.default_generator)
    ),
    "lazy sampler": lambda: with_sampler(LazySampler()),
    "lazy sampler, workers": lambda: with_sampler(LazySampler(), num_workers=1, persistent_workers=True),
    "batch sampler": lambda: DataLoader(Noisy(), batch_sampler=RememberingBatchSampler()),
    "batch sampler, workers": lambda: DataLoader(Noisy(), batch_sampler=RememberingBatchSampler(), num_workers=1),
    "whole batches by index": lambda: DataLoader(
        Batches(), batch_size=None, sampler=BatchSampler(RandomSampler(range(SIZE)), BATCH, drop_last=False)
    ),
    "torchdata": lambda: torchdata(Noisy(), shuffle=True),
    "torchdata, workers": lambda: torchdata(Noisy(), shuffle=True, num_workers=2, persistent_workers=True),
    "torchdata, stream": lambda: torchdata(StatefulStream()),
    "stateful stream": lambda: DataLoader(StatefulStream(), batch_size=BATCH),
    "continuing loader": ContinuingLoader,
    "restarting loader": RestartingLoader,
    "cycled": lambda: {"a": pipeline(), "b": DataLoader(Noisy(7), batch_size=BATCH, shuffle=True), "c": pipeline(6)},
    "min_size": lambda: CombinedLoader([shuffled(), pipeline(14)], "min_size"),
    "max_size": lambda: CombinedLoader({"a": shuffled(), "b": pipeline(6)}, "max_size"),
}
# These resume by fast-forward, and say so.
FAST_FORWARDED = {
    "stream": lambda: DataLoader(Stream(), batch_size=BATCH),
    "stream with a length": lambda: DataLoader(SizedStream(), batch_size=BATCH),
    "stream, workers": lambda: DataLoader(Stream(), batch_size=BATCH, num_workers=2),
    "stream, persistent workers": lambda: DataLoader(Stream(), BATCH, num_workers=2, persistent_workers=True),
    "stream beside a pipeline": lambda: [DataLoader(Stream(), batch_size=BATCH), pipeline(6)],
    "wrapped loader": lambda: Wrapper(shuffled(num_workers=1, persistent_workers=True)),
    "wrapped pipeline": lambda: Wrapper(pipeline().iterator()),
}


class Batches(Noisy):
    def __getitem__(self, indices):
        return torch.utils.data.default_collate([Noisy.__getitem__(self, index) for index in indices])
