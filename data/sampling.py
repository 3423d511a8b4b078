"""Which sample is at each position of an epoch: every sample once, or drawn by weights.

An order is a function of (seed, epoch, position). Checkpoints store only a position, so a change to any value
computed here breaks every saved run.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from restrike.data.order import derived_seed, hashed, sample_indices, shuffled
from restrike.data.types import Reader

# Positions are computed a block at a time, which spreads NumPy's cost per call over many batches.
_BLOCK = 8192
# A mix shuffles the turns of its readers within runs of this many positions.
_RUN = 64
# The weights of a mix become whole numbers with about this sum.
_WHOLE = 1 << 40


class Shards(NamedTuple):
    """Where each shard's samples start, with the total at the end, and how many shards are shuffled together."""

    starts: np.ndarray
    at_once: int


class Order(ABC):
    """An epoch of `size` positions. If it `repeats`, a sample may be at more than one."""

    size: int
    repeats = True

    def __init__(self, size: int) -> None:
        self.size = size
        self._recent = _Recent()

    def indices(self, positions: range, *, seed: int, epoch: int, shuffle: bool) -> np.ndarray:
        """The reader's indices at a non-empty run of consecutive positions. Unshuffled epochs are all the same."""
        if not shuffle:
            seed = epoch = 0
        pieces = []
        for start in range(positions.start - positions.start % _BLOCK, positions.stop, _BLOCK):
            block = self._recent.get(self.compute, range(start, min(start + _BLOCK, self.size)), seed, epoch, shuffle)
            pieces.append(block[max(positions.start - start, 0) : positions.stop - start])
        return np.concatenate(pieces)

    def leaves_out(self) -> bool:
        """Whether an unshuffled epoch may lack samples that shuffled ones would come to."""
        return self.repeats

    @abstractmethod
    def compute(self, positions: range, seed: int, epoch: int, shuffle: bool) -> np.ndarray:
        """Like `indices`, for at most `_BLOCK + 2 * _RUN` positions."""


class OrderedReader:
    """A reader that brings its own order."""

    order: Order

    @property
    def has_weights(self) -> bool:
        """Whether it draws anything else than each sample once."""
        return self.order.repeats


def has_weights(reader: object) -> bool:
    return isinstance(reader, OrderedReader) and reader.has_weights


def order_of(reader: Reader) -> Order:
    return reader.order if isinstance(reader, OrderedReader) else EachOnce(len(reader))


class EachOnce(Order):
    """Every sample once."""

    repeats = False

    def __init__(self, size: int, shards: Shards | None = None) -> None:
        super().__init__(size)
        self.shards = shards

    def indices(self, positions: range, *, seed: int, epoch: int, shuffle: bool) -> np.ndarray:
        if self.shards is None:
            return sample_indices(positions, self.size, seed=seed, epoch=epoch, shuffle=shuffle)
        return super().indices(positions, seed=seed, epoch=epoch, shuffle=shuffle)

    def compute(self, positions: range, seed: int, epoch: int, shuffle: bool) -> np.ndarray:
        if not shuffle:
            return _array(positions)
        if self.shards is None:
            return shuffled(_array(positions), self.size, seed, epoch)
        return _shuffled_by_shards(positions, self.shards, seed, epoch)


class _Drawn(Order):
    """An epoch's draws are numbered, `draw` gives the sample of each, and a shuffle permutes the numbers."""

    def __init__(self, size: int, shards: Shards | None) -> None:
        super().__init__(size)
        self._shards = shards
        self._recent_totals = _Recent()

    @abstractmethod
    def draw(self, numbers: np.ndarray, seed: int, epoch: int, shuffle: bool) -> np.ndarray: ...

    def compute(self, positions: range, seed: int, epoch: int, shuffle: bool) -> np.ndarray:
        if not shuffle:
            return self.draw(_array(positions), seed, epoch, shuffle)
        if self._shards is None:
            return self.draw(shuffled(_array(positions), self.size, seed, epoch), seed, epoch, shuffle)
        # The same draws, numbered in the reader's order so that those from one shard are consecutive.
        totals = self._recent_totals.get(self._totals, int(self._shards.starts[-1]), seed, epoch)
        shards = self._shards._replace(starts=totals[self._shards.starts])
        return np.searchsorted(totals, _shuffled_by_shards(positions, shards, seed, epoch), side="right") - 1

    def _totals(self, samples: int, seed: int, epoch: int) -> np.ndarray:
        """How many of an epoch's draws go to the samples before each one."""
        counts = np.zeros(samples + 1, np.int64)
        for start in range(0, self.size, 16 * _BLOCK):
            np.add.at(
                counts[1:], self.draw(np.arange(start, min(start + 16 * _BLOCK, self.size)), seed, epoch, True), 1
            )
        return np.cumsum(counts, out=counts)


class Weighted(_Drawn):
    """Stratified sampling: the weights lie end to end, and each draw is a random point in its own equal part."""

    def __init__(self, weights: np.ndarray, size: int, shards: Shards | None) -> None:
        super().__init__(size, shards)
        # Whole numbers add up to the same sums on every machine.
        whole = np.ceil(weights / weights.max() * 2.0 ** (62 - len(weights).bit_length())).astype(np.int64)
        self.ends = np.cumsum(whole, out=whole)

    def draw(self, numbers: np.ndarray, seed: int, epoch: int, shuffle: bool) -> np.ndarray:
        total = int(self.ends[-1])
        within = ((hashed(numbers, derived_seed(seed, "weights"), epoch) >> np.uint64(44)) + 0.5) / 2**20
        points = ((numbers + within) * (total / self.size)).astype(np.int64)
        return np.searchsorted(self.ends, np.minimum(points, total - 1), side="right")


