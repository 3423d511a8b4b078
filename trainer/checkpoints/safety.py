"""Names, at save time, the objects that would keep a checkpoint from loading with `weights_only=True`."""

import io
import pickle
from collections import OrderedDict
from collections.abc import Iterator

import torch

_ALWAYS_SAFE = (bool, int, float, str, type(None), torch.Tensor)


def unsafe_objects(checkpoint: object) -> list[str]:
    """The place and type of one object of each type that torch would refuse."""
    firsts: dict[type, tuple[str, object]] = {}
    for place, value in _unusual_values(checkpoint, ""):
        firsts.setdefault(type(value), (place, value))
    return [
        f"{place.lstrip('.')} (a {kind.__module__}.{kind.__qualname__})"
        for kind, (place, value) in firsts.items()
        if not _loads(value)
    ]


def _unusual_values(value: object, place: str) -> Iterator[tuple[str, object]]:
    if type(value) is dict or type(value) is OrderedDict:
        members = [*value.items(), *((f"key {key!r}", key) for key in value if type(key) not in _ALWAYS_SAFE)]
    elif type(value) is list or type(value) is tuple:
        members = list(enumerate(value))
    else:
        yield place, value
        return
    for name, member in members:
        if type(member) not in _ALWAYS_SAFE:
            yield from _unusual_values(member, f"{place}.{name}")


def _loads(value: object) -> bool:
    file = io.BytesIO()
    try:
        torch.save(value, file)
    except (pickle.PicklingError, AttributeError, TypeError):
        return True  # the real save will raise this error
    file.seek(0)
    try:
        torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        return False
    return True
