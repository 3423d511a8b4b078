"""Lightning's documented way to see a whole epoch: steps append to a list, which the epoch-end hook reads and clears.

Such a list is the epoch's running state. Without it a resumed epoch reports other values, and a hook that finds the
list empty fails at every restart.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, TypedDict, TypeGuard

import torch

from restrike.compat.lightning import move_data_to_device
from restrike.data.errors import warn_resume
from restrike.data.sources import methods
from restrike.data.sources.devices import devices_of, map_tensors, on_devices
from restrike.data.sources.kinds import Kind, attributes_of, kind_of, set_attribute
from restrike.state.component import Component
from restrike.state.emptied import Emptied
from restrike.state.encoding import is_encodable
from restrike.state.fit_state import FitState
from restrike.state.randomness import users_callbacks

_HOOKS = ("on_train_epoch_start", "on_train_epoch_end", "on_validation_epoch_end")


class OutputList(TypedDict, total=False):
    items: object  # a list, or a dict of them
    devices: list[str]  # of each tensor
    on_device: bool  # in place of `devices`, up to 0.1.2


class EpochOutputs(Component[dict[str, OutputList]]):
    def __init__(self, fit: FitState) -> None:
        super().__init__(fit)
        self._warned: set[str] = set()

    def state_dict(self) -> dict[str, OutputList]:
        state = {}
        for path, (owner, name) in self._places().items():
            if not _is_outputs(value := attributes_of(owner)[name]):
                continue
            if is_encodable(items := _as_lists(value)):
                state[path] = self._described(items)
            elif path not in self._warned and methods.appends(type(owner)):
                self._warned.add(path)
                warn_resume(
                    f"{type(owner).__name__}.{name} collects an epoch's outputs and is not saved, so a resumed epoch "
                    "begins it empty. Keep only numbers, strings, tensors and arrays in it, in lists, tuples and dicts."
                )
        return state

    def load_state_dict(self, state: dict[str, OutputList]) -> None:
        owners = {prefix: owner for prefix, owner, _ in self._owners()}
        for path, outputs in state.items():
            prefix, dot, name = path.rpartition(".")
            if (owner := owners.get(prefix + dot)) is not None:
                set_attribute(owner, name, _filled(attributes_of(owner).get(name), self._placed(outputs)))

    def reshard(self, states: list[dict[str, OutputList]]) -> dict[str, OutputList]:
        inherited = self.inherited(states)
        return {
            path: self._described(_joined(own["items"], [self._placed(one[path]) for one in inherited if path in one]))
            for path, own in super().reshard(states).items()
        }

    def _described(self, items: object) -> OutputList:
        return OutputList(items=items, devices=devices_of(items, self.trainer.strategy.root_device))

    def _placed(self, outputs: OutputList) -> object:
        home = self.trainer.strategy.root_device
        if "devices" in outputs:
            return on_devices(outputs["items"], outputs["devices"], home)
        items = map_tensors(outputs["items"], lambda tensor: tensor.clone())
        return move_data_to_device(items, home) if outputs["on_device"] else items

    def _places(self) -> dict[str, tuple[object, str]]:
        return {
            prefix + name: (owner, name)
            for prefix, owner, emptied in self._owners()
            for name in attributes_of(owner)
            if name in emptied
        }

    def _owners(self) -> Iterator[tuple[str, object, Emptied]]:
        """The module, the callbacks, and the user's objects in their attributes that the hooks use."""
        module, callbacks = self.trainer.lightning_module, users_callbacks(self.trainer)
        # A library's callbacks keep their lists by themselves.
        callbacks = {name: one for name, one in callbacks.items() if not methods.is_installed(type(one))}
        hooks = {name: methods.reached_from(type(one), _HOOKS) for name, one in callbacks.items()}
        all_hooks = [*methods.reached_from(type(module), _HOOKS), *(one for own in hooks.values() for one in own)]
        waiting = [("", module, all_hooks), *((f"{name}.", callbacks[name], own) for name, own in hooks.items())]
        seen = {id(owner) for _, owner, _ in waiting}
        for prefix, owner, functions in waiting:  # which grows
            names = {name for function in functions for name in methods.names_in(function.__code__)}
            children = dict(owner.named_children()) if isinstance(owner, torch.nn.Module) else {}
            called = methods.reached_from(type(owner), names)
            yield prefix, owner, Emptied([*functions, *called])
            names |= {name for function in called for name in methods.names_in(function.__code__)}
            for name, value in {**attributes_of(owner), **children}.items():
                is_users = kind_of(type(value)) in (Kind.PART, Kind.HELPER) and not methods.is_installed(type(value))
                if name in names and is_users and id(value) not in seen:
                    seen.add(id(value))
                    waiting.append((f"{prefix}{name}.", value, [*functions, *called]))


def _is_outputs(value: object) -> TypeGuard[Iterable[object]]:
    return all(map(_is_outputs, value.values())) if isinstance(value, dict) else type(value) in (list, deque)


def _as_lists(value: Iterable[object]) -> object:
    return {key: _as_lists(member) for key, member in value.items()} if isinstance(value, dict) else list(value)


def _filled(present: object, items: object) -> object:
    """In place, since other attributes may hold the same list."""
    if isinstance(items, dict) and isinstance(present, dict):
        makes = hasattr(present, "__missing__")
        filled = {key: _filled(present[key] if makes else present.get(key), own) for key, own in items.items()}
        present.clear()
        present.update(filled)
    elif isinstance(items, list) and isinstance(present, list | deque):
        present.clear()
        present.extend(items)
    else:
        return items
    return present


def _joined(own: object, parts: list[Any]) -> object:
    if not isinstance(own, dict):
        return [item for part in parts for item in part]
    members = {key: member for part in (own, *parts) for key, member in part.items()}
    return {key: _joined(one, [part[key] for part in parts if key in part]) for key, one in members.items()}
