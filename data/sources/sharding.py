"""Spreads a DataLoader over ranks: each step takes one batch for every rank from the loader's own order."""

from collections.abc import Iterator
from contextlib import nullcontext
from itertools import count, islice
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler

from restrike.data.order import loss_weight, shard_rows
from restrike.data.sources import random_state
from restrike.data.sources.attributes import Attributes
from restrike.data.sources.parts import is_map_style, parts_of
from restrike.data.sources.protocol import Shard
from restrike.data.sources.torch_compat import TorchLoader, index_slot, is_stock, with_batches
from restrike.data.sources.workers import draws_only_at_first


class ShardedBatches:
    """One rank's part of a batch sampler. Every rank runs the whole sampler, on the same random numbers.

    Nothing is padded. In training, a rank that a short last step leaves without rows gets a filler of weight 0.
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
    def sampler(self) -> object:
        """Where Lightning looks for a `set_epoch` to call."""
        return getattr(self.unsharded, "sampler", self.unsharded)

    def __getattr__(self, name: str) -> object:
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

    def __iter__(self) -> Iterator[object]:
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
            items = [index for batch in group for index in batch] if self._splits_rows else group
            mine, weight = part_of_step(items, self.unsharded.batch_size if self._splits_rows else None, self.shard)
            self._short_step = (step, weight)
            if weight or self._training:
                yield mine
            return

    def loss_weight(self, step: int) -> float:
        return self._short_step[1] if self._short_step and self._short_step[0] == step else 1.0


def part_of_step(items: list[object], batch_size: int | None, shard: Shard) -> tuple[object, float]:
    """This rank's batch and its weight. `items` are the samples of all ranks or, with no `batch_size`, whole batches.

    A rank that is left with nothing gets a filler of weight 0, which repeats what other ranks have.
    """
    mine = shard_rows(len(items), batch_size or 1, shard.rank, shard.count)
    batch = items[mine.start : mine.stop] or items[: batch_size or 1]
    return batch if batch_size else batch[0], loss_weight(len(mine), len(items), shard.count)


def unsharded(batches: object) -> Any:
    return batches.unsharded if isinstance(batches, ShardedBatches) else batches


def sharding_of(loader: object) -> ShardedBatches | None:
    """Our sharding of `loader`, however deep a reset hook has wrapped it."""
    return next((part.owner for part in parts_of(loader) if isinstance(part.owner, ShardedBatches)), None)


def _ignore_epoch(epoch: int) -> None:
    """Scripts call `set_epoch` on the sampler that Lightning would have put in. Our order needs no such call."""


def sharded(loader: TorchLoader, shard: Shard, *, training: bool) -> TorchLoader:
    """A copy of a map-style DataLoader that gives only this rank's batches. Another comes back as it is."""
    if not is_map_style(loader) or any(
        isinstance(part.owner, ShardedBatches | DistributedSampler) for part in parts_of(loader)
    ):
        return loader
    batches = getattr(loader, index_slot(loader))
    if type(loader.sampler).__module__ == BatchSampler.__module__:  # a user's may take its `__dict__` for its state
        vars(loader.sampler)["set_epoch"] = _ignore_epoch
    order = Attributes(loader, order_only=True)
    with random_state.fork_rng():
        seed, attributes = shard.from_first_rank((random_state.draw_seed(None), order.capture()))
    order.restore(attributes)
    return with_batches(loader, ShardedBatches(batches, shard, seed, training=training))
