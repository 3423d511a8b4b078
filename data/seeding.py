"""Runs code that draws from generators other than `rng`: seeded, and unseen by the code around it.

The global generators belong to the whole process. So this happens only in a worker process, or in the thread that
asked for the batch, which draws nothing else meanwhile.
"""

import contextlib
import random
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from restrike.data.held import comes_from, held_by, is_generator
from restrike.data.threads import in_loading_thread

#: While a pipeline reads a sample, the seed that a reader with a `Seeder` uses.
reading_seed: ContextVar[int | None] = ContextVar("reading_seed", default=None)

_lock = threading.RLock()
_isolated: ContextVar[bool] = ContextVar("isolated", default=False)


class Seeder:
    """Seeds the global generators, and those that `target` holds. A pipeline that holds one does not use threads."""

    def __init__(self, target: object) -> None:
        self._target = target
        self._held: list[tuple[str, Any]] | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return Seeder, (self._target,)  # Another process has its own copies of a module's globals.

    @contextlib.contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Afterwards the generators are as they were, or they will be when an `isolated` around this ends."""
        from restrike.data.sources import random_state  # Here, because it imports torch.

        with contextlib.nullcontext() if _isolated.get() else isolated():
            if self._held is None:
                self._held = self._search()
            before = []
            random_state.seed_all(seed)
            for name, held in self._held:
                own = random_state.mix(seed, name)
                if _is_albumentations(held):
                    held.set_random_state(np.random.default_rng(own), random.Random(own))
                else:
                    before.append((held, random_state.get_state(held)))
                    random_state.reseed(held, own)
            try:
                yield
            finally:
                for held, state in before:
                    random_state.set_state(held, state)

    def _search(self) -> list[tuple[str, Any]]:
        """Generators that were seeded alike get one name: that is how an image and its mask are kept in step."""
        from restrike.data.sources.random_state import state_key

        names: dict[object, str] = {}
        found = []
        for path, value in held_by(self._target, _is_albumentations):
            if is_generator(value):
                found.append((names.setdefault(state_key(value), path), value))
            elif _is_albumentations(value):
                found.append((path if getattr(value, "seed", None) is None else f"seed {value.seed}", value))
        return found


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Takes back whatever is done to the global generators inside it."""
    if in_loading_thread():
        raise RuntimeError(
            "it seeds the global generators, which a loading thread shares with the training loop, and the pipeline "
            "did not find it among its ops and readers. List it there, or pass num_threads=0."
        )
    import torch

    from restrike.data.sources.random_state import fork_rng

    with _lock, fork_rng():
        # As in a worker process, because the rounding of a sum depends on the number of threads.
        if (threads := torch.get_num_threads()) > 1:
            torch.set_num_threads(1)
        token = _isolated.set(True)
        try:
            yield
        finally:
            _isolated.reset(token)
            if threads > 1:
                torch.set_num_threads(threads)


def holds_seeder(root: object) -> bool:
    return any(type(value) is Seeder for _, value in held_by(root))


def seed_from(rng: np.random.Generator) -> int:
    return int(rng.bit_generator.random_raw())


def _is_albumentations(value: object) -> bool:
    return hasattr(type(value), "set_random_state") and comes_from(value, "albumentations")
