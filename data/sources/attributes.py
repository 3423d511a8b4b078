"""What a loader keeps from pass to pass in plain attributes: generators, counters, lists shuffled in place."""

import copy
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from restrike.data.sources import random_state
from restrike.data.sources.own_state import copy_of_state, has_restorable_state
from restrike.data.sources.parts import Part, is_map_style, parts_of
from restrike.data.sources.torch_compat import is_torchdata

MAX_BYTES = 256 * 2**20  # per attribute; anything larger is taken to be data, not position
_SCALARS = frozenset({int, float, str, bool, type(None)})
_CONTAINERS = (list, tuple, deque, dict, OrderedDict, Counter, defaultdict)

AttributeState = dict[str, object]  # by the path from the loader to the attribute

# Each object's attributes when it was first seen, by id. A sampler may outlive many loaders.
_first_values: dict[int, dict[str, object]] = {}


class Attributes:
    """Saves the attributes that have changed since the loader was first seen. The rest is its configuration."""

    def __init__(self, loader: object, *, order_only: bool = False) -> None:
        self._loader = loader
        self._order_only = order_only  # leaves out the generators inside a map-style data set
        self.capture()

    def capture(self) -> AttributeState:
        state: AttributeState = {}
        for part in self._parts():
            if _keeps_own_state(part) and (own := copy_of_state(part.owner)) is not None:
                state[f"{part.path}()"] = own
            for name, value in random_state.kept_by(part.owner).items():
                state[f"{part.path}.{name}"] = random_state.get_state(value)
            for name, first in self._watched(part).items():
                value = vars(part.owner).get(name, first)
                if not _same(value, first) and _size(value) <= MAX_BYTES:
                    state[f"{part.path}.{name}"] = _copy(value)
        return state

    def restore(self, state: AttributeState) -> None:
        for part in self._parts():
            if _keeps_own_state(part) and f"{part.path}()" in state:
                load_own_state(part.owner, state[f"{part.path}()"])
            for name, value in random_state.kept_by(part.owner).items():
                if (key := f"{part.path}.{name}") in state:
                    random_state.set_state(value, state[key])
            for name, first in self._watched(part).items():
                wanted, value = state.get(f"{part.path}.{name}", first), vars(part.owner).get(name)
                if not _same(value, wanted) and _size(value) <= MAX_BYTES:
                    if isinstance(value, torch.Tensor) and isinstance(wanted, torch.Tensor) and value.is_shared():
                        value.copy_(wanted)
                        continue
                    vars(part.owner)[name] = _copy(wanted)

    def _parts(self) -> list[Part]:
        parts = parts_of(self._loader)
        return [part for part in parts if not part.opaque and not (self._order_only and part.holds_samples)]

    def _watched(self, part: Part) -> dict[str, object]:
        if part.holds_samples:
            return {}
        if id(part.owner) not in _first_values:
            samples = getattr(self._loader, "dataset", None) if is_map_style(self._loader) else None
            # None and flags usually mark lazy set-up, such as an open file, which a new process must do again.
            _first_values[id(part.owner)] = {
                name: _copy(value)
                for name, value in vars(part.owner).items()
                if not name.startswith("__")
                and value is not samples
                and not isinstance(value, bool | None)
                and not (isinstance(part.owner, Dataset) and _is_table(value))  # a stream's samples
                and _size(value) <= MAX_BYTES
            }
            weakref.finalize(part.owner, _first_values.pop, id(part.owner))
        return _first_values[id(part.owner)]


def _keeps_own_state(part: Part) -> bool:
    inner = part.path and not isinstance(part.owner, DataLoader | torch.nn.Module) and not is_torchdata(part.owner)
    return bool(inner) and has_restorable_state(part.owner)


def load_own_state(owner: Any, state: object) -> None:
    if _same(copy_of_state(owner), state):
        return
    # `load_state_dict` often sets a flag that makes the next `iter` skip ahead. We skip by ourselves, so undo that.
    flags = {name: value for name, value in vars(owner).items() if isinstance(value, bool | None)}
    owner.load_state_dict(copy.deepcopy(state))
    if _same(owner.state_dict(), state):
        loaded = {name: vars(owner)[name] for name in flags}
        vars(owner).update(flags)
        if not _same(owner.state_dict(), state):  # they were part of the state after all
            vars(owner).update(loaded)


def _is_table(value: object) -> bool:
    return isinstance(value, np.ndarray | torch.Tensor) and value.ndim > 1


def _is_flat(value: Any) -> bool:
    return type(value) in (list, tuple, set) and set(map(type, value)) <= _SCALARS


def _size(value: Any, depth: int = 4) -> float:
    """Roughly the bytes in plain data; infinite for anything else."""
    if type(value) in _SCALARS or isinstance(value, np.number):
        return 8
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value.nbytes
    if type(value) is torch.Tensor and not value.requires_grad:
        return value.numel() * value.element_size()
    if _is_flat(value):
        return 8 * len(value)
    if depth == 0 or type(value) not in _CONTAINERS:
        return float("inf")
    if getattr(value, "default_factory", None) not in (None, list, set, dict, int, float):
        return float("inf")
    total = 0.0
    for member in (list(value), *value.values()) if isinstance(value, dict) else value:
        # Tables inside a container are samples or ready-made batches.
        total += 64 + _size(member, depth - 1) if not _is_table(member) else float("inf")
        if total > MAX_BYTES:
            break
    return total


def _copy(value: object) -> object:
    return copy.copy(value) if _is_flat(value) else copy.deepcopy(value)


def _same(left: Any, right: Any) -> bool:
    if type(left) is not type(right):
        return False
    if isinstance(left, np.ndarray):
        return np.array_equal(left, right)
    if isinstance(left, torch.Tensor):
        return torch.equal(left.cpu(), right.cpu())
    if isinstance(left, dict):
        return list(left) == list(right) and all(map(_same, left.values(), right.values()))
    if isinstance(left, list | tuple | deque) and not (_is_flat(left) and _is_flat(right)):
        return len(left) == len(right) and all(map(_same, left, right))
    return bool(left == right)
