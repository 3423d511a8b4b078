"""Hands a batch of NumPy arrays over to the library that consumes it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from restrike.data.device_stage import DeviceStage


def check_device(output: str, device: Any) -> None:
    if device is None:
        return
    if output == "numpy":
        raise ValueError(f"device={device!r} means nothing to NumPy. Leave it out, or use output='torch'.")
    if output == "torch":
        from restrike.data.device_stage import checked_device

        checked_device(device)


def stage_for(output: str, device: Any) -> "DeviceStage | None":
    """The stage that takes the place of a converter, if batches go to a torch device."""
    if output != "torch" or device is None:
        return None
    from restrike.data.device_stage import CudaStage, DeviceStage, checked_device

    device = checked_device(device)
    return CudaStage(device) if device.type == "cuda" else DeviceStage(device)


def _to_numpy(batch: dict[str, Any], device: None) -> dict[str, Any]:
    return batch


def _to_torch(batch: dict[str, Any], device: None) -> dict[str, Any]:
    import torch

    return {
        field: torch.from_numpy(value) if isinstance(value, np.ndarray) else value for field, value in batch.items()
    }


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
