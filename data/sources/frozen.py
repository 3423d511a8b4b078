"""Copies of a loader's state that are cheap to take, since one may be taken for each batch and few are ever read."""

import copy
import io
import pickle
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from restrike.data.sources.attributes import SCALARS
from restrike.data.sources.parts import has_state

Frozen = Callable[[], Any]  # returns the state as it was


def freeze(state: Any) -> Frozen:
    if type(state) is dict and SCALARS.issuperset(map(type, state.values())):  # the usual few counters
        return dict(state).copy
    pickled = io.BytesIO()
    try:
        _BuiltinsOnly(pickled).dump(state)  # up to 20 times faster than `deepcopy`
    except _NotBuiltin:
        kept = copy.deepcopy(state)
        return lambda: kept
    return lambda: pickle.loads(pickled.getvalue())


class TorchdataFreezer:
    """For torchdata's iterator over a stream, with no workers. Its `state_dict` spends long finding the stateful parts.

    We find them once, and freeze only those. Its `state_dict` runs when a state is read, on stand-ins for its objects.
    """

    def __init__(self, iterator: Any) -> None:
        fetcher = iterator._dataset_fetcher
        self._parts = list(
            {id(part): part for part in (fetcher.dataset, fetcher.dataset_iter) if has_state(part)}.values()
        )
        # All that changes in these is counters and flags, so a shallow copy holds it.
        self._shells = [iterator, fetcher]
        if hasattr(iterator._sampler_iter, "__dict__"):
            self._shells.append(iterator._sampler_iter)
        self._members = [vars(shell) for shell in self._shells]

    def freeze(self) -> Frozen:
        members, states = list(map(dict.copy, self._members)), []
        for part in self._parts:  # quicker than a comprehension, which is a call of its own
            states.append(freeze(part.state_dict()))
        return partial(self._state_dict, members, states)

    def _state_dict(self, members: list[dict[str, Any]], states: list[Frozen]) -> Any:
        stand_ins: dict[int, Any] = {id(shell): object.__new__(type(shell)) for shell in self._shells}
        stand_ins |= {id(part): _FrozenPart(state()) for part, state in zip(self._parts, states, strict=True)}
        for shell, saved in zip(self._shells, members, strict=True):
            vars(stand_ins[id(shell)]).update({name: stand_ins.get(id(value), value) for name, value in saved.items()})
        return stand_ins[id(self._shells[0])].state_dict()


class _FrozenPart:
    def __init__(self, state: Any) -> None:
        self._state = state

    def state_dict(self) -> Any:
        return self._state

    def load_state_dict(self, state: Any) -> None:
        self._state = state


class _NotBuiltin(Exception):
    pass


class _BuiltinsOnly(pickle.Pickler):
    def reducer_override(self, value: object) -> NoReturn:
        raise _NotBuiltin
