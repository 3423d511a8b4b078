"""Compares one rank's records of two runs."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import pairwise, zip_longest

from restrike.comparison import ABSENT, unequal_members
from restrike.testing.run import Attribute, Event, Record, Snapshot, Stop

_ABSENT = "not there"
_DATA = ("data", "datamodule")
_CACHE = re.compile("cache|memo(?!ry)", re.IGNORECASE)
# In a brief run a replay buffer looks like a history, and a best score like a temporary, so their names decide.
_REPLAY = re.compile("replay|buffer|queue|bank|memory$", re.IGNORECASE)
_BEST = re.compile(r"best\w*$", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Difference:
    """A difference in what two runs did."""

    where: str
    name: str
    expected: str
    found: str
    is_logged: bool = False


@dataclass(frozen=True, kw_only=True)
class Mismatch:
    """An attribute that differs between two runs."""

    name: str
    expected: Attribute
    found: str
    changes: bool  # it changes during the unbroken run; if not, it was built differently
    lasts: bool  # it still differs at the end of the run
    grows: bool  # it only gets longer, as a cache or a history does

    @property
    def looks_like_cache(self) -> bool:
        return (self.grows and not _REPLAY.search(self.name)) or bool(_CACHE.search(self.name))

    @property
    def is_state(self) -> bool:
        """Whether it could change a longer run. A data set's state is left out, since it would show in the batches."""
        harmless = self.looks_like_cache or self.expected.kind == "other" or self.expected.role == "data"
        return self.changes and (self.lasts or bool(_BEST.search(self.name))) and not harmless


def differences(expected: list[Event], found: list[Event]) -> Iterator[Difference]:
    """Every difference between two runs' events, the earliest first."""
    for one, other in zip_longest(expected, found):
        if one is None or other is None or one.where != other.where:
            places = [event.where if event else "the end of the run" for event in (one, other)]
            yield Difference(where=places[0], name="what comes next", expected=places[0], found=places[1])
            return
        for is_logged, left, right in ((False, one.values, other.values), (True, one.logged, other.logged)):
            for (name,), *values in unequal_members(left, right):
                texts = [_ABSENT if value is ABSENT else str(value) for value in values]
                yield Difference(where=one.where, name=name, expected=texts[0], found=texts[1], is_logged=is_logged)


def mismatches(unbroken: Record, other: Record, ignore: Collection[str], stop: Stop | None = None) -> list[Mismatch]:
    """The attributes that `other` began with, against those that the unbroken run had at that point."""
    expected = unbroken.after_stop.get(stop.where, {}) if stop else unbroken.first
    later = [*unbroken.after_stop.values(), unbroken.last]
    return [
        Mismatch(
            name=name,
            expected=attribute,
            found=_get(other.first, name).text,
            changes=any(_get(one, name).text != _get(unbroken.first, name).text for one in later),
            lasts=_get(unbroken.last, name).text != _get(other.last, name).text,
            grows=_only_grows(name, unbroken.first, later),
        )
        for name, attribute in expected.items()
        if other.first and attribute.text != _get(other.first, name).text and not is_among(name, ignore)
    ]


def likeliest_first(lost: list[Mismatch], difference: Difference | None) -> list[Mismatch]:
    """Leaves out what looks like a cache or a history, unless there is nothing else."""
    in_batch = difference is not None and not difference.is_logged and difference.name.startswith("batch")
    near = [one for one in lost if (one.expected.role in _DATA) == in_batch]
    ordered = [*near, *(one for one in lost if (one.expected.role in _DATA) != in_batch)]
    likely = [one for one in ordered if not one.looks_like_cache]
    return ordered if near and all(one.looks_like_cache for one in near) else likely or ordered


def unstable_attributes(unbroken: Record, repeated: Record) -> set[str]:
    """Those that differ even between unbroken runs, such as clocks and process ids. Generators never count."""
    pairs = [(unbroken.first, repeated.first), (unbroken.last, repeated.last)]
    return {
        name
        for one, other in pairs
        for name, attribute in one.items()
        if attribute.text != _get(other, name).text and attribute.kind != "generator"
    }


def is_among(name: str, names: Collection[str]) -> bool:
    """Whether `names` has this name, or that of an object or container that holds it."""
    return any(name == one or name.startswith((f"{one}.", f"{one}[")) for one in names)


def _only_grows(name: str, first: Snapshot, later: list[Snapshot]) -> bool:
    """Whether it changes only when its size does. A lazily built average of the weights does not count."""
    return any(_get(one, name).size != _get(first, name).size for one in later) and not any(
        _get(one, name).size == _get(after, name).size and _get(one, name).text != _get(after, name).text
        for one, after in pairwise(later)
    )


def _get(snapshot: Snapshot, name: str) -> Attribute:
    return snapshot.get(name) or Attribute(text=_ABSENT, kind="other", role="global", size=0)
