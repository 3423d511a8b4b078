"""The base class of the sources of `Pipeline` and `DALIPipeline`. Their loader is such a recipe, or its iterator."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from restrike.data.dali import DALIIterator, DALIPipeline
from restrike.data.errors import ResumeError
from restrike.data.pipeline import Pipeline, PipelineIterator
from restrike.data.sources.protocol import Shard, Source

RecipeIterator = PipelineIterator | DALIIterator
RecipeLoader = Pipeline | DALIPipeline | RecipeIterator


class RecipeSource(Source[RecipeLoader]):
    _epoch = -1  # runs ahead of the trainer's when a CombinedLoader cycles this pipeline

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
        return cls.recipe(loader).iterator(output, *place, target, filler=stage == "train")

    @classmethod
    def batch_size(cls, loader: RecipeLoader) -> int | None:
        return cls.recipe(loader).batch_size

    @classmethod
    def rebatched(cls, loader: RecipeLoader, batch_size: int, *, drop_last: bool) -> RecipeLoader:
        recipe = cls.recipe(loader).replace(batch_size=batch_size, last_batch="drop" if drop_last else "partial")
        if isinstance(loader, RecipeIterator):
            return recipe.iterator(loader.output, loader.shard_id, loader.num_shards, loader.device)
        return recipe

    @classmethod
    def with_numpy_output(cls, loader: RecipeLoader) -> RecipeLoader:
        if isinstance(loader, RecipeIterator):
            return loader.pipeline.iterator("numpy", loader.shard_id, loader.num_shards)
        return loader

    @classmethod
    def recipe(cls, loader: RecipeLoader) -> Pipeline | DALIPipeline:
        return loader.pipeline if isinstance(loader, RecipeIterator) else loader

    @classmethod
    def rewind(cls, loader: RecipeLoader, epoch: int) -> None:
        if isinstance(loader, RecipeIterator):
            loader.seek(epoch)

    @classmethod
    def release(cls, loader: RecipeLoader) -> None:
        if isinstance(loader, RecipeIterator):
            loader.close()

    def _begin_epoch(self, epoch: int) -> None:
        self._epoch = max(self._epoch + 1, epoch) if self.training else epoch

    @contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ResumeError(f"{self.name}: {error}", has_cure=getattr(error, "has_cure", False)) from error
