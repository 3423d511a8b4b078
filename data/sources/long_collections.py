"""Finds the few members of a long collection that may hold state, with no loop in Python over its samples."""

import gc
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, islice
from types import FunctionType
from typing import TypeGuard

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from restrike.data.sources import methods
from restrike.data.sources.kinds import Kind, base_of, kind_of, length_of, members_of, per_class

LONG = 256  # members
_FEW = 8
_LARGE = 20_000  # values; a larger collection is read again only when its length or its ends change
_MOST_REMEMBERED = 4096
_HOLDERS = (Dataset, Sampler, DataLoader, torch.nn.Module, FunctionType)

# By id: what identifies the collection, and its `_starts`.
_remembered: dict[int, tuple[tuple[object, ...], list[int]]] = {}


def members_with_state(collection: object) -> Iterator[tuple[object, object]]:
    """Keys and members: those with a generator, counter, data set, sampler or layer, and their neighbours."""
    if starts := _starts(collection)[0]:
        members = _members(collection)
        keys = list(dict.keys(collection)) if isinstance(collection, dict) else range(len(members))
        for start in starts:
            yield from zip(keys[start : start + LONG], members[start : start + LONG], strict=False)


def holds_only_samples(collection: object) -> bool:
    """Of a short collection that may be large all the same, such as the frames of each video."""
    members = _members(collection)
    if len(members) < _FEW or Kind.PART in map(kind_of, set(map(type, members))):
        return False
    starts, is_large = _starts(collection)
    return is_large and not starts


def _starts(collection: object) -> tuple[list[int], bool]:
    """Where each run of members that holds something begins, and whether the collection is large."""
    identity, starts = _remembered.get(id(collection), (None, []))
    if identity == (now := _identity(collection)):
        return starts, True
    starts, size = _scan(collection)
    if size >= _LARGE:
        if len(_remembered) >= _MOST_REMEMBERED:
            del _remembered[next(iter(_remembered))]
        _remembered[id(collection)] = now, starts
    return starts, size >= _LARGE


def _members(collection: object) -> Sequence[object]:
    if _is_sequence(collection):
        return collection
    return list(dict.values(collection)) if isinstance(collection, dict) else members_of(collection)


def _is_sequence(collection: object) -> TypeGuard[Sequence[object]]:
    return type(collection) in (list, tuple)


def _identity(collection: object) -> tuple[object, ...]:
    """A list cannot be referred to weakly, and a strong reference would keep the samples alive."""
    members: Iterable[object]
    if isinstance(collection, dict):
        members = dict.values(collection)
    else:
        members = collection.flat if isinstance(collection, np.ndarray) else base_of(collection).__iter__(collection)
    last = collection[-1:] if _is_sequence(collection) else ()
    return type(collection), length_of(collection), *map(id, islice(members, 8)), *map(id, last)


def _scan(collection: object) -> tuple[list[int], int]:
    """Reads each run of members level by level. Also returns the number of values read."""
    members, seen, starts, size = _members(collection), {id(collection)}, [], 0
    for start in range(0, len(members), LONG):
        level, is_first = members[start : start + LONG], True
        while level:
            size += len(level)
            types = set(map(type, level))
            followed = set(filter(_is_followed, types))
            if not followed:
                break
            if not (is_first and types == {tuple}):  # rows, as a rule, and noting each would double the cost
                kept = list(compress(level, map(followed.__contains__, map(type, level))))
                by_id = dict(zip(map(id, kept), kept, strict=True))
                new = set(by_id).difference(seen)
                seen |= new
                level = list(map(by_id.__getitem__, new))
                if any(map(_holds_state, followed)) and any(map(_holds_state, set(map(type, level)))):
                    starts.append(start)
                    break
            level, is_first = gc.get_referents(*level), False
    return starts, size


@per_class
def _holds_state(cls: type) -> bool:
    if kind_of(cls) is Kind.GENERATOR or issubclass(cls, _HOLDERS) or hasattr(cls, "load_state_dict"):
        return True
    return not methods.is_installed(cls) and bool(methods.counters_of(cls))


@per_class
def _is_followed(cls: type) -> bool:
    return cls is FunctionType or (kind_of(cls) not in (Kind.LEAF, Kind.HIDDEN) and cls is not np.ndarray)
