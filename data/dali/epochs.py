"""Which rows of a padded DALI reader's batches are real. `epoch` counts the epochs since the reader was built."""

import math
from dataclasses import dataclass

from restrike.data.order import loss_weight


@dataclass(frozen=True, kw_only=True)
class Epochs:
    size: int
    batch_size: int
    last_batch: str
    shard_id: int
    num_shards: int
    rotates: bool  # unless told to stick to its shard, a reader moves on to the next one in each epoch
    filler: bool

    def __post_init__(self) -> None:
        if self.last_batch == "drop" and not self.length(0):
            raise ValueError(
                f"last_batch='drop' leaves no batch: {self.size} samples in {self.num_shards} shard(s) do not fill "
                f"batch_size={self.batch_size}. Lower batch_size, or pass last_batch='partial'."
            )

    @property
    def produced(self) -> int:
        """The batches that DALI makes in an epoch, on every shard."""
        return math.ceil(math.ceil(self.size / self.num_shards) / self.batch_size)

    def length(self, epoch: int) -> int:
        """How many of those are yielded."""
        if self.last_batch == "drop":
            return self.size // self.num_shards // self.batch_size
        if self.last_batch == "fill" or self.filler:
            return self.produced
        return math.ceil(len(self._shard(epoch)) / self.batch_size)

    def rows(self, epoch: int, batch: int) -> range:
        """The real rows of a batch, as places in the epoch. They come before its padding."""
        return self._shard(epoch)[batch * self.batch_size : (batch + 1) * self.batch_size]

    def loss_weight(self, epoch: int, batch: int) -> float:
        if self.last_batch == "drop" or batch < self.produced - 1:
            return 1.0
        left = self.size - batch * self.batch_size * self.num_shards
        return loss_weight(len(self.rows(epoch, batch)), left, self.num_shards)

    def _shard(self, epoch: int) -> range:
        shard = (self.shard_id + epoch * self.rotates) % self.num_shards
        return range(self.size * shard // self.num_shards, self.size * (shard + 1) // self.num_shards)
