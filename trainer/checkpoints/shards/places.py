"""Takes the DTensors out of a checkpoint, and puts tensors back in their places."""

import contextlib
import copy
import io
import pickle
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

import torch

from restrike.checkpoints.store import Checkpoint
from restrike.plugins.tensors import is_sharded

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

Keys = tuple[str | int, ...]  # the way from the top to a member
SHARDED = "restrike.sharded"  # the key of the dict that stands for a DTensor; its value is the name in `.metadata`
_SCALARS = (bool, int, float, str, bytes, type(None))


class Spread(TypedDict, total=False):
    """For each dimension of a DTensor's mesh: its name, its size, the tensor's dimension that it splits, and how."""

    mesh_names: list[str]
    mesh_shape: list[int]
    splits: Sequence[int | None]
    split_factors: list[int | None]


def take_out(checkpoint: Checkpoint, stand_in: Callable[[str, Keys, "DTensor"], object]) -> Checkpoint:
    """A copy that has `stand_in(name, keys, tensor)` for each DTensor. Its name is the same on every rank."""
    names: set[str] = set()

    def change(keys: Keys, value: object) -> object:
        if not is_sharded(value):
            if not isinstance(value, dict | list | tuple | torch.Tensor):
                _Refusing(keys).look_into(value)
            return value
        name = ".".join(map(str, keys))
        while name in names:  # keys may hold dots themselves
            name += "'"
        names.add(name)
        return stand_in(name, keys, value)

    return _changed(checkpoint, change, (), set())


def put_back(rest: Checkpoint, tensor_for: Callable[[str, Spread], object]) -> Checkpoint:
    def change(_: Keys, value: object) -> object:
        return tensor_for(value[SHARDED], Spread(**value)) if isinstance(value, dict) and SHARDED in value else value

    return _changed(rest, change, (), set())


def _changed(value: object, change: Callable[[Keys, object], object], keys: Keys, above: set[int]) -> Any:
    """Containers in which nothing changes are shared."""
    if (new := change(keys, value)) is not value or not isinstance(value, dict | list | tuple) or id(value) in above:
        return new
    above.add(id(value))
    is_dict, changes = isinstance(value, dict), {}
    for key, member in value.items() if isinstance(value, dict) else enumerate(value):
        if type(member) in _SCALARS:
            continue
        if (new := _changed(member, change, (*keys, str(key) if is_dict else key), above)) is not member:
            changes[key] = new
    above.remove(id(value))
    if not changes:
        return value
    # A module's `state_dict` has an attribute that loading needs.
    result = list(value) if isinstance(value, tuple) else copy.copy(value)
    for key, new in changes.items():
        result[key] = new
    if isinstance(value, tuple):
        return type(value)(*result) if hasattr(value, "_fields") else tuple(result)
    return result


class _Refusing(pickle.Pickler):
    """A DTensor inside another object would be pickled as rank 0's part alone."""

    def __init__(self, keys: Keys) -> None:
        super().__init__(io.BytesIO())
        self._keys = keys

    def look_into(self, value: object) -> None:
        self._kind = type(value).__name__
        with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):  # the real save will raise it
            self.dump(value)

    def persistent_id(self, value: object) -> int | None:
        if is_sharded(value):
            raise ValueError(
                f"The checkpoint's {'.'.join(map(str, self._keys))} is a {self._kind} with a sharded tensor inside. "
                "Save its `state_dict()`, or keep such tensors in dicts, lists and tuples."
            )
        return 0 if isinstance(value, torch.Tensor) else None
