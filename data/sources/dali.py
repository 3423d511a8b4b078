"""A DALI pipeline's iterator as a source, and the registration of DALI's own iterators."""

from collections import deque
from typing import TypedDict

import torch
from lightning_utilities.core.rank_zero import rank_zero_warn

from restrike.data.dali import DALIIterator, DALIPipeline
from restrike.data.dali.compat import ITERATOR_BASE_CLASS
from restrike.data.dali.ready_built import ReadyBuiltDALI
from restrike.data.errors import warn_resume
from restrike.data.fingerprint import Fingerprint
from restrike.data.sources.protocol import Shard, register_source
from restrike.data.sources.recipe import RecipeIterator, RecipeLoader, RecipeSource
from restrike.data.sources.stream import StreamSource
from restrike.data.types import Batch

_MOST_UNCONSUMED = 2  # one batch read ahead, and one held back by a save inside a step


class DALISourceState(TypedDict):
    iterator: dict[str, object]
    epoch: int


@register_source(DALIPipeline, DALIIterator)
class DALISource(RecipeSource):
    kind = "DALI pipeline"
    loader: DALIIterator

    def __init__(self, loader: DALIIterator, name: str, shard: Shard, *, training: bool = True) -> None:
        # A copy, so that hooks may read `trainer.train_dataloader` without moving this one.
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

    def state_dict(self, consumed: int, *, finished: bool = False) -> DALISourceState:
        position = {each.batches: each for each in self._recent}[consumed]  # the latest with that count
        return {"iterator": self.loader.state_at(position), "epoch": self._epoch}

    def load_state_dict(self, state: DALISourceState, *, finished: bool) -> int:
        with self._named_errors():
            self.loader.load_state_dict(state["iterator"])
        self._epoch = state["epoch"]
        self._recent.append(self.loader.position)
        return self.loader.position.batches

    @classmethod
    def sharded(cls, loader: RecipeLoader, shard: Shard, *, stage: str, device: torch.device | None) -> RecipeIterator:
        own = super().sharded(loader, shard, stage=stage, device=device)
        if stage == "train" or own.pipeline.last_batch != "fill":
            return own
        # Steps written for DALI do not know that `index == -1` marks a filled row.
        return own.pipeline.replace(last_batch="partial").iterator(own.output, own.shard_id, own.num_shards, own.device)

    @classmethod
    def num_samples(cls, loader: RecipeLoader) -> int:
        iterator = cls.recipe(loader).iterator()
        assert isinstance(iterator, DALIIterator)
        return iterator.num_samples

    @classmethod
    def unshuffled(cls, loader: RecipeLoader) -> RecipeLoader:
        rank_zero_warn("overfit_batches cannot stop a DALI graph's shuffling. Turn it off in the reader.")
        return loader


@register_source(ITERATOR_BASE_CLASS)
class ReadyBuiltSource(StreamSource):
    """Wraps the iterator in a loader that has a state, which is then read as any such loader is."""

    @classmethod
    def sharded(cls, loader: object, shard: Shard, *, stage: str, device: torch.device | None) -> ReadyBuiltDALI:
        return ReadyBuiltDALI(loader, training=stage == "train", ranks=shard.count)
