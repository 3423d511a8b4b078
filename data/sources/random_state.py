"""The process's three global generators, handled as one: Python's, NumPy's and torch's on the CPU."""

import ctypes
import functools
import hashlib
import random
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator

RandomState = dict[str, Any]
_TWISTER_BYTES = 624 * 4 + 4  # NumPy's `mt19937_state`: the words, and a place among them


def capture() -> RandomState:
    return {"python": random.getstate(), "numpy": np.random.get_state(legacy=False), "torch": torch.get_rng_state()}


def restore(state: RandomState) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])


def seed_all(seed: int) -> None:
    # All three are Mersenne Twisters, so one seed for all could make them draw the same numbers.
    random.seed(mix(seed, "python"))
    np.random.seed(mix(seed, "numpy") % 2**32)
    torch.default_generator.manual_seed(mix(seed, "torch"))


def mix(*parts: int | str | bytes) -> int:
    """A 63-bit seed that depends on every part."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


def draw_seed(generator: torch.Generator | None) -> int:
    """Draw a seed as torch's own loaders and samplers do."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())


class Stream:
    """Inside `with stream:` the global generators draw from this stream; outside it they are left as they were."""

    def __init__(self, state: RandomState) -> None:
        self._python, self._numpy, self._torch = state["python"], state["numpy"], state["torch"]

    @classmethod
    def seeded(cls, seed: int) -> "Stream":
        stream = cls(capture())
        with stream:
            seed_all(seed)
        return stream

    @classmethod
    def branched(cls, origin: RandomState, label: int) -> "Stream":
        """A stream decided by `origin` and `label` that repeats none of the origin's numbers."""
        with cls(origin):
            seed = mix(draw_seed(None), random.getrandbits(64), np.random.bytes(8), label)
        return cls.seeded(seed)

    @property
    def state(self) -> RandomState:
        with self:
            return capture()

    def __enter__(self) -> None:
        self._trade()

    def __exit__(self, *exception: object) -> None:
        self._trade()

    def _trade(self) -> None:
        python, numpy, torch_state = random.getstate(), _numpy_state(), torch.default_generator.get_state()
        random.setstate(self._python)
        _set_numpy_state(self._numpy)
        torch.default_generator.set_state(self._torch)
        self._python, self._numpy, self._torch = python, numpy, torch_state


def _numpy_state() -> bytes | dict[str, Any]:
    """NumPy's `get_state` takes as long as loading a small batch. Its generator's own bytes are all that it needs."""
    memory = _twister_memory(get_bit_generator())
    if memory is None:
        return np.random.get_state(legacy=False)
    words = memory.raw
    # Normals come in pairs. One that costs no random word was the spare, which is state too.
    normal = np.random.standard_normal()
    if memory.raw == words:
        return {**np.random.get_state(legacy=False), "has_gauss": 1, "gauss": normal}
    np.random.standard_normal()
    return words


def _set_numpy_state(state: bytes | dict[str, Any]) -> None:
    """Only right after `_numpy_state`, which leaves no spare normal."""
    if isinstance(state, bytes):
        _twister_memory(get_bit_generator()).raw = state
    else:
        np.random.set_state(state)


@functools.lru_cache(maxsize=1)  # which also keeps the generator, and so its memory, alive
def _twister_memory(generator: np.random.BitGenerator) -> Any:
    if type(generator) is not np.random.MT19937:
        return None
    return (ctypes.c_char * _TWISTER_BYTES).from_address(generator.ctypes.state_address)
