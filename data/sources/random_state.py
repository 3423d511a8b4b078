"""The process's three global generators, handled as one: Python's, NumPy's and torch's on the CPU."""

import hashlib
import random
from typing import Any

import numpy as np
import torch

RandomState = dict[str, Any]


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
        self.state = state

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

    def __enter__(self) -> None:
        self._outer = capture()
        restore(self.state)

    def __exit__(self, *exception: object) -> None:
        self.state = capture()
        restore(self._outer)
