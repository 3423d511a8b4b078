"""A pipeline's iterator as a source."""

import copy
from typing import Any

from restrike.data.errors import ResumeError
from restrike.data.iterator import PipelineIterator
from restrike.data.order import shard_rows
from restrike.data.sources.protocol import Shard, Source


class PipelineSource(Source):
    kind = "pipeline"

    def __init__(self, iterator: PipelineIterator, name: str, shard: Shard) -> None:
        self.name = name
        self.splits_anew = iterator.num_shards == shard.count
        self._iterator = copy.copy(iterator)  # hooks may read `trainer.train_dataloader` without moving this one
        self._epoch = -1  # runs ahead of the trainer's when a CombinedLoader cycles this pipeline
        self._first_sample = self._first_batch = self._left = 0

    def start(self, epoch: int, limit: int | None) -> None:
        self._epoch = max(self._epoch + 1, epoch)
        self._enter(0)

    def __next__(self) -> Any:
        if self._left == 0:
            raise StopIteration
        batch = next(self._iterator)
        self._left -= 1
        return batch

    def share(self, number: int) -> float:
        return pipeline_share(self._iterator, self._samples_before(number))

    def state_dict(self, consumed: int, *, finished: bool = False) -> dict[str, Any]:
        return {
            "iterator": self._iterator.state_dict(),
            "epoch": self._epoch,
            "samples": self._samples_before(consumed),
        }

    def load_state_dict(self, state: dict[str, Any], *, finished: bool) -> int:
        try:
            self._iterator.load_state_dict(state["iterator"])
        except ValueError as error:
            raise ResumeError(f"{self.name}: {error}", has_cure=getattr(error, "has_cure", False)) from error
        self._epoch = state["epoch"]
        if not finished:
            self._enter(state["samples"])
        return self._first_batch

    def close(self) -> None:
        self._iterator.close()

    def _enter(self, sample: int) -> None:
        self._iterator.seek(self._epoch, sample)
        self._left = self._iterator.remaining if self._iterator.epoch == self._epoch else 0
        self._first_sample, self._first_batch = sample, len(self._iterator) - self._left

    def _samples_before(self, number: int) -> int:
        samples = self._first_sample + (number - self._first_batch) * step_rows(self._iterator)
        return min(samples, len(self._iterator.pipeline.reader))


def step_rows(iterator: PipelineIterator) -> int:
    assert iterator.pipeline.batch_size is not None
    return iterator.pipeline.batch_size * iterator.num_shards


def pipeline_share(iterator: PipelineIterator, samples_before: int) -> float:
    rows, ranks = min(step_rows(iterator), len(iterator.pipeline.reader) - samples_before), iterator.num_shards
    return len(shard_rows(rows, step_rows(iterator) // ranks, iterator.shard_id, ranks)) * ranks / rows
