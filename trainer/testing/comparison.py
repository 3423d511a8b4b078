"""Compares one rank's records of two runs."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import pairwise, zip_longest

from restrike.comparison import ABSENT, unequal_members
from restrike.testing.records import Attribute, Moment, Record, Snapshot, Stop

_ABSENT = "not there"
_DATA = ("data", "datamodule")
_CACHE = re.compile("cache|memo(?!ry)", re.IGNORECASE)
# A brief run cannot tell these from a history, or from a value that is always overwritten. Their names can.
_REPLAY = re.compile("replay|buffer|queue|bank|memory$", re.IGNORECASE)
_BEST = re.compile(r"best\w*$", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Difference:
    """In what the runs did."""

    where: str
    name: str
    expected: str
    found: str
    is_logged: bool = False


@dataclass(frozen=True, kw_only=True)
class Mismatch:
    """In what the runs kept."""

    name: str
    expected: Attribute
    found: str
    changes: bool  # in the course of the unbroken run; if not, it was built differently
    lasts: bool  # until the end of the run
    grows: bool  # as a cache or a history does, and is never updated in place

    @property
    def looks_like_cache(self) -> bool:
        return (self.grows and not _REPLAY.search(self.name)) or bool(_CACHE.search(self.name))

    @property
    def is_state(self) -> bool:
        """Whether it could steer a longer run. What data sets keep shows in the batches at once, if it matters."""
        harmless = self.looks_like_cache or self.expected.kind == "other" or self.expected.home == "data"
        return self.changes and (self.lasts or bool(_BEST.search(self.name))) and not harmless


def differences(expected: list[Moment], found: list[Moment]) -> Iterator[Difference]:
    """In the order in which they came about."""
    for one, other in zip_longest(expected, found):
        if one is None or other is None or one.where != other.where:
            places = [moment.where if moment else "the end of the run" for moment in (one, other)]
            yield Difference(where=places[0], name="what comes next", expected=places[0], found=places[1])
            return
        for is_logged, left, right in ((False, one.values, other.values), (True, one.logged, other.logged)):
            for (name,), *values in unequal_members(left, right):
                texts = [_ABSENT if value is ABSENT else str(value) for value in values]
                yield Difference(where=one.where, name=name, expected=texts[0], found=texts[1], is_logged=is_logged)


def mismatches(unbroken: Record, other: Record, stop: Stop | None = None) -> list[Mismatch]:
    """The attributes that `other` began with, against those that the unbroken run had at that point."""
    expected = unbroken.after_stop.get(stop.where, {}) if stop else unbroken.first
    later = [*unbroken.after_stop.values(), unbroken.last]
    return [
        Mismatch(
            name=name,
            expected=attribute,
            found=_text(other.first, name),
            changes=any(_text(one, name) != _text(unbroken.first, name) for one in later),
            lasts=_text(unbroken.last, name) != _text(other.last, name),
            grows=_only_grows(name, unbroken.first, later),
        )
        for name, attribute in expected.items()
        if other.first and attribute.text != _text(other.first, name)
    ]


def likeliest_first(lost: list[Mismatch], difference: Difference | None) -> list[Mismatch]:
    """Leaves out what looks like a cache or a history, unless there is nothing else."""
    in_batch = difference is not None and not difference.is_logged and difference.name.startswith("batch")
    near = [one for one in lost if (one.expected.home in _DATA) == in_batch]
    ordered = [*near, *(one for one in lost if (one.expected.home in _DATA) != in_batch)]
    likely = [one for one in ordered if not one.looks_like_cache]
    return ordered if near and all(one.looks_like_cache for one in near) else likely or ordered


def unsteady_attributes(unbroken: Record, repeated: Record) -> set[str]:
    """Clocks, process ids and temporary paths. A generator is none of these, even when it has no seed."""
    pairs = [(unbroken.first, repeated.first), (unbroken.last, repeated.last)]
    return {
        name
        for one, other in pairs
        for name, attribute in one.items()
        if attribute.text != _text(other, name) and attribute.kind != "generator"
    }


def is_among(name: str, names: Collection[str]) -> bool:
    """Itself, or something that holds it."""
    return any(name == one or name.startswith((f"{one}.", f"{one}[")) for one in names)


def _only_grows(name: str, first: Snapshot, later: list[Snapshot]) -> bool:
    """An average of the weights that is filled on first use gets longer too, but then changes at the same size."""
    return any(_size(one, name) != _size(first, name) for one in later) and not any(
        _size(one, name) == _size(after, name) and _text(one, name) != _text(after, name)
        for one, after in pairwise(later)
    )


def _text(snapshot: Snapshot, name: str) -> str:
    return snapshot[name].text if name in snapshot else _ABSENT


def _size(snapshot: Snapshot, name: str) -> int:
    return snapshot[name].size if name in snapshot else 0
