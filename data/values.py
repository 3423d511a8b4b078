"""Recognises tensors and PIL images without importing their libraries, and turns them into NumPy arrays."""

import sys
from typing import Any

import numpy as np

_ORDINARY = frozenset({np.ndarray, int, float, str, bytes})


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def as_numpy(value: Any) -> Any:
    """A tensor or PIL image as an array, sharing memory where it can. Anything else is returned as it is."""
    if type(value) in _ORDINARY:
        return value
    if is_tensor(value):
        return value.detach().numpy()
    if isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ())):
        return np.array(value)
    return value


def is_numeric(value: Any) -> bool:
    """Whether `value` is a number or an array of numbers, and so can be stacked and handed to torch or JAX."""
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc"
    return isinstance(value, int | float)
