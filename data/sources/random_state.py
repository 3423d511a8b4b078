"""The state of random generators: the three global ones as one (Python's, NumPy's, torch's CPU), and any object's."""

import hashlib
import pickle
import random
from collections.abc import Iterator
from typing import Any, TypedDict, TypeGuard

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator

Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random
_GLOBAL = (torch.default_generator, np.random.rand.__self__, random.getstate.__self__)  # type: ignore[attr-defined]
_BIT_GENERATORS = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}


class RandomState(TypedDict):
    python: tuple[object, ...]
    numpy: Any
    torch: torch.Tensor


def capture() -> RandomState:
    with get_bit_generator().lock:  # another thread may be drawing, and NumPy before 2.4 does not lock here
        numpy = np.random.get_state(legacy=False)
    return {"python": random.getstate(), "numpy": numpy, "torch": torch.get_rng_state()}


def restore(state: RandomState) -> None:
    random.setstate(state["python"])
    numpy = state["numpy"]
    if numpy["bit_generator"] == "MT19937":  # NumPy reads the key item by item, which is far quicker from a list
        numpy = {**numpy, "state": {**numpy["state"], "key": numpy["state"]["key"].tolist()}}
    with get_bit_generator().lock:
        np.random.set_state(numpy)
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
        self.state = state  # inside the `with` block, that of the code outside it

    @classmethod
    def seeded(cls, seed: int) -> "Stream":
        with fork_rng():
            seed_all(seed)
            return cls(capture())

    @classmethod
    def branched(cls, origin: RandomState, label: int) -> "Stream":
        """A stream decided by `origin` and `label` that repeats none of the origin's numbers."""
        with cls(origin):
            seed = mix(draw_seed(None), random.getrandbits(64), np.random.bytes(8), label)
        return cls.seeded(seed)

    def advance(self, iterator: Iterator[object]) -> object:
        """`next(iterator)` on this stream. Call it inside `fork_rng`, which puts the global generators back."""
        restore(self.state)
        try:
            return next(iterator)
        finally:
            self.state = capture()

    def _swap(self, *exception: object) -> None:
        other, self.state = self.state, capture()
        restore(other)

    __enter__ = __exit__ = _swap


class fork_rng:
    """Whatever is drawn inside `with fork_rng():` is taken back afterwards."""

    def __enter__(self) -> None:
        self._before = capture()

    def __exit__(self, *exception: object) -> None:
        restore(self._before)


def is_generator_type(cls: type) -> bool:
    return issubclass(cls, Generator) and not issubclass(cls, random.SystemRandom)


def is_generator(value: object) -> TypeGuard[Generator]:
    return is_generator_type(type(value))


def is_global(generator: object) -> bool:
    return any(generator is one for one in _GLOBAL)


def describe(generator: Generator) -> tuple[str, str]:
    """The arguments of `new_generator`."""
    if isinstance(generator, torch.Generator):
        return "torch", str(generator.device)
    if isinstance(generator, random.Random):
        return "python", ""
    state: Any = get_state(generator)
    return "Generator" if isinstance(generator, np.random.Generator) else "RandomState", state["bit_generator"]


def new_generator(kind: str, detail: str) -> Generator:
    if kind == "python":
        return random.Random()
    if kind == "torch":
        try:
            return torch.Generator(detail)
        except RuntimeError:  # this machine lacks the device
            return torch.Generator()
    bits = _BIT_GENERATORS.get(detail, np.random.PCG64)()
    return np.random.Generator(bits) if kind == "Generator" else np.random.RandomState(bits)


def state_key(generator: Generator) -> bytes:
    """Equal for generators in equal states."""
    state = get_state(generator)
    return state.numpy().tobytes() if isinstance(state, torch.Tensor) else pickle.dumps(_canonical(state))


def _canonical(state: object) -> object:
    # Text, since a pickle also records which strings are the same object.
    if isinstance(state, dict):
        return repr([_canonical(value) for value in state.values()])
    return state.tobytes().hex() if isinstance(state, np.ndarray) else state


def get_state(generator: Generator) -> object:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Generator, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def reseed(generator: Generator, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed % 2**32)
