"""The process's three global generators, handled as one: Python's, NumPy's and torch's on the CPU."""

import hashlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator

from restrike.data.sources.generator_memory import PYTHON_GLOBAL, global_memory

RandomState = dict[str, Any]
_Held = RandomState | tuple[bytes, float | None, bytes, bytes, torch.Tensor]
_TORCH_GLOBAL = torch.default_generator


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

    def __init__(self, state: _Held) -> None:
        self._idle = state  # whichever side is not in the generators now

    @classmethod
    def seeded(cls, seed: int) -> "Stream":
        stream = cls(_read())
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

    def copy(self) -> "Stream":
        return Stream(self._idle)

    def next_of(self, iterator: Iterator[Any]) -> Any:
        """Only inside `fork_rng`, which does the other half of the switch."""
        _write(self._idle)
        try:
            return next(iterator)
        finally:
            self._idle = _read()

    def _trade(self, *exception: object) -> None:
        idle, self._idle = self._idle, _read()
        _write(idle)

    __enter__ = __exit__ = _trade


class fork_rng:
    """Whatever is drawn inside `with fork_rng():` is taken back afterwards."""

    def __enter__(self) -> None:
        self._before = _read()

    def __exit__(self, *exception: object) -> None:
        _write(self._before)


def _read() -> _Held:
    """As `capture`, but fast enough for every batch, and of use only in this process."""
    twister = get_bit_generator()
    if (memory := global_memory(twister)) is None:
        return capture()
    python, numpy, spare = memory
    with twister.lock:
        return python.raw, PYTHON_GLOBAL.gauss_next, numpy.raw, spare.raw, _TORCH_GLOBAL.get_state()


def _write(state: _Held) -> None:
    if isinstance(state, dict):
        return restore(state)
    twister = get_bit_generator()
    if (memory := global_memory(twister)) is None:
        raise RuntimeError("NumPy's bit generator was replaced during an epoch. Call set_bit_generator before fit.")
    python, numpy, spare = memory
    with twister.lock:
        python.raw, PYTHON_GLOBAL.gauss_next, numpy.raw, spare.raw, torch_state = state
    _TORCH_GLOBAL.set_state(torch_state)
