"""Lightning's documented way to see a whole epoch: steps append to a list, which the epoch-end hook reads and clears.

Such a list is the epoch's running state. Without it a resumed epoch reports other values, and a hook that finds the
list empty fails at every restart.
"""

import dis
import inspect
from itertools import pairwise
from typing import Any

import torch
from lightning_utilities import apply_to_collection

from restrike.compat.lightning import move_data_to_device, pl
from restrike.state.encoding import is_plain

_HOOKS = ("on_train_epoch_start", "on_train_epoch_end", "on_validation_epoch_end")


def capture_epoch_outputs(module: pl.LightningModule) -> dict[str, Any]:
    lists = {name: vars(module)[name] for name in _emptied_each_epoch(module) if type(vars(module).get(name)) is list}
    return {
        name: {"items": list(items), "on_device": _is_on_device(items)}
        for name, items in lists.items()
        if is_plain(items)
    }


def restore_epoch_outputs(module: pl.LightningModule, saved: dict[str, Any]) -> None:
    for name, outputs in saved.items():
        items = list(outputs["items"])
        setattr(module, name, move_data_to_device(items, module.device) if outputs["on_device"] else items)


def _emptied_each_epoch(module: pl.LightningModule) -> set[str]:
    """Each `x` in `self.x.clear()` or `self.x = ...`. A list that only grows, such as a history, is not among them."""
    names = set()
    for owner in type(module).__mro__:
        for hook in (inspect.unwrap(vars(owner)[name]) for name in _HOOKS if name in vars(owner)):
            for one, following in pairwise(dis.get_instructions(hook) if inspect.isfunction(hook) else ()):
                if one.opname == "STORE_ATTR" or (one.opname == "LOAD_ATTR" and following.argval == "clear"):
                    names.add(one.argval)
    return names


def _is_on_device(items: list[Any]) -> bool:
    devices: set[str] = set()
    apply_to_collection(items[:1], torch.Tensor, lambda tensor: devices.add(tensor.device.type))
    return bool(devices - {"cpu"})
