"""The base class of the sources that read a DataLoader, or any other iterable with no source of its own."""

from typing import Any, TypedDict

import torch
from torch.utils.data import BatchSampler, DataLoader

from restrike.data.fingerprint import Fingerprint
from restrike.data.sources import sharding
from restrike.data.sources.attributes import Attributes, AttributeState
from restrike.data.sources.parts import is_map_style, parts_of
from restrike.data.sources.protocol import Shard, Source, register_source
from restrike.data.sources.recipe import RecipeIterator
from restrike.data.sources.torch_compat import is_stock, iterates_as_torch_does, stop_workers, with_batches
from restrike.data.sources.workers import Workers, WorkersState


class LoaderState(TypedDict):
    """What a loader carries from one pass to the next."""

    attributes: AttributeState
    workers: WorkersState | None


@register_source(object)
class IterableSource(Source[Any]):
    _attributes: Attributes
    _workers: Workers | None = None
    _fingerprint: Fingerprint | None = None

    def __init__(self, loader: object, name: str, shard: Shard, *, training: bool = True) -> None:
        super().__init__(loader, name, shard, training=training)
        self._sharding = sharding.sharding_of(loader)

    def loss_weight(self, number: int) -> float:
        return 1.0 if self._sharding is None else self._sharding.loss_weight(number)

    def fingerprint(self) -> Fingerprint | None:
        return self._fingerprint

    def origin(self, consumed: int) -> object:
        return self.state_dict(consumed, finished=True)  # which is a copy already

    def after_fast_forward(self, state: Any) -> None:
        self._attributes.restore(state["attributes"])

    def close(self) -> None:
        if self._workers:
            self._workers.close()
        for part in parts_of(self.loader):
            if isinstance(part.owner, RecipeIterator):
                part.owner.close()
            elif isinstance(part.owner, DataLoader):
                stop_workers(part.owner)

    @classmethod
    def sharded(cls, loader: object, shard: Shard, *, stage: str, device: torch.device | None) -> object:
        if shard.count == 1 or not isinstance(loader, DataLoader):
            return loader
        batches = loader.batch_sampler
        if stage == "predict" and is_stock(batches, BatchSampler) and loader.drop_last:  # prediction keeps every sample
            loader = with_batches(loader, BatchSampler(batches.sampler, batches.batch_size, drop_last=False))
        return sharding.sharded(loader, shard, training=stage == "train")

    @classmethod
    def batch_size(cls, loader: object) -> int | None:
        batches = loader.batch_sampler if iterates_as_torch_does(loader) else None
        return batches.batch_size if is_stock(batches, BatchSampler) else None

    @classmethod
    def num_samples(cls, loader: Any) -> int | None:
        sampler = loader.batch_sampler.sampler
        return length_of(sampler if is_map_style(loader) else loader.dataset)

    @classmethod
    def rebatched(cls, loader: Any, batch_size: int, *, drop_last: bool) -> object:
        # A stock batch sampler again, so that the position stays a count of samples, valid under any layout.
        batches = type(loader.batch_sampler)(loader.batch_sampler.sampler, batch_size, drop_last)
        return with_batches(loader, batches, batch_size=batch_size, drop_last=drop_last)

    def _loader_state(self) -> LoaderState:
        workers = self._workers.state_dict() if self._workers else None
        return {"attributes": self._attributes.capture(), "workers": workers}

    def _load_loader_state(self, state: LoaderState) -> None:
        self._attributes.restore(state["attributes"])
        if self._workers and state["workers"]:
            self._workers.load_state_dict(state["workers"])

    def _rewind_parts(self, epoch: int) -> None:
        """Make the next pass of each loader inside this one independent of its earlier passes."""
        for part in parts_of(self.loader):
            if isinstance(part.owner, RecipeIterator):
                part.owner.seek(epoch)
            elif is_map_style(part.owner) and part.owner.persistent_workers:
                stop_workers(part.owner)


def length_of(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None
