"""Files hold every tensor on the CPU. This notes where each was, and puts it back there."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from restrike.data.sources.kinds import CONTAINERS

Nested = TypeVar("Nested")
HOME = "home"  # the model's device, whichever that is in the resumed run


def devices_of(value: object, home: torch.device | None = None) -> list[str]:
    """One for each tensor in plain data."""
    devices: list[torch.device] = []
    map_tensors(value, lambda tensor: devices.append(tensor.device))
    return [HOME if device == home and device.type != "cpu" else str(device) for device in devices]


def on_devices(value: Nested, devices: Iterable[str], home: torch.device | None = None) -> Nested:
    """A copy. A tensor whose device this machine lacks goes to `home`."""
    names = iter(devices)

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        name = next(names, "cpu")
        try:
            return tensor.to(home if name == HOME else name, copy=True)
        except (RuntimeError, AssertionError, ImportError):
            return tensor.to(home or "cpu", copy=True)

    return map_tensors(value, moved)


def map_tensors(value: Nested, function: Callable[[torch.Tensor], object]) -> Nested:
    return map_leaves(value, lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf)


def map_leaves(value: Any, function: Callable[[object], object]) -> Any:
    """New containers of the same types, around what `function` makes of everything else."""
    if type(value) not in (*CONTAINERS, OrderedDict, Counter, defaultdict):
        return function(value)
    if isinstance(value, tuple):
        return tuple([map_leaves(member, function) for member in value])
    mapped = value.copy()
    if isinstance(value, dict):
        for key, member in value.items():
            mapped[key] = map_leaves(member, function)
    else:
        mapped.clear()
        mapped.extend([map_leaves(member, function) for member in value])
    return mapped
