"""The sources of `Pipeline` and `DALIPipeline`. Their loader is such a recipe, or its iterator."""

import copy
from collections import deque
from typing import TypedDict, TypeVar

import torch
from lightning_utilities.core.rank_zero import rank_zero_warn

from restrike.data.dali import DALIIterator, DALIPipeline
from restrike.data.errors import ResumeError, warn_resume
from restrike.data.fingerprint import Fingerprint
from restrike.data.pipeline import Pipeline, PipelineIterator
from restrike.data.sampling import order_of
from restrike.data.sources.protocol import Shard, Source, register_source
from restrike.data.types import Batch

Other = TypeVar("Other")
RecipeIterator = PipelineIterator | DALIIterator
RecipeLoader = Pipeline | DALIPipeline | RecipeIterator
_MOST_UNCONSUMED = 2  # one batch read ahead, and one held back by a save inside a step


class RecipeState(TypedDict):
    iterator: dict[str, object]
    epoch: int


class PipelineState(RecipeState):
    samples: int


class BasePipelineSource(Source[RecipeLoader]):
    """It reads a copy of the iterator, so that hooks may read `trainer.train_dataloader` without moving it."""

    loader: RecipeIterator
    _epoch = -1  # runs ahead of the trainer's when a CombinedLoader cycles this pipeline

    def close(self) -> None:
        self.loader.close()

    @classmethod
    def sharded(cls, loader: RecipeLoader, shard: Shard, *, stage: str, device: torch.device | None) -> RecipeIterator:
        """Always a new iterator: the position of one that the user holds is theirs."""
        output, target, place = "torch", None, (shard.rank, shard.count)
        if isinstance(loader, RecipeIterator):
            output, target = loader.output, loader.device
            if loader.num_shards > 1:
                place = (loader.shard_id, loader.num_shards)
        if device is not None and output == "torch":
            target = target or device
        recipe = recipe_of(loader)
        if isinstance(recipe, DALIPipeline) and recipe.last_batch == "fill" and stage != "train":
            # Steps written for DALI do not know that `index == -1` marks a filled row.
            recipe = recipe.replace(last_batch="partial")
        return recipe.iterator(output, *place, target, filler=stage == "train")

    @classmethod
    def batch_size(cls, loader: RecipeLoader) -> int | None:
        return recipe_of(loader).batch_size

    @classmethod
    def num_samples(cls, loader: RecipeLoader) -> int:
        recipe = recipe_of(loader)
        return order_of(recipe.reader).size if isinstance(recipe, Pipeline) else recipe.iterator().num_samples

    @classmethod
    def rebatched(cls, loader: RecipeLoader, batch_size: int, *, drop_last: bool) -> RecipeLoader:
        recipe = recipe_of(loader).replace(batch_size=batch_size, last_batch="drop" if drop_last else "partial")
        if isinstance(loader, RecipeIterator):
            return recipe.iterator(loader.output, loader.shard_id, loader.num_shards, loader.device)
        return recipe

    def _begin_epoch(self, epoch: int) -> None:
        self._epoch = max(self._epoch + 1, epoch) if self.training else epoch

    def _load(self, state: RecipeState) -> None:
        try:
            self.loader.load_state_dict(state["iterator"])
        except ValueError as error:
            raise ResumeError(f"{self.name}: {error}", has_cure=getattr(error, "has_cure", False)) from error
        self._epoch = state["epoch"]


