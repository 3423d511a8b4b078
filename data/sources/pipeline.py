"""A pipeline's iterator as a source."""

import copy
from typing import TypedDict

from restrike.data.fingerprint import Fingerprint
from restrike.data.pipeline import Pipeline, PipelineIterator
from restrike.data.sources.protocol import Shard, register_source, source_type
from restrike.data.sources.recipe import RecipeLoader, RecipeSource
from restrike.data.types import Batch


class PipelineSourceState(TypedDict):
    iterator: dict[str, object]
    epoch: int
    samples: int


@register_source(Pipeline, PipelineIterator)
class PipelineSource(RecipeSource):
    kind = "pipeline"
    opaque = True
    loader: PipelineIterator

    def __init__(self, loader: PipelineIterator, name: str, shard: Shard, *, training: bool = True) -> None:
        # A copy, so that hooks may read `trainer.train_dataloader` without moving this one.
        super().__init__(copy.copy(loader), name, shard, training=training)
        self.loader.prefetch_next_epoch &= training
        self.supports_resharding = loader.num_shards == shard.count
        self._first_sample = self._first_batch = self._left = 0

    def start(self, epoch: int, limit: int | None) -> None:
        self._begin_epoch(epoch)
        self._seek(0)

    def __next__(self) -> Batch:
        if self._left == 0:
            raise StopIteration
        batch = next(self.loader)
        self._left -= 1
        return batch

    def loss_weight(self, number: int) -> float:
        return self.loader.schedule.loss_weight(self._samples_before(number))

    def fingerprint(self) -> Fingerprint:
        return self.loader.data_fingerprint

    def progress(self, consumed: int) -> tuple[int, int]:
        return self._epoch, self._samples_before(consumed)

    def sample_indices(self, batch: Batch) -> list[int]:
        return batch["index"].tolist()

    def state_dict(self, consumed: int, *, finished: bool = False) -> PipelineSourceState:
        return {"iterator": self.loader.state_dict(), "epoch": self._epoch, "samples": self._samples_before(consumed)}

    def load_state_dict(self, state: PipelineSourceState, *, finished: bool) -> int:
        with self._named_errors():
            self.loader.load_state_dict(state["iterator"])
        self._epoch = state["epoch"]
        if not finished:
            self._seek(state["samples"])
        return self._first_batch

    @classmethod
    def num_samples(cls, loader: RecipeLoader) -> int | None:
        return None if (pipeline := pipeline_of(loader)) is None else len(pipeline.reader)

    @classmethod
    def unshuffled(cls, loader: RecipeLoader) -> RecipeLoader:
        return cls.recipe(loader).replace(shuffle=False)

    def _seek(self, sample: int) -> None:
        self.loader.seek(self._epoch, sample)
        self._left = self.loader.remaining if self.loader.epoch == self._epoch else 0
        self._first_sample, self._first_batch = sample, len(self.loader) - self._left

    def _samples_before(self, number: int) -> int:
        schedule = self.loader.schedule
        return min(self._first_sample + (number - self._first_batch) * schedule.step_size, schedule.size)


def pipeline_of(loader: object) -> Pipeline | None:
    """The `Pipeline` behind a loader, for tools that show its reader and ops."""
    recipe = source_type(loader).recipe(loader)
    return recipe if isinstance(recipe, Pipeline) else None
