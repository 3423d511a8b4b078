"""A pipeline's iterator as a source."""

from typing import Any

from restrike.data.iterator import PipelineIterator
from restrike.data.sources.protocol import ResumeError


class PipelineSource:
    kind = "pipeline"

    def __init__(self, iterator: PipelineIterator, name: str) -> None:
        self.name = name
        self._iterator = iterator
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

    def state_dict(self, consumed: int) -> dict[str, Any]:
        pipeline = self._iterator.pipeline
        assert pipeline.batch_size is not None
        samples = self._first_sample + (consumed - self._first_batch) * pipeline.batch_size * self._iterator.num_shards
        return {
            "iterator": self._iterator.state_dict(),
            "epoch": self._epoch,
            "samples": min(samples, len(pipeline.reader)),
        }

    def load_state_dict(self, state: dict[str, Any], *, finished: bool) -> int:
        try:
            self._iterator.load_state_dict(state["iterator"])
        except ValueError as error:
            raise ResumeError(f"{self.name}: {error}") from error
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
