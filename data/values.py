"""Recognises tensors and PIL images without importing their libraries, and turns them into NumPy arrays."""

import sys
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from restrike.data.deferred import UnreadFile

if TYPE_CHECKING:
    import torch

_COMMON_TYPES = frozenset({np.ndarray, int, float, str, bytes, UnreadFile})
_MAX_CHANNELS = 4


def is_tensor(value: object) -> "TypeGuard[torch.Tensor]":
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def as_numpy(value: object) -> Any:
    """A tensor or PIL image as an array, sharing memory where it can. Anything else is returned as it is."""
    if type(value) in _COMMON_TYPES:
        return value
    if is_tensor(value):
        return value.detach().numpy()
    if isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ())):
        return np.array(value)
    return value


def is_numeric(value: object) -> bool:
    """Whether `value` is a number or an array of numbers, and so can be stacked and handed to torch or JAX."""
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc"
    return isinstance(value, int | float)


def looks_channels_first(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[0] <= _MAX_CHANNELS < shape[2]
