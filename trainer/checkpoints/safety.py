"""Loading a checkpoint without running code from it, and naming at save time what would need that."""

import io
import pickle
from collections import OrderedDict
from collections.abc import Iterator
from typing import IO, Any

import torch

_ALWAYS_SAFE = (bool, int, float, str, type(None), torch.Tensor)


def load_without_code(file: IO[bytes], map_location: Any = "cpu") -> Any:
    return torch.load(file, map_location=map_location, weights_only=True)


def unsafe_objects(checkpoint: dict[str, Any]) -> list[str]:
    """The place and type of one object of each type that `load_without_code` would refuse."""
    firsts: dict[type, tuple[str, Any]] = {}
    for place, value in _unusual_values(checkpoint, ""):
        firsts.setdefault(type(value), (place, value))
    return [
        f"{place.lstrip('.')} (a {kind.__module__}.{kind.__qualname__})"
        for kind, (place, value) in firsts.items()
        if not _loads(value)
    ]


def _unusual_values(value: Any, place: str) -> Iterator[tuple[str, Any]]:
    if type(value) in (dict, OrderedDict):
        members = [*value.items(), *((f"key {key!r}", key) for key in value if type(key) not in _ALWAYS_SAFE)]
    elif type(value) in (list, tuple):
        members = list(enumerate(value))
    else:
        yield place, value
        return
    for name, member in members:
        if type(member) not in _ALWAYS_SAFE:
            yield from _unusual_values(member, f"{place}.{name}")


def _loads(value: Any) -> bool:
    file = io.BytesIO()
    try:
        torch.save(value, file)
    except (pickle.PicklingError, AttributeError, TypeError):
        return True  # the save itself is about to say so
    file.seek(0)
    try:
        load_without_code(file)
    except pickle.UnpicklingError:
        return False
    return True