@register_source(Pipeline, PipelineIterator)
class PipelineSource(BasePipelineSource):
    kind = "pipeline"
    loader: PipelineIterator

    def __init__(self, loader: PipelineIterator, name: str, shard: Shard, *, training: bool = True) -> None:
        super().__init__(copy.copy(loader), name, shard, training=training)
        self.loader.prefetch_next_epoch &= training
        self.supports_resharding = loader.num_shards == shard.count
        self.resharding_obstacle = (
            f"it has num_shards={loader.num_shards} on {shard.count} rank(s). Pass the Pipeline itself, and let the "
            "Trainer shard it"
        )
        self._first_sample = self._first_batch = self._left = 0
        if training and not loader.pipeline.shuffle and loader.schedule.order.leaves_out():
            rank_zero_warn(
                f"{name} draws by weights with shuffle=False, so every epoch has the same samples and some are never "
                "trained on. Pass shuffle=True to the Pipeline."
            )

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

    def state_dict(self, consumed: int, *, finished: bool = False) -> PipelineState:
        return {"iterator": self.loader.state_dict(), "epoch": self._epoch, "samples": self._samples_before(consumed)}

    def load_state_dict(self, state: PipelineState, *, finished: bool) -> int:
        self._load(state)
        if not finished:
            self._seek(state["samples"])
        return self._first_batch

    def _seek(self, sample: int) -> None:
        self.loader.seek(self._epoch, sample)
        self._left = self.loader.remaining
        self._first_sample, self._first_batch = sample, len(self.loader) - self._left

    def _samples_before(self, number: int) -> int:
        schedule = self.loader.schedule
        return min(self._first_sample + (number - self._first_batch) * schedule.step_size, schedule.size)


@register_source(DALIPipeline, DALIIterator)
class DALISource(BasePipelineSource):
    kind = "DALI pipeline"
    resharding_obstacle = "DALI's readers give each rank a part of the files, and keep a position in that part"
    loader: DALIIterator

    def __init__(self, loader: DALIIterator, name: str, shard: Shard, *, training: bool = True) -> None:
        super().__init__(loader.take_over(), name, shard, training=training)
        self._recent = deque([self.loader.position], maxlen=_MOST_UNCONSUMED + 1)
        if training and (sources := self.loader.graph_info.unrestorable):
            warn_resume(
                f"DALI cannot restore {', '.join(sources)} in {name}, so this run will resume only with "
                "resume_data=False. Make the source a function of the SampleInfo or BatchInfo that DALI passes it."
            )

    def start(self, epoch: int, limit: int | None) -> None:
        self._begin_epoch(epoch)
        iterator = iter(self.loader) if self.training else self.loader  # `iter` moves on from a finished epoch
        if iterator.epoch != self._epoch or iterator.remaining < len(iterator):
            iterator.seek(self._epoch)  # a limit may have ended the last pass, and its rest may be most of the data
        self._recent.append(iterator.position)

    def __next__(self) -> Batch:
        if not self.loader.remaining:
            raise StopIteration
        batch = next(self.loader)
        self._recent.append(self.loader.position)
        return batch

    def loss_weight(self, number: int) -> float:
        return self.loader.graph_info.epochs.loss_weight(self.loader.position.reader_epoch, number)

    def fingerprint(self) -> Fingerprint:
        return self.loader.graph_info.fingerprint

    def progress(self, consumed: int) -> tuple[int, None]:
        return self._epoch, None

    def state_dict(self, consumed: int, *, finished: bool = False) -> RecipeState:
        position = {each.batches: each for each in self._recent}[consumed]  # the latest with that count
        return {"iterator": self.loader.state_at(position), "epoch": self._epoch}

    def load_state_dict(self, state: RecipeState, *, finished: bool) -> int:
        self._load(state)
        self._recent.append(self.loader.position)
        return self.loader.position.batches


def recipe_of(loader: RecipeIterator | Other) -> Pipeline | DALIPipeline | Other:
    """What the user made, if the loader is only an iterator over that."""
    return loader.pipeline if isinstance(loader, RecipeIterator) else loader


def pipeline_of(loader: object) -> Pipeline | None:
    """The `Pipeline` behind a loader, for tools that show its reader and ops."""
    recipe = recipe_of(loader)
    return recipe if isinstance(recipe, Pipeline) else None


def unshuffled(loader: object) -> object:
    """For `overfit_batches`. Lightning turns off a DataLoader's shuffling itself."""
    recipe = recipe_of(loader)
    if isinstance(recipe, DALIPipeline):
        rank_zero_warn("overfit_batches cannot stop a DALI graph's shuffling. Turn it off in the reader.")
    return recipe.replace(shuffle=False) if isinstance(recipe, Pipeline) else loader


def with_numpy_output(loader: object) -> object:
    """For a plugin that has no use for torch tensors."""
    if isinstance(loader, RecipeIterator):
        return loader.pipeline.iterator("numpy", loader.shard_id, loader.num_shards)
    return loader
