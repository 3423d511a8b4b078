"""Which samples one shard loads at each position."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from restrike.data.order import loss_weight, shard_rows
from restrike.data.sampling import Order


class Position(NamedTuple):
    epoch: int
    consumed: int


class BatchRows(NamedTuple):
    """The samples of one batch. Those after the first `counted` are padding. `draws` seeds each row's generator."""

    epoch: int
    indices: np.ndarray
    counted: int
    draws: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The arithmetic of an epoch. Steps may start at any position, since the batch size may change on a resume."""

    order: Order
    batch_size: int
    shuffle: bool
    seed: int
    last_batch: str
    shard_id: int
    num_shards: int
    filler: bool

    def __post_init__(self) -> None:
        if self.last_batch == "drop" and self.size < self.step_size:
            raise ValueError(
                f"last_batch='drop' leaves no batch: one step takes batch_size x num_shards = {self.batch_size} x "
                f"{self.num_shards} = {self.step_size} samples, and the reader has {self.size}. "
                "Lower batch_size, or use last_batch='partial' or 'fill'."
            )

    @property
    def size(self) -> int:
        """The samples in an epoch."""
        return self.order.size

    @property
    def step_size(self) -> int:
        return self.batch_size * self.num_shards

    def batches_left(self, consumed: int) -> int:
        full_steps, tail = divmod(self.size - consumed, self.step_size)
        if tail == 0 or self.last_batch == "drop":
            return full_steps
        has_rows = bool(shard_rows(tail, self.batch_size, self.shard_id, self.num_shards))
        return full_steps + (has_rows or self.filler or self.last_batch == "fill")

    def loss_weight(self, consumed: int) -> float:
        rows = min(self.step_size, self.size - consumed)
        own = shard_rows(rows, self.batch_size, self.shard_id, self.num_shards)
        return loss_weight(len(own), rows, self.num_shards)

    def after_step(self, position: Position) -> Position:
        return Position(position.epoch, min(position.consumed + self.step_size, self.size))

    def rolled_over(self, position: Position) -> Position:
        """The start of the next epoch if this shard has had its last batch, else `position` itself."""
        finished = position.consumed > 0 and not self.batches_left(position.consumed)
        return Position(position.epoch + 1, 0) if finished else position

    def rows_at(self, position: Position) -> BatchRows:
        epoch, consumed = position
        own = shard_rows(self.size - consumed, self.batch_size, self.shard_id, self.num_shards)
        # Padding comes from this very step, so that a resumed run loads no consumed sample.
        loaded = own or range(1)
        positions = range(consumed + loaded.start, consumed + loaded.stop)
        indices = self.order.indices(positions, seed=self.seed, epoch=epoch, shuffle=self.shuffle)
        draws = np.arange(positions.start, positions.stop) if self.order.repeats else indices
        if self.last_batch == "fill" and len(indices) < self.batch_size:
            indices, draws = np.resize(indices, self.batch_size), np.resize(draws, self.batch_size)
        return BatchRows(epoch, indices, len(own), draws)
