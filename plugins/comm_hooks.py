"""The state of a DDP communication hook, such as PowerSGD's step count, error feedback and low-rank factors."""

from collections.abc import Mapping
from typing import Any, TypedDict

import torch
import torch.distributed as dist

from restrike.compat.lightning import move_data_to_device
from restrike.data.errors import warn_resume
from restrike.data.sources import random_state

_SCALARS = (bool, int, float, str, type(None))


class SavedHook(TypedDict):
    settings: dict[str, object]
    generators: dict[str, object]
    values: dict[str, object]
    lost: list[str]


class HookState:
    """Saves the attributes of `ddp_comm_state`. A scalar that training has not changed is taken for a setting."""

    def __init__(self, owner: object) -> None:
        self.owner = owner
        self._at_start = {name: value for name, value in _attributes(owner).items() if isinstance(value, _SCALARS)}

    def state_dict(self) -> SavedHook:
        state: SavedHook = {"settings": {}, "generators": {}, "values": {}, "lost": []}
        for name, value in _attributes(self.owner).items():
            if isinstance(value, _SCALARS) and name in self._at_start and value == self._at_start[name]:
                state["settings"][name] = value
            elif random_state.is_generator(value):
                state["generators"][name] = random_state.get_state(value)
            elif _is_plain(value):
                state["values"][name] = value
            else:
                state["lost"].append(name)
        return state

    def load_state_dict(self, state: SavedHook, device: torch.device) -> None:
        owner, present = self.owner, _attributes(self.owner)
        kind = type(owner).__name__
        if changed := [name for name, value in state["settings"].items() if present.get(name) != value]:
            return warn_resume(f"The settings {changed} of {kind} have changed, so the hook starts afresh.")
        if state["lost"]:
            warn_resume(f"{kind} is restored without {state['lost']}. Keep only tensors and plain values there.")
        for name, value in state["generators"].items():
            random_state.set_state(present[name], value)
        for name, value in move_data_to_device(state["values"], device).items():
            if isinstance(owner, dict):
                owner[name] = value
            else:
                setattr(owner, name, value)


def has_state(hook_state: object) -> bool:
    """torch's compression hooks are given a process group, or None, in its place."""
    return hook_state is not None and not isinstance(hook_state, dist.ProcessGroup)


def _attributes(owner: object) -> dict[str, Any]:
    slots = [name for kind in type(owner).__mro__ for name in vars(kind).get("__slots__", ()) if hasattr(owner, name)]
    found = {**{name: getattr(owner, name) for name in slots}, **getattr(owner, "__dict__", {})}
    members = owner if isinstance(owner, Mapping) else found
    return {name: value for name, value in members.items() if not isinstance(value, dist.ProcessGroup)}


def _is_plain(value: object) -> bool:
    if isinstance(value, dict | list | tuple) and type(value) in (dict, list, tuple):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, (torch.Tensor, *_SCALARS))
