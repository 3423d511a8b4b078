"""Lets a rank that has run out of evaluation batches lend its shards to those that have not."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from restrike.compat.fsdp import must_gather
from restrike.compat.host_groups import host_channel
from restrike.compat.lightning import pl

if TYPE_CHECKING:
    from restrike.compat.fsdp import Unit

_NONE = -1


class Lockstep:
    """Running a unit is a collective. Ranks that have a batch announce each one, and the others then gather it too.

    So no rank runs a filler batch, whose outputs and metrics would count.
    """

    def __init__(self, units: Sequence["Unit"], strategy: pl.strategies.Strategy) -> None:
        self._units, (self._group, self._device) = units, host_channel(strategy)

    @contextmanager
    def announcing(self) -> Iterator[None]:
        """Around a step that some rank may have no batch for."""
        with ExitStack() as hooks:
            for number, unit in enumerate(self._units):
                hooks.enter_context(unit.register_forward_pre_hook(partial(self._before_call, number), prepend=True))
            yield

    def serve(self) -> None:
        """Every rank calls this after its last batch of a loader. It returns once all have."""
        while (number := self._agree(_NONE)) != _NONE:
            self._units[number].unshard()
            self._units[number].reshard()

    def _before_call(self, number: int, unit: torch.nn.Module, args: object) -> None:
        if must_gather(unit):
            self._agree(number)

    def _agree(self, number: int) -> int:
        extremes = torch.tensor([number, -(len(self._units) if number == _NONE else number)], device=self._device)
        dist.all_reduce(extremes, dist.ReduceOp.MAX, self._group)
        highest, lowest = int(extremes[0]), -int(extremes[1])
        if highest not in (_NONE, lowest):
            names = " and ".join(type(self._units[one]).__name__.removeprefix("FSDP") for one in (lowest, highest))
            raise RuntimeError(
                f"In one evaluation step, ranks have called different sharded modules ({names}). Make every rank call "
                "the same ones in the same order, as `generate(synced_gpus=True)` does."
            )
        return highest
