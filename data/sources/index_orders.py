"""The order of a sequential or plainly shuffled DataLoader, in a form that can be entered in the middle."""

from collections.abc import Callable
from typing import TypedDict

import torch
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler

from restrike.data.errors import ResumeError
from restrike.data.order import loss_weight, sample_indices, shard_rows
from restrike.data.sources import random_state
from restrike.data.sources.protocol import Shard
from restrike.data.sources.sharding import unsharded
from restrike.data.sources.torch_compat import TorchLoader, is_stock
from restrike.data.sources.workers import NumberedIndices

_MOST_IN_A_TABLE = 2**20  # samples; beyond that, making torch's permutation would hold up a resume


class IndexedOrderState(TypedDict):
    shuffled: bool
    first_seed: int | None
    passes: int
    seed: int | None
    samples: int


class Permutation(TypedDict):
    """A place in `torch.randperm`'s order, which both `shuffle=True` and a `DistributedSampler` follow."""

    size: int
    seed: int | None  # None for the sequential order
    consumed: int


class IndexedOrder:
    """Sequential, or `shuffle=True`. Its position is a count of samples, so it holds under any layout."""

    kind = "sequential or plainly shuffled"

    @staticmethod
    def fits(loader: TorchLoader) -> bool:
        batches = unsharded(loader.batch_sampler)
        if not is_stock(batches, BatchSampler):
            return False
        if is_stock(batches.sampler, RandomSampler):
            return not batches.sampler.replacement and len(batches.sampler) == len(batches.sampler.data_source)
        return is_stock(batches.sampler, SequentialSampler)

    def __init__(self, loader: TorchLoader, name: str) -> None:
        self._name = name
        self._shard: Shard = getattr(loader.batch_sampler, "shard", Shard())
        self._batches = unsharded(loader.batch_sampler)
        self._step_rows = self._batches.batch_size * self._shard.count
        self._shuffled = not is_stock(self._batches.sampler, SequentialSampler)
        self._first_seed: int | None = None
        self._seed: int | None = None
        self._passes = self._first_sample = self._first_batch = 0

    def start(self, epoch: int) -> None:
        self._passes += self._seed is not None
        self._seed = None
        self._first_sample = self._first_batch = 0

    def indices(self) -> NumberedIndices:
        samples_at = self._order()
        size, steps = self._batches.batch_size, (self._size - self._first_sample) // self._step_rows
        for begin in range(self._first_sample, self._first_sample + steps * self._step_rows, self._step_rows):
            first = begin + self._shard.rank * size
            yield begin, samples_at(range(first, first + size))
        for number in range(self._first_batch + steps, self._batches_left(0)):  # a short last step
            begin, rows, mine = self._step(number)
            places = mine or range(min(rows, size))  # a filler repeats another rank's rows
            yield begin, samples_at(range(begin + places.start, begin + places.stop))

    def loss_weight(self, number: int) -> float:
        _, rows, mine = self._step(number)
        return loss_weight(len(mine), rows, self._shard.count)

    def samples(self, consumed: int) -> int:
        return min(self._step(consumed)[0], self._size)

    def state_dict(self, consumed: int) -> IndexedOrderState:
        return {
            "shuffled": self._shuffled,
            "first_seed": self._first_seed,
            "passes": self._passes,
            "seed": self._seed,
            "samples": self.samples(consumed),
        }

    def load_state_dict(self, state: IndexedOrderState, *, finished: bool) -> int:
        self._first_seed, self._passes, self._seed = state["first_seed"], state["passes"], state["seed"]
        if finished:
            return 0
        if state["shuffled"] != self._shuffled:
            raise ResumeError(f"{self._name} had shuffle={state['shuffled']} and now has shuffle={self._shuffled}.")
        self._first_sample = state["samples"]
        self._first_batch = self._batches_left(0) - self._batches_left(self._first_sample)
        return self._first_batch

    @staticmethod
    def permutation_of(state: IndexedOrderState, size: int) -> Permutation | None:
        if state["shuffled"] and (size > _MOST_IN_A_TABLE or state["seed"] is None):
            return None
        return Permutation(size=size, seed=state["seed"], consumed=state["samples"])

    def go_on_with(self, permutation: Permutation) -> int | None:
        """None if this order cannot follow it."""
        seed = permutation["seed"]
        if permutation["size"] != self._size or (seed is not None and self._size > _MOST_IN_A_TABLE):
            return None
        state = IndexedOrderState(
            shuffled=seed is not None, first_seed=None, passes=0, seed=seed, samples=permutation["consumed"]
        )
        return self.load_state_dict(state, finished=False)

    @property
    def _size(self) -> int:
        return len(self._batches.sampler)

    def _step(self, number: int) -> tuple[int, int, range]:
        """Where a step begins in the order, how many rows it has over all ranks, and which of them are ours."""
        begin = self._first_sample + (number - self._first_batch) * self._step_rows
        rows = max(min(self._step_rows, self._size - begin), 0)
        return begin, rows, shard_rows(rows, self._batches.batch_size, self._shard.rank, self._shard.count)

    def _order(self) -> Callable[[range], list[int]]:
        if not self._shuffled:
            return list
        if self._seed is None:
            self._seed = self._next_seed()
        size, seed = self._size, self._seed
        if size > _MOST_IN_A_TABLE:
            return lambda places: sample_indices(places, size, seed=seed, epoch=0, shuffle=True).tolist()
        table = torch.randperm(size, generator=torch.Generator().manual_seed(seed)).numpy()  # as RandomSampler does
        return lambda places: table[places.start : places.stop].tolist()

    def _next_seed(self) -> int:
        if (generator := self._batches.sampler.generator) is not None:
            return self._shard.from_first_rank(random_state.draw_seed(generator))
        # Only the first comes from the global generator. How far the model has moved that by a later epoch depends
        # on the batch size and the number of ranks, and the order must not.
        if self._first_seed is None:
            self._first_seed = self._shard.from_first_rank(random_state.draw_seed(None))
        assert self._first_seed is not None
        return random_state.mix(self._first_seed, self._passes) if self._passes else self._first_seed

    def _batches_left(self, consumed_samples: int) -> int:
        whole, rest = divmod(self._size - consumed_samples, self._step_rows)
        return whole + (rest > 0 and not self._batches.drop_last)