class Balanced(_Drawn):
    """The classes take turns. Each goes round all its samples, and the next epoch goes on where this one ends."""

    def __init__(self, classes: np.ndarray, size: int, shards: Shards | None) -> None:
        super().__init__(size, shards)
        self._members = np.argsort(classes, kind="stable")
        self._counts = np.bincount(classes)
        self._starts = np.cumsum(self._counts) - self._counts
        # A stride with no factor in common with a count visits every member once in a round. One near the golden
        # ratio of the count spreads any part of a round over the whole class.
        self._strides = self._counts * 618_034 // 1_000_000
        while (unfit := np.gcd(self._strides, self._counts) != 1).any():
            self._strides += unfit

    def draw(self, numbers: np.ndarray, seed: int, epoch: int, shuffle: bool) -> np.ndarray:
        turns, classes = np.divmod(epoch * self.size + numbers, len(self._counts))
        if shuffle:  # Or else an epoch that ends within a round would favour a run of neighbouring classes.
            classes = shuffled(classes, len(self._counts), derived_seed(seed, "turns"), 0)
        counts = self._counts[classes]
        if shuffle:
            first = (hashed(classes, derived_seed(seed, "classes"), 0) >> np.uint64(2)).astype(np.int64)
            turns = first + turns % counts * self._strides[classes]
        return self._members[self._starts[classes] + turns % counts]


class Mixed(Order):
    """Readers take turns in proportion to their weights. Each runs through its own epochs, one after the other."""

    def __init__(self, orders: Sequence[Order], starts: Sequence[int], weights: Sequence[float], size: int) -> None:
        super().__init__(size)
        self.orders, self._starts = orders, starts
        total = sum(map(Fraction, weights))
        self.shares = [Fraction(weight) / total for weight in weights]
        self._weights = [max(round(share * _WHOLE), int(share > 0)) for share in self.shares]

    def leaves_out(self) -> bool:
        pairs = zip(self.orders, self.shares, strict=True)
        return any(share and (order.leaves_out() or share * self.size < order.size) for order, share in pairs)

    def compute(self, positions: range, seed: int, epoch: int, shuffle: bool) -> np.ndarray:
        start = positions.start - positions.start % _RUN
        stop = min(positions.stop + -positions.stop % _RUN, self.size)
        places = np.arange(stop - start)
        if shuffle:
            places = np.lexsort((hashed(places + start, derived_seed(seed, "turns"), epoch), places // _RUN))
        indices = np.empty(stop - start, np.int64)
        for number, first, own in self._turns(range(len(self.orders)), epoch * self.size + start, places):
            order, own_seed = self.orders[number], derived_seed(seed, f"reader {number}")
            end, size = first + len(own), order.size
            pieces = [
                order.compute(
                    range(max(first - lap * size, 0), min(end - lap * size, size)), own_seed, lap * shuffle, shuffle
                )
                for lap in range(first // size, (end - 1) // size + 1)
            ]
            # A reader's samples keep their order, so that it repeats none before it has given all.
            indices[np.sort(own)] = np.concatenate(pieces) + self._starts[number]
        return indices[positions.start - start : positions.stop - start]

    def _turns(self, readers: range, first: int, places: np.ndarray) -> list[tuple[int, int, np.ndarray]]:
        """Deals `places` to `readers`, which have had `first` turns. Gives each one's number, turns so far and places.

        The two halves of the readers alternate as the steps of Bresenham's line do, and so on within each half.
        """
        if not len(places):
            return []
        if len(readers) == 1:
            return [(readers[0], first, places)]
        left, right = readers[: len(readers) // 2], readers[len(readers) // 2 :]
        weight, total = (sum(self._weights[part.start : part.stop]) for part in (left, readers))
        before, rest = divmod(first * weight + total // 2, total)
        is_left = np.diff((rest + np.arange(len(places) + 1) * weight) // total) > 0
        return self._turns(left, before, places[is_left]) + self._turns(right, first - before, places[~is_left])


def _shuffled_by_shards(positions: range, shards: Shards, seed: int, epoch: int) -> np.ndarray:
    """Shuffles the shards, cuts them into groups of nearly equal number, and shuffles the samples of each group."""
    count = len(shards.starts) - 1
    order = shuffled(np.arange(count), count, derived_seed(seed, "shards"), epoch)
    starts = np.concatenate([[0], np.cumsum(np.diff(shards.starts)[order])])
    groups = -(-count // shards.at_once)
    bounds = starts[np.arange(groups + 1) * count // groups]
    first, last = np.searchsorted(bounds, [positions[0], positions[-1]], side="right") - 1
    pieces = []
    for group in range(first, last + 1):
        start, stop = bounds[group : group + 2].tolist()
        own = np.arange(max(positions.start, start), min(positions.stop, stop)) - start
        pieces.append(start + shuffled(own, stop - start, derived_seed(seed, f"group {group}"), epoch))
    places = np.concatenate(pieces)
    shard = np.searchsorted(starts, places, side="right") - 1
    return shards.starts[order[shard]] + places - starts[shard]


def _array(positions: range) -> np.ndarray:
    return np.arange(positions.start, positions.stop, dtype=np.int64)


class _Recent:
    """The last two results of a function, since loading runs ahead into the next block or epoch. Copies are empty."""

    def __init__(self) -> None:
        self._results: tuple[tuple[Hashable, np.ndarray], ...] = ()

    def get(self, function: Callable[..., np.ndarray], *arguments: Hashable) -> np.ndarray:
        for key, result in self._results:
            if key == arguments:
                return result
        result = function(*arguments)
        self._results = ((arguments, result), *self._results[:1])
        return result

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Recent, ()
