"""Lightning's documented way to see a whole epoch: steps append to a list, which the epoch-end hook reads and clears.

Such a list is the epoch's running state. Without it a resumed epoch reports other values, and a hook that finds the
list empty fails at every restart.
"""

import dis
import inspect
from itertools import pairwise
from typing import TypedDict

import torch
from lightning_utilities import apply_to_collection

from restrike.compat.lightning import move_data_to_device, pl
from restrike.state.component import Component
from restrike.state.encoding import is_encodable

_HOOKS = ("on_train_epoch_start", "on_train_epoch_end", "on_validation_epoch_end")


class OutputList(TypedDict):
    items: list[object]
    on_device: bool


class EpochOutputs(Component[dict[str, OutputList]]):
    def state_dict(self) -> dict[str, OutputList]:
        module = self.trainer.lightning_module
        values = {name: vars(module).get(name) for name in _emptied_each_epoch(module)}
        return {
            name: OutputList(items=list(items), on_device=_is_on_device(items))
            for name, items in values.items()
            if type(items) is list and is_encodable(items)
        }

    def load_state_dict(self, state: dict[str, OutputList]) -> None:
        module = self.trainer.lightning_module
        for name, outputs in state.items():
            items = list(outputs["items"])
            setattr(module, name, move_data_to_device(items, module.device) if outputs["on_device"] else items)

    def reshard(self, states: list[dict[str, OutputList]]) -> dict[str, OutputList]:
        inherited = self.inherited(states)
        return {
            name: {**own, "items": [item for state in inherited for item in state.get(name, own)["items"]]}
            for name, own in super().reshard(states).items()
        }


def _emptied_each_epoch(module: pl.LightningModule) -> set[str]:
    """Each `x` in `self.x.clear()` or `self.x = ...`. A list that only grows, such as a history, is not among them."""
    names = set()
    for owner in type(module).__mro__:
        for hook in (inspect.unwrap(vars(owner)[name]) for name in _HOOKS if name in vars(owner)):
            for one, following in pairwise(dis.get_instructions(hook) if inspect.isfunction(hook) else ()):
                if one.opname == "STORE_ATTR" or (one.opname == "LOAD_ATTR" and following.argval == "clear"):
                    names.add(one.argval)
    return names


def _is_on_device(items: list[object]) -> bool:
    devices: set[str] = set()
    apply_to_collection(items[:1], torch.Tensor, lambda tensor: devices.add(tensor.device.type))
    return bool(devices - {"cpu"})
