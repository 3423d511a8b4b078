"""Compares the contents of two checkpoints, bit for bit."""

import re
import reprlib
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from restrike.cli.archive import StoredObject, StoredTensor, members

_CHUNK = 2**20  # elements at a time, which bounds the temporaries
_ABSENT = object()
_CHECKPOINT_PATHS = "dirpath|best_model_path|kth_best_model_path|last_model_path"
# What tells two executions of one run apart. A resume marks validation as done, also if none has ever run.
_INCIDENTAL = re.compile(
    rf"""restrike\.(run|logs)
    | restrike\.ranks\.\d+\.(point|cut)\.(history|seconds_since_validation|val\.feed\.done)
    | restrike\.ranks\.\d+\.model_checkpoints\..+\.(dirpath|values\._last_checkpoint_saved)
    | (callbacks|restrike\.ranks\.\d+\.monitors)\..+\.({_CHECKPOINT_PATHS}|time_elapsed)""",
    re.VERBOSE,
)
_SCORES_BY_PATH = re.compile(r"(callbacks|restrike\.ranks\.\d+\.monitors)\..+\.best_k_models")


@dataclass(frozen=True)
class Difference:
    part: str  # the top-level key
    place: str
    description: str


def differences(first: dict[Any, Any], second: dict[Any, Any], *, incidental: bool) -> Iterator[Difference]:
    """In the order of the first file. With `incidental`, run ids, paths, clocks and log positions count too."""
    waiting: list[tuple[tuple[str, ...], Any, Any]] = [((), first, second)]
    visited = {}  # objects may refer to each other in a circle; holding them keeps their ids unique
    while waiting:
        keys, one, other = waiting.pop()
        place = ".".join(keys)
        if not incidental and _INCIDENTAL.fullmatch(place):
            continue
        if not incidental and _SCORES_BY_PATH.fullmatch(place) and isinstance(one, dict) and isinstance(other, dict):
            one, other = list(one.values()), list(other.values())
        if _kind(one) != _kind(other) or members(one) is None:
            if description := _describe(one, other):
                yield Difference(keys[0], place, description)
        elif (id(one), id(other)) not in visited:
            visited[id(one), id(other)] = (one, other)
            ours, theirs = _by_name(one), _by_name(other)
            for name in reversed({**ours, **theirs}):
                label = name[1] if isinstance(name, tuple) else name
                waiting.append(((*keys, label), ours.get(name, _ABSENT), theirs.get(name, _ABSENT)))


def _kind(value: Any) -> str:
    if isinstance(value, StoredObject):
        return value.name
    return "dict" if isinstance(value, dict) else "list" if isinstance(value, list | tuple) else type(value).__name__


def _by_name(container: Any) -> dict[str | tuple[int, str], Any]:
    """Keys that are objects are matched by their text. Those with one text, as 1 and "1", go by their order."""
    if isinstance(container, dict) and container.get("restrike.type") in ("set", "frozenset"):
        container = {**container, "items": sorted(members(container["items"]).values(), key=repr)}  # type: ignore[union-attr]
    named: dict[str | tuple[int, str], Any] = {}
    for position, (key, value) in enumerate((members(container) or {}).items()):
        named[(position, str(key)) if str(key) in named else str(key)] = value
    return named


def _describe(one: Any, other: Any) -> str | None:
    if one is _ABSENT or other is _ABSENT:
        return f"only in the {'second' if one is _ABSENT else 'first'} file"
    if isinstance(one, StoredTensor) and isinstance(other, StoredTensor):
        if (one.dtype, one.shape) == (other.dtype, other.shape):
            return _describe_tensors(one.read().reshape(-1), other.read().reshape(-1))
    elif _kind(one) == _kind(other) and _bits(one) == _bits(other):
        return None
    return f"{_brief(one)} vs {_brief(other)}"


def _bits(value: Any) -> Any:
    if isinstance(value, float):  # NaN equals itself, and 0.0 is not -0.0
        return struct.pack("d", value)
    return value.__name__ if isinstance(value, type) else getattr(value, "__name__", value)


def _brief(value: Any) -> str:
    if isinstance(value, type):
        return value.__name__
    return repr(value) if isinstance(value, str | StoredObject | StoredTensor) else reprlib.repr(value)


def _describe_tensors(one: torch.Tensor, other: torch.Tensor) -> str | None:
    differing, nans, largest = 0, 0, 0.0
    for ours, theirs in zip(one.split(_CHUNK), other.split(_CHUNK), strict=True):
        our_bytes, their_bytes = _bytes(ours), _bytes(theirs)
        if torch.equal(our_bytes, their_bytes):
            continue
        changed = (our_bytes != their_bytes).any(1)
        wide = torch.complex128 if one.is_complex() else torch.float64
        gaps = (ours.to(wide)[changed] - theirs.to(wide)[changed]).abs()
        differing, nans = differing + len(gaps), nans + int(gaps.isnan().sum())
        largest = max(largest, float(gaps.masked_fill(gaps.isnan(), 0).max()))
    if not differing:
        return None
    if len(one) == 1:
        return f"{one.item()!r} vs {other.item()!r}"
    facts = [f"{differing} of {len(one)} elements differ"]
    facts += [f"max abs difference {largest:.3g}"] if nans < differing else []
    facts += [f"{nans} of them NaN in a file"] if nans else []
    return ", ".join(facts)


def _bytes(elements: torch.Tensor) -> torch.Tensor:
    """A row for each element."""
    dense = elements if elements.stride() == (1,) else torch.empty(len(elements), dtype=elements.dtype).copy_(elements)
    return dense.view(torch.uint8).reshape(len(elements), elements.element_size())
