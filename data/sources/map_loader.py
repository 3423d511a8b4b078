"""Exact resume for a torch DataLoader over a map-style data set."""

import warnings
from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader

from restrike.data.errors import ResumeError, ResumeWarning
from restrike.data.fingerprint import describe_change, fingerprint
from restrike.data.sources.attributes import Attributes
from restrike.data.sources.index_orders import PlainOrder, SamplerOrder
from restrike.data.sources.protocol import Shard, Source
from restrike.data.sources.sharding import sharding_of
from restrike.data.sources.workers import NumberedIndices, Workers


class MapLoaderSource(Source):
    kind = "map-style DataLoader"

    def __init__(self, loader: DataLoader[Any], name: str, shard: Shard) -> None:
        self.name = name
        self._loader = loader
        self._fingerprint = fingerprint(loader.dataset)
        self._attributes = Attributes(loader)
        self._order = (
            PlainOrder(loader, name) if PlainOrder.fits(loader) else SamplerOrder(loader, name, self._attributes)
        )
        sharded_by_us = shard.count == 1 or sharding_of(loader) is not None
        self.splits_anew = isinstance(self._order, PlainOrder) and sharded_by_us
        self._workers = Workers(loader, shard.rank)
        self._workers.draw_base_seed()
        self._batches: Iterator[Any] | None = None
        self._indices: NumberedIndices = iter(())
        self._peeked: list[tuple[int, Any]] = []

    def start(self, epoch: int, limit: int | None) -> None:
        self._workers.begin_pass(epoch)
        self._order.start(epoch)
        self._batches = self._open()

    def __next__(self) -> Any:
        if self._batches is None:
            self._batches = self._open()
        return next(self._batches)

    def has_next(self) -> bool | None:
        """Loading ahead in this process would draw random numbers that no checkpoint could give back."""
        if self._loader.num_workers or self._batches is None:
            return None
        self._peeked = self._peeked or list(islice(self._indices, 1))
        return bool(self._peeked)

    def share(self, number: int) -> float:
        return self._order.share(number)

    def state_dict(self, consumed: int, *, finished: bool = False) -> dict[str, Any]:
        return {
            "fingerprint": self._fingerprint,
            "attributes": self._attributes.capture(),
            "workers": self._workers.state_dict(),
            "has_workers": self._loader.num_workers > 0,
            "order_kind": self._order.kind,
            "order": self._order.state_dict(consumed),
        }

    def load_state_dict(self, state: dict[str, Any], *, finished: bool) -> int:
        if change := describe_change(state["fingerprint"], self._fingerprint):
            raise ResumeError(f"The data of {self.name} has changed: {change}.")
        self._attributes.restore(state["attributes"])
        self._workers.load_state_dict(state["workers"])
        if state["has_workers"] != (self._loader.num_workers > 0):
            self._warn(
                "it went from loading with workers to without, or back, so what its data set draws at random differs"
            )
        if state["order_kind"] != self._order.kind:
            if finished:
                return 0
            raise ResumeError(f"{self.name} was {state['order_kind']} and is now {self._order.kind}.")
        if not finished and self._loader.num_workers > 0 and not getattr(self._loader, "in_order", True):
            self._warn("with in_order=False, timing decides which batches had been trained on")
        return self._order.load_state_dict(state["order"], finished=finished)

    def close(self) -> None:
        self._batches, self._indices = None, iter(())
        self._workers.close()
        self._order.close()

    def _open(self) -> Iterator[Any]:
        self._indices, self._peeked = self._order.indices(), []
        return self._workers.open(self._peeked_first(self._indices))

    def _peeked_first(self, indices: NumberedIndices) -> NumberedIndices:
        for index in indices:
            yield index
            while self._peeked:
                yield self._peeked.pop()

    def _warn(self, reason: str) -> None:
        warnings.warn(f"{self.name} does not resume bit for bit: {reason}.", ResumeWarning, stacklevel=3)
