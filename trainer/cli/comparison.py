"""Compares the contents of two checkpoints, bit for bit."""

import re
import reprlib
from collections.abc import Iterator

import torch

from restrike.checkpoints.contents import StoredObject, StoredTensor, members
from restrike.comparison import ABSENT, Container, Keys, unequal_members
from restrike.state.callbacks import INCIDENTAL_IN_CALLBACKS
from restrike.state.registry import incidental_places
from restrike.state.schema import KEY

_CHUNK = 2**20  # elements at a time, which bounds the temporaries
_SCORES_BY_PATH = re.compile(rf"(callbacks|{KEY})\..+\.best_k_models")  # a ModelCheckpoint's


def differences(first: object, second: object, *, incidental: bool) -> Iterator[tuple[Keys, str]]:
    """Each place and a description. With `incidental`, run ids, paths, clocks and log positions count too."""
    ignored = re.compile(f"{incidental_places().pattern}|callbacks{INCIDENTAL_IN_CALLBACKS}")

    def ignore(keys: Keys) -> bool:
        return not incidental and bool(ignored.fullmatch(".".join(keys)))

    def unpack(keys: Keys, value: object) -> Container | None:
        if not incidental and isinstance(value, dict) and _SCORES_BY_PATH.fullmatch(".".join(keys)):
            value = list(value.values())
        return _unpack(value)

    for keys, one, other in unequal_members(first, second, unpack=unpack, ignore=ignore):
        if description := _describe(one, other):
            yield keys, description


def _unpack(value: object) -> Container | None:
    if isinstance(value, StoredObject):
        return value.name, value.parts
    if isinstance(value, dict) and value.get("restrike.type") in ("set", "frozenset"):
        return "dict", {**value, "items": sorted((members(value["items"]) or {}).values(), key=repr)}
    inside = members(value)
    return None if inside is None else ("dict" if isinstance(value, dict) else "list", inside)


def _describe(one: object, other: object) -> str | None:
    if one is ABSENT or other is ABSENT:
        return f"only in the {'second' if one is ABSENT else 'first'} file"
    if isinstance(one, StoredTensor) and isinstance(other, StoredTensor):
        alike = (one.dtype, one.shape) == (other.dtype, other.shape)
        return _describe_tensors(one.read().reshape(-1), other.read().reshape(-1)) if alike else f"{one} vs {other}"
    return f"{_brief(one)} vs {_brief(other)}"


def _brief(value: object) -> str:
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
    findings = [f"{differing} of {len(one)} elements differ"]
    findings += [f"max abs difference {largest:.3g}"] if nans < differing else []
    findings += [f"{nans} of them NaN in a file"] if nans else []
    return ", ".join(findings)


def _bytes(elements: torch.Tensor) -> torch.Tensor:
    """A row for each element."""
    dense = elements if elements.stride() == (1,) else torch.empty(len(elements), dtype=elements.dtype).copy_(elements)
    return dense.view(torch.uint8).reshape(len(elements), elements.element_size())
