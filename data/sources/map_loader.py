"""Exact resume for a torch DataLoader over a map-style data set."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from restrike.data.errors import ResumeError, warn_resume
from restrike.data.fingerprint import fingerprint
from restrike.data.sources.attributes import Attributes
from restrike.data.sources.index_orders import IndexedOrder, SamplerOrder
from restrike.data.sources.iterable import IterableSource, LoaderState
from restrike.data.sources.protocol import Shard
from restrike.data.sources.torch_compat import TorchLoader
from restrike.data.sources.workers import NumberedIndices, Workers


class MapLoaderState(LoaderState):
    has_workers: bool
    order_kind: str
    order: Any  # the state of the order that `order_kind` names


class MapLoaderSource(IterableSource):
    kind = "map-style DataLoader"
    _workers: Workers

    def __init__(self, loader: TorchLoader, name: str, shard: Shard) -> None:
        super().__init__(loader, name, shard)
        self._fingerprint = fingerprint(loader.dataset)
        self._attributes = Attributes(loader)
        self._order = (
            IndexedOrder(loader, name) if IndexedOrder.fits(loader) else SamplerOrder(loader, name, self._attributes)
        )
        sharded_by_us = shard.count == 1 or self._sharding is not None
        self.supports_resharding = isinstance(self._order, IndexedOrder) and sharded_by_us
        self._workers = Workers(loader, shard.rank)
        self._workers.draw_base_seed()
        self._batches: Iterator[object] | None = None
        self._indices: NumberedIndices = iter(())
        self._peeked: list[tuple[int, object]] = []

    def start(self, epoch: int, limit: int | None) -> None:
        self._workers.begin_pass(epoch)
        self._order.start(epoch)
        self._batches = self._open()

    def __next__(self) -> object:
        if self._batches is None:
            self._batches = self._open()
        return next(self._batches)

    def has_next(self) -> bool | None:
        """Without workers, only the next indices are read: loading ahead would draw from the global generators."""
        if self.loader.num_workers or self._batches is None:
            return None
        self._peeked = self._peeked or list(islice(self._indices, 1))
        return bool(self._peeked)

    def loss_weight(self, number: int) -> float:
        return self._order.loss_weight(number) if isinstance(self._order, IndexedOrder) else super().loss_weight(number)

    def progress(self, consumed: int) -> tuple[None, int | None]:
        return None, self._order.state_dict(consumed)["samples"] if isinstance(self._order, IndexedOrder) else None

    def state_dict(self, consumed: int, *, finished: bool = False) -> MapLoaderState:
        return {
            **self._loader_state(),
            "has_workers": self.loader.num_workers > 0,
            "order_kind": self._order.kind,
            "order": self._order.state_dict(consumed),
        }

    def load_state_dict(self, state: MapLoaderState, *, finished: bool) -> int:
        self._load_loader_state(state)
        if state["has_workers"] != (self.loader.num_workers > 0):
            self._warn_inexact(
                "it went from loading with workers to without, or back, so what its data set draws at random differs"
            )
        if state["order_kind"] != self._order.kind:
            if finished:
                return 0
            raise ResumeError(f"{self.name} was {state['order_kind']} and is now {self._order.kind}.")
        if not finished and self.loader.num_workers > 0 and not getattr(self.loader, "in_order", True):
            self._warn_inexact("with in_order=False, timing decides which batches had been trained on")
        return self._order.load_state_dict(state["order"], finished=finished)

    def close(self) -> None:
        self._batches, self._indices = None, iter(())
        self._workers.close()
        if isinstance(self._order, SamplerOrder):
            self._order.close()

    def _open(self) -> Iterator[object]:
        self._indices, self._peeked = self._order.indices(), []
        return self._workers.open(self._peeked_first(self._indices))

    def _peeked_first(self, indices: NumberedIndices) -> NumberedIndices:
        for index in indices:
            yield index
            while self._peeked:
                yield self._peeked.pop()

    def _warn_inexact(self, reason: str) -> None:
        warn_resume(f"{self.name} does not resume bit for bit: {reason}.")
