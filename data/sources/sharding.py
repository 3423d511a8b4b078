"""Spreads a DataLoader over ranks: each step takes one batch for every rank from the loader's own order."""

import copy
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import count, islice
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from restrike.data.order import shard_rows
from restrike.data.sources import random_state
from restrike.data.sources.attributes import Attributes
from restrike.data.sources.parts import is_map_style, parts_of
from restrike.data.sources.protocol import Shard
from restrike.data.sources.workers import draws_only_at_first, index_slot, is_stock


class ShardedBatches:
    """One rank's part of a batch sampler. Every rank runs the whole sampler, on the same random numbers.

    Nothing is padded. In training, a rank that a short last step leaves without rows gets a filler of share 0.
    """

    def __init__(self, batches: Any, shard: Shard, seed: int, *, training: bool) -> None:
        self.unsharded = batches
        self.shard = shard
        self.shard_seed = seed
        self.shard_passes = 0
        self._training = training
        self._splits_rows = is_stock(batches, BatchSampler)
        self._drops_short_step = training and self._splits_rows and batches.drop_last
        self._short_step: tuple[int, float] | None = None

    @property
    def sampler(self) -> Any:
        """Where Lightning looks for a `set_epoch` to call."""
        return getattr(self.unsharded, "sampler", self.unsharded)

    def __getattr__(self, name: str) -> Any:
        """The user's own attributes and methods, such as `batch_size` or `set_epoch`."""
        if name.startswith("_") or name in ("unsharded", "state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(self.unsharded, name)

    def __len__(self) -> int:
        if self._splits_rows:
            rows, size = self.unsharded.batch_size, len(self.unsharded.sampler)
            steps, rest = divmod(size - size % rows if self.unsharded.drop_last else size, rows * self.shard.count)
        else:
            steps, rest = divmod(len(self.unsharded), self.shard.count)
        return steps + (rest > (0 if self._training else self.shard.rank) and not self._drops_short_step)

    def __iter__(self) -> Iterator[Any]:
        self.shard_passes += 1
        self._short_step = None
        stream = random_state.Stream.seeded(random_state.mix(self.shard_seed, self.shard_passes))
        batches = (batch for batch in self.unsharded)
        later = nullcontext() if draws_only_at_first(self.unsharded) else stream
        for step in count():
            with later if step else stream:
                group = list(islice(batches, self.shard.count))
            short = len(group) < self.shard.count or (self._splits_rows and len(group[-1]) < self.unsharded.batch_size)
            if not group or (short and self._drops_short_step):
                return
            if not short:
                yield group[self.shard.rank]
                continue
            mine, share = self._part_of(group)
            self._short_step = (step, share)
            if share or self._training:
                yield mine if share else group[0]
            return

    def share(self, step: int) -> float:
        return self._short_step[1] if self._short_step and self._short_step[0] == step else 1.0

    def _part_of(self, group: list[Any]) -> tuple[Any, float]:
        rank, ranks = self.shard.rank, self.shard.count
        if not self._splits_rows:
            return (group[rank], ranks / len(group)) if rank < len(group) else (None, 0.0)
        rows = [index for batch in group for index in batch]
        mine = shard_rows(len(rows), self.unsharded.batch_size, rank, ranks)
        return rows[mine.start : mine.stop], len(mine) * ranks / len(rows)


def sharding_of(loader: object) -> ShardedBatches | None:
    """Our sharding of `loader`, however deep a reset hook has wrapped it."""
    return next((part.owner for part in parts_of(loader) if isinstance(part.owner, ShardedBatches)), None)


def sharded(loader: Any, shard: Shard, *, training: bool) -> Any:
    """A copy of a map-style DataLoader that gives only this rank's batches. Any other loader comes back as it is."""
    if not is_map_style(loader) or any(
        isinstance(part.owner, ShardedBatches | DistributedSampler) for part in parts_of(loader)
    ):
        return loader
    slot = index_slot(loader)
    batches = getattr(loader, slot)
    order = Attributes(loader, order_only=True)
    with random_state.fork_rng():
        seed, memory = shard.from_first_rank((random_state.draw_seed(None), order.capture()))
    order.restore(memory)
    return with_batches(loader, ShardedBatches(batches, shard, seed, training=training))


def with_batches(loader: DataLoader[Any], batches: Any) -> DataLoader[Any]:
    loader = copy.copy(loader)
    vars(loader).update({index_slot(loader): batches, "_iterator": None})
    return loader


def keeping_last_batch(loader: Any) -> Any:
    """For prediction, which ignores `drop_last`."""
    batches = getattr(loader, "batch_sampler", None)
    if not (isinstance(loader, DataLoader) and is_stock(batches, BatchSampler) and loader.drop_last):
        return loader
    assert batches is not None
    return with_batches(loader, BatchSampler(batches.sampler, batches.batch_size, drop_last=False))
