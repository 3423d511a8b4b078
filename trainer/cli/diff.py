"""`restrike diff`: what differs between two checkpoints, bit for bit."""

import argparse
import re
import reprlib
from collections import Counter
from collections.abc import Iterator

import torch

from restrike.checkpoints.store import StoredObject, StoredTensor, members
from restrike.cli.errors import InputError
from restrike.cli.reading import migrated, open_checkpoint
from restrike.cli.text import printable
from restrike.comparison import ABSENT, Container, Keys, unequal_members
from restrike.state.callbacks import INCIDENTAL_IN_CALLBACKS
from restrike.state.registry import incidental_places
from restrike.state.schema import KEY

DIFFERENT = 1  # the exit status
_MOST_PARTS = 20
_CHUNK = 2**20  # elements at a time, which bounds the temporaries
_SCORES_BY_PATH = re.compile(rf"(callbacks|{KEY})\..+\.best_k_models")  # a ModelCheckpoint's


def run(options: argparse.Namespace) -> int:
    if options.lines < 0:
        raise InputError(f"--lines {options.lines} is negative. Pass 0 or more.")
    counts: Counter[str] = Counter()
    with open_checkpoint(options.first) as first, open_checkpoint(options.second) as second:
        contents = [migrated(first.checkpoint, options.first), migrated(second.checkpoint, options.second)]
        if options.only:
            keys = list(dict.fromkeys(map(str, [*first.checkpoint, *second.checkpoint])))
            if unknown := [part for part in options.only if part not in keys]:
                raise InputError(f"Neither file has {unknown[0]!r}. Give --only one of {keys[:_MOST_PARTS]}.")
            contents = [{key: part for key, part in one.items() if str(key) in options.only} for one in contents]
        for place, description in _differences(contents[0], contents[1], incidental=options.all):
            part = place[0] if place[0] in counts or len(counts) < _MOST_PARTS else "other parts"
            counts[part] += 1
            if counts[part] <= options.lines:
                print(f"{printable('.'.join(place), 160)}: {printable(description, 240)}")
    if not counts:
        print("The same." if options.all else "The same, leaving aside run ids, paths, clocks and log positions.")
        return 0
    by_part = ", ".join(f"{count} in {printable(part, 60)}" for part, count in counts.items())
    more = " --lines lists more." if max(counts.values()) > options.lines else ""
    print(f"{counts.total()} difference(s): {by_part}.{more}")
    return DIFFERENT


def _differences(first: object, second: object, *, incidental: bool) -> Iterator[tuple[Keys, str]]:
    """Each place and a description. With `incidental`, run ids, paths, clocks and log positions count too."""
    ignored = re.compile(f"{incidental_places().pattern}|callbacks{INCIDENTAL_IN_CALLBACKS}")

    def ignore(keys: Keys) -> bool:
        return not incidental and bool(ignored.fullmatch(".".join(keys)))

    def unpack(keys: Keys, value: object) -> Container | None:
        if not isinstance(value, dict):
            inside = members(value)
            return None if inside is None else (value.name if isinstance(value, StoredObject) else "list", inside)
        if not incidental and _SCORES_BY_PATH.fullmatch(".".join(keys)):
            return unpack(keys, list(value.values()))
        if value.get("restrike.type") in ("set", "frozenset"):
            return "dict", {**value, "items": sorted((members(value["items"]) or {}).values(), key=repr)}
        return "dict", value

    for keys, one, other in unequal_members(first, second, unpack=unpack, ignore=ignore):
        if description := _describe(one, other):
            yield keys, description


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
