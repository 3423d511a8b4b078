"""Hands a batch of NumPy arrays over to the library that consumes it."""

from collections.abc import Callable
from typing import Any

import numpy as np


def _to_numpy(batch: dict[str, Any], device: None) -> dict[str, Any]:
    return batch


def _to_torch(batch: dict[str, Any], device: Any) -> dict[str, Any]:
    import torch

    for field, value in batch.items():
        if isinstance(value, np.ndarray):
            tensor = torch.from_numpy(value)
            batch[field] = tensor if device is None else tensor.to(device)
    return batch


def _to_jax(batch: dict[str, Any], device: Any) -> dict[str, Any]:
    import jax  # type: ignore[import-not-found, unused-ignore]

    for field, value in batch.items():
        if isinstance(value, np.ndarray):
            dtype = jax.dtypes.canonicalize_dtype(value.dtype)
            if value.dtype.kind in "iu" and dtype != value.dtype and not np.array_equal(value.astype(dtype), value):
                raise OverflowError(
                    f"The field {field!r} holds {value.dtype} values that JAX would silently cut to {dtype}. "
                    "Make them smaller in an op, or call jax.config.update('jax_enable_x64', True)."
                )
            batch[field] = jax.device_put(value, device)
    return batch


CONVERTERS: dict[str, Callable[[dict[str, Any], Any], dict[str, Any]]] = {
    "torch": _to_torch,
    "numpy": _to_numpy,
    "jax": _to_jax,
}
