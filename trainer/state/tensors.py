"""Compares and places nested state whose tensors may be on any device."""

import copy
from collections.abc import Mapping
from typing import TypeVar, cast

import numpy as np
import torch

from restrike.plugins.tensors import is_sharded, laid_out_as, local, same_layout

T = TypeVar("T")


def same_values(one: object, other: object) -> bool:
    """Whatever their devices. Values that cannot be compared count as different."""
    if one is other:
        return True
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(same_values(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(same_values, one, other))
    try:
        if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
            return one.dtype == other.dtype and one.shape == other.shape and _same_part(one, other)
        return np.array_equal(one, other) if isinstance(one, np.ndarray) else bool(one == other)  # type: ignore[arg-type]
    except (RuntimeError, TypeError, ValueError):
        return False


def _same_part(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Of a DTensor only this rank's part is compared, since the other ranks may not be making this call."""
    if is_sharded(one) and is_sharded(other):
        if not same_layout(one, other):
            return False
    elif is_sharded(one):
        other = laid_out_as(other, one)
    elif is_sharded(other):
        one = laid_out_as(one, other)
    return torch.equal(local(one).to(other.device), local(other))


def on_devices_of(state: T, model: object) -> T:
    """`state`, with each tensor on the device of the tensor in the same place in `model`, if there is one."""
    if isinstance(state, torch.Tensor) and isinstance(model, torch.Tensor):
        return cast(T, state.to(model.device))
    if isinstance(state, dict) and isinstance(model, dict):
        placed = copy.copy(state)  # a module's `state_dict` has an attribute that loading needs
        placed.update({key: on_devices_of(value, model.get(key)) for key, value in state.items()})
        return cast(T, placed)
    if isinstance(state, list | tuple) and type(state) in (list, tuple) and isinstance(model, list | tuple):
        return cast(T, type(state)([*map(on_devices_of, state, model), *state[len(model) :]]))
    return state
