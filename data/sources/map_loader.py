"""Exact resume for a torch DataLoader over a map-style data set."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from restrike.data.errors import ResumeError, warn_resume
from restrike.data.fingerprint import fingerprint
from restrike.data.lost_weights import warn_if_loaded
from restrike.data.sources.attributes import Attributes
from restrike.data.sources.distributed_order import DistributedOrder
from restrike.data.sources.index_orders import IndexedOrder
from restrike.data.sources.iterable import IterableSource, LoaderState
from restrike.data.sources.protocol import Shard
from restrike.data.sources.sampler_order import SamplerOrder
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
        warn_if_loaded(loader.dataset)
        self._fingerprint = fingerprint(loader.dataset)
        self._attributes = Attributes(loader)
        self._order: IndexedOrder | SamplerOrder
        if IndexedOrder.fits(loader):
            self._order = IndexedOrder(loader, name)
        else:
            kind = DistributedOrder if DistributedOrder.fits(loader) else SamplerOrder
            self._order = kind(loader, name, self._attributes, shard.count)
        obstacle = self._obstacle()
        self.supports_resharding, self.resharding_obstacle = obstacle is None, obstacle or ""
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
        is_wrapped = isinstance(self._order, SamplerOrder) and self._order.is_wrapped
        return super().loss_weight(number) if is_wrapped else self._order.loss_weight(number)

    def progress(self, consumed: int) -> tuple[None, int | None]:
        return None, self._order.samples(consumed)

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
            return 0 if finished else self._go_on_from_other_kind(state)
        if not finished and self.loader.num_workers > 0 and not getattr(self.loader, "in_order", True):
            self._warn_inexact("with in_order=False, timing decides which batches had been trained on")
        return self._order.load_state_dict(state["order"], finished=finished)

    def reshard(self, states: list[MapLoaderState], *, finished: bool) -> MapLoaderState:
        orders = [state["order"] for state in states]
        marks = [order["dealing"]["permutation"] if "dealing" in order else order.get("checksum") for order in orders]
        if not finished and any(mark != marks[0] for mark in marks):
            raise ResumeError(
                f"{self.name} cannot be split anew inside an epoch: its sampler gave each of the saved run's ranks "
                f"another order. Resume on {len(states)} ranks, or from the end of an epoch."
            )
        return super().reshard(states, finished=finished)

    def close(self) -> None:
        self._batches, self._indices = None, iter(())
        self._workers.close()
        if isinstance(self._order, SamplerOrder):
            self._order.close()

    def _obstacle(self) -> str | None:
        order, ranks = self._order, self.shard.count
        if isinstance(order, DistributedOrder):
            if order.replicas == ranks:
                return None
            return f"its DistributedSampler has num_replicas={order.replicas} on {ranks} rank(s). Make the two equal"
        if isinstance(order, SamplerOrder) and order.is_wrapped:
            return "a reset hook has put a sampler of its own around the sharded one"
        if ranks == 1 or self._sharding is not None:
            return None
        return (
            "each rank has an order of its own, as the Trainer does not shard it. That is so under "
            "use_distributed_sampler=False, and for a DistributedSampler with its own __iter__ or inside another "
            "sampler. Give every rank the sampler of the whole data, and let the Trainer shard it"
        )

    def _go_on_from_other_kind(self, state: MapLoaderState) -> int:
        """Scripts often take a DistributedSampler on several ranks, and `shuffle=True` on one."""
        order, saved, position = self._order, state["order"], None
        if isinstance(order, IndexedOrder) and "dealing" in saved:
            position = order.go_on_with(saved["dealing"]["permutation"])
        elif isinstance(order, DistributedOrder):
            permutation = IndexedOrder.permutation_of(saved, len(self.loader.dataset))
            position = None if permutation is None else order.go_on_with(permutation)
        if position is None:
            raise ResumeError(f"{self.name} was {state['order_kind']} and is now {order.kind}.")
        return position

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
