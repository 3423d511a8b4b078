"""The bytes in which Python's and NumPy's global generators keep their state.

Their `getstate` and `setstate` together take as long as loading a small batch; copying these bytes takes a hundredth
of that. torch's generator is not here: other threads draw from it under a lock that Python cannot take.
"""

import ctypes
import functools
import random
import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.random.mtrand import _rand as NUMPY_GLOBAL

PYTHON_GLOBAL: Any = random._inst


class GeneratorMemory(NamedTuple):
    """Each is read and written through its `raw`."""

    python: Any
    numpy: Any
    numpy_spare: Any  # normals come in pairs, and the second is kept for the next call


@functools.lru_cache(maxsize=1)  # which also keeps the generator, and so its memory, alive
def global_memory(twister: np.random.BitGenerator) -> GeneratorMemory | None:
    """For NumPy's present bit generator. None unless a trial shows each piece to be laid out as expected."""
    if type(twister) is not np.random.MT19937:
        return None
    places = {PYTHON_GLOBAL: _python_place(), twister: _numpy_place(), NUMPY_GLOBAL: _numpy_spare_place()}
    windows = [(ctypes.c_char * len(at)).from_address(id(owner) + at.start) for owner, at in places.items() if at]
    return GeneratorMemory(*windows) if len(windows) == len(places) else None


def _python_place() -> range | None:
    trial = random.Random(0)
    *words, place = trial.getstate()[1]
    return _find(struct.pack("i624I", place, *words), trial)


def _numpy_place() -> range | None:
    trial = np.random.MT19937(0)
    state = trial.state["state"]
    return _find(struct.pack("624Ii", *state["key"], state["pos"]), trial)


def _numpy_spare_place() -> range | None:
    trial = np.random.RandomState(0)
    trial.standard_normal()
    return _find(struct.pack("id", True, trial.get_state(legacy=False)["gauss"]), trial)


def _find(expected: bytes, owner: object) -> range | None:
    """Where the bytes lie in an object's own struct. Nothing beyond that is read."""
    start = ctypes.string_at(id(owner), type(owner).__basicsize__).find(expected)
    return range(start, start + len(expected)) if start >= 0 else None
