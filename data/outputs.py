"""Hands a batch of NumPy arrays over to the library that consumes it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from restrike.data import checks

if TYPE_CHECKING:
    from restrike.data.device_stage import DeviceStage


class Layout(ABC):
    """A `device` for JAX output that spreads each batch over several devices."""

    #: The equal runs of rows that devices take from a batch, each of which should start at an aligned address.
    blocks = 1

    @abstractmethod
    def place(self, batch: dict[str, Any]) -> dict[str, Any]:
        """This process's rows, as JAX arrays."""


def check_output(output: str, device: Any) -> None:
    checks.one_of("output", output, tuple(CONVERTERS))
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
    if isinstance(device, Layout):
        return device.place(batch)
    from restrike.data.jax.transfer import on_device

    return on_device(batch, device)


CONVERTERS: dict[str, Callable[[dict[str, Any], Any], dict[str, Any]]] = {
    "torch": _to_torch,
    "numpy": _to_numpy,
    "jax": _to_jax,
}
