"""Whether a recipe goes to worker processes when the user has not said."""

import os
import sys
from collections.abc import Iterable, Iterator

from restrike.data.readers.array_reader import ArrayReader
from restrike.data.readers.dataset_reader import DatasetReader

# Starting a worker takes about this much CPU time: with NumPy and OpenCV, and with a library such as torch as well.
_START_SECONDS, _START_SECONDS_WITH_LIBRARIES = 0.5, 2.0


def parts_of(values: Iterable[object]) -> Iterator[object]:
    """Readers and ops, and those that the built-in ones wrap."""
    for value in values:
        yield value
        if _is_built_in(value):
            yield from parts_of([*getattr(value, "readers", ()), *getattr(value, "ops", ())])


def users_parts(parts: Iterable[object]) -> list[object]:
    """Those that run the user's code or show the user's memory, and so may change or have side effects."""
    return [
        part
        for part in parts
        if not _is_built_in(part) or isinstance(part, ArrayReader | DatasetReader) or _preference(part)
    ]


def seconds_before_workers(parts: list[object]) -> float | None:
    """The CPU time that loading must have used before workers are worth starting. None if they never are."""
    preferences = [_preference(part) for part in parts]
    if False in preferences:
        return None
    if True in preferences:
        return _START_SECONDS_WITH_LIBRARIES
    return None if users_parts(parts) else _START_SECONDS


def obstacle() -> str | None:
    """Why this process can have no workers."""
    if sys.platform != "linux" or not hasattr(os, "memfd_create"):
        return "workers need Linux, and a Python with os.memfd_create"
    if not sys.executable or getattr(sys, "frozen", False):
        return "this program has no Python interpreter to start"
    return None


def _preference(part: object) -> bool | None:
    preference = getattr(part, "prefers_processes", None)
    return preference if isinstance(preference, bool) else None


def _is_built_in(part: object) -> bool:
    return type(part).__module__.startswith("restrike.data.")
