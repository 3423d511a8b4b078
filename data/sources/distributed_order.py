"""The order of a DataLoader with torch's `DistributedSampler`, which deals one permutation out to the ranks in turn."""

from collections.abc import Iterable
from typing import Any, TypedDict

import torch
from torch.utils.data import BatchSampler, DistributedSampler

from restrike.data.sources.attributes import Attributes
from restrike.data.sources.index_orders import Permutation
from restrike.data.sources.protocol import Shard
from restrike.data.sources.sampler_order import SamplerOrder, SamplerOrderState
from restrike.data.sources.torch_compat import TorchLoader, is_stock, is_torchdata


class Dealing(TypedDict):
    permutation: Permutation
    replicas: int
    is_taken_over: bool


class DistributedOrderState(SamplerOrderState, total=False):
    dealing: Dealing


class DistributedOrder(SamplerOrder):
    """After any step, the ranks together have consumed a first part of the permutation.

    Under another layout we take over for the rest of that pass, and shard what is left as any other order. The sampler
    would repeat samples to make its length divide.
    """

    @staticmethod
    def fits(loader: TorchLoader) -> bool:
        batches = loader.batch_sampler
        if not is_stock(batches, BatchSampler) or not isinstance(batches.sampler, DistributedSampler):
            return False
        return type(batches.sampler).__iter__ is DistributedSampler.__iter__ or is_torchdata(batches.sampler)

    def __init__(self, loader: TorchLoader, name: str, attributes: Attributes, ranks: int) -> None:
        super().__init__(loader, name, attributes, ranks)
        self._sampler = self._batches.sampler
        self.replicas: int = self._sampler.num_replicas

    def start(self, epoch: int) -> None:
        super().start(epoch)
        self._taken_over: Permutation | None = None

    def samples(self, consumed: int) -> int:
        items = self._items_before(consumed)
        return items if self._taken_over else min(items * self.replicas, len(self._sampler.dataset))

    def state_dict(self, consumed: int) -> DistributedOrderState:
        sampler = self._sampler
        seed = int(sampler.seed + sampler.epoch) if sampler.shuffle else None
        permutation = Permutation(size=len(sampler.dataset), seed=seed, consumed=self.samples(consumed))
        if self._taken_over:
            permutation["seed"] = self._taken_over["seed"]
        dealing = Dealing(permutation=permutation, replicas=self.replicas, is_taken_over=bool(self._taken_over))
        return {**super().state_dict(consumed), "dealing": dealing}

    def load_state_dict(self, state: Any, *, finished: bool) -> int:
        dealing = state.get("dealing")
        if dealing and not finished:
            is_same = (state["layout"], dealing["replicas"]) == (self._layout(), self.replicas)
            if dealing["is_taken_over"] or not is_same:
                self._draws = state["draws"]
                return self.go_on_with(dealing["permutation"])
        return super().load_state_dict(state, finished=finished)

    def go_on_with(self, permutation: Permutation) -> int:
        self.start(0)
        self._taken_over, self._shard = permutation, Shard(rank=self._sampler.rank, count=self.replicas)
        self._draws = {**self._draws, "follows_first_rank": False}  # each rank computes the same permutation
        self._first_item = permutation["consumed"]
        self._first_batch = self._batches_before(self._first_item)
        return self._first_batch

    def _items(self) -> Iterable[object]:
        if not self._taken_over:
            return self._sampler
        size, seed = self._taken_over["size"], self._taken_over["seed"]
        end = min(size, self._sampler.total_size)  # less than all, if the sampler has `drop_last`
        if seed is None:
            return range(end)
        return torch.randperm(size, generator=torch.Generator().manual_seed(seed))[:end].tolist()
