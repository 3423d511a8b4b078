"""Hands a batch of NumPy arrays over to the library that consumes it."""

from typing import TYPE_CHECKING

import numpy as np

from restrike.data import checks
from restrike.data.types import Batch, Layout

if TYPE_CHECKING:
    from restrike.data.device_stage import DeviceStage


def check_output(output: str, device: object) -> None:
    checks.one_of("output", output, ("torch", "numpy", "jax"))
    if device is None:
        return
    if output == "numpy":
        raise ValueError(f"device={device!r} means nothing to NumPy. Leave it out, or use output='torch'.")
    if output == "torch":
        from restrike.data.device_stage import checked_device

        checked_device(device)


def stage_for(output: str, device: object) -> "DeviceStage | None":
    """The stage that is used instead of `convert` when batches go to a torch device."""
    if output != "torch" or device is None:
        return None
    from restrike.compat import cuda
    from restrike.data.device_stage import CudaStage, DeviceStage, checked_device

    device = checked_device(device)
    return CudaStage(device) if device.type in cuda.DEVICE_TYPES else DeviceStage(device)


def convert(batch: Batch, output: str, device: object) -> Batch:
    """The batch with `output`'s kind of arrays. Torch tensors stay on the host, whatever `device` is."""
    if output == "numpy":
        return batch
    if output == "torch":
        import torch

        return {name: torch.from_numpy(rows) if isinstance(rows, np.ndarray) else rows for name, rows in batch.items()}
    if isinstance(device, Layout):
        return device.place(batch)
    from restrike.data.jax.layouts import on_device

    return on_device(batch, device)
