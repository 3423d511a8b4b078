"""Logged values and metric states may stay on the CPU in a run on another device, and must return there.

On the device they could not be joined with later ones, and a mean would round in another way.
"""

from collections.abc import Collection, Mapping

import torch

from restrike.compat.lightning import move_data_to_device


def host_names(values: Mapping[str, object], device: torch.device) -> list[str]:
    """Which values are tensors on the CPU, or lists of them, although the run is on `device`."""
    return [] if device.type == "cpu" else [name for name, value in values.items() if _is_on_host(value)]


def placed(values: Mapping[str, object], on_host: Collection[str], device: torch.device) -> dict[str, object]:
    return {name: move_data_to_device(value, "cpu" if name in on_host else device) for name, value in values.items()}


def _is_on_host(value: object) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and _is_on_host(value[0])
    return isinstance(value, torch.Tensor) and value.device.type == "cpu"
