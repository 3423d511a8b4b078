"""Notices an op or a reader that draws from generators which the pipeline does not seed.

The generators' states are compared before and after a batch. That says something only while the training loop waits
for the batch. Which step drew is then found by comparing them around each step, while no other is running.
"""

import contextlib
import random
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from restrike.data.assembly import BatchBuilder, Unfinished
from restrike.data.deferred import can_defer
from restrike.data.errors import ResumeWarning
from restrike.data.held import held_by, is_generator
from restrike.data.loading import Loaded, Loader, Result
from restrike.data.parts import is_built_in, parts_of
from restrike.data.prefetch import Prefetcher
from restrike.data.readers.dataset_reader import DatasetReader
from restrike.data.schedule import BatchRows, Position, Schedule
from restrike.data.seeding import Seeder, isolated
from restrike.data.values import as_numpy

# A process in which other threads keep drawing is not watched for ever.
_MAX_WATCHED_BATCHES = 16
_LEAST_QUIET_SECONDS, _MOST_QUIET_SECONDS = 0.02, 0.25


class DrawWatch:
    """Gets a loader's batches, and watches the steps that run the user's code until one is seen to draw."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._steps = {step: code for step, code in loader.steps.items() if any(map(_may_draw, parts_of([code])))}
        self._held = {
            f"the generator {path.lstrip('.')} of {'the reader' if step is None else f'ops[{step}]'}": value
            for step, code in self._steps.items()
            for path, value in held_by(code)
            if is_generator(value)
        }
        self._drawn: dict[int | None, str] = {}
        self._batches_left = _MAX_WATCHED_BATCHES if self._steps else 0
        self._has_moved = False

    def load_alone(self, rows: BatchRows) -> Loaded:
        """Loads a batch in a thread beside which no other loads or trains."""
        if not self._is_active():
            # Saving the global generators once for all rows is quicker.
            with isolated() if self._loader.uses_global_generators and not self._steps else contextlib.nullcontext():
                return BatchBuilder(self._loader, rows).load_all()
        before = self._states()
        # The first batch is watched step by step at once, so that it need not be loaded again.
        by_step = self._has_moved or self._batches_left == _MAX_WATCHED_BATCHES
        with self._step_by_step() if by_step else contextlib.nullcontext(self._loader) as loader:
            batch = BatchBuilder(loader, rows).load_all()
        self._has_moved |= bool(self._moved_since(before))
        return batch

    def take_from(self, threads: Prefetcher, schedule: Schedule, position: Position, *, cross_epochs: bool) -> Loaded:
        """If the threads have drawn, it loads rows of this batch again, which is not consumed yet."""
        before = self._states() if self._is_active() else {}
        batch = threads.take(position, cross_epochs=cross_epochs)
        if before and self._moved_since(before):
            threads.wait_until_idle()
            with self._step_by_step() as loader:
                if not self._others_draw(0):
                    self._load_unseen(BatchBuilder(loader, schedule.rows_at(position)))
        return batch.finish() if isinstance(batch, Unfinished) else batch

    def _is_active(self) -> bool:
        # `peek_async` loads a batch while the training loop goes on.
        return self._batches_left > 0 and threading.current_thread().name != "restrike-peek"

    @contextlib.contextmanager
    def _step_by_step(self) -> Iterator[Loader]:
        self._drawn, start = {}, time.monotonic()
        self._batches_left -= 1
        yield self._loader.wrapped(self._watched)
        if not self._drawn or self._others_draw(time.monotonic() - start):
            return
        self._batches_left = 0
        for step, generator in self._drawn.items():
            cure = (
                "Read it with readers.dataset(..., seeded=True), or move its random steps into ops.Transform(...)"
                if step is None
                else "Wrap it in ops.Transform(...), or draw from the `rng` that it is given"
            )
            self._loader.warn_once(
                f"{self._loader.name_step(step)} draws from {generator}, which the pipeline does not seed. So its "
                f"samples may differ from run to run, after a resume, and on other threads, workers or ranks. {cure}.",
                ResumeWarning,
            )

    def _watched(self, step: int | None, function: Callable[..., Result]) -> Callable[..., Result]:
        if step not in self._steps:
            return function

        def watched(*arguments: object) -> Result:
            before, modules = self._states(), len(sys.modules)
            result = function(*arguments)
            # Some modules draw while they are imported.
            if (moved := self._moved_since(before)) and len(sys.modules) == modules:
                self._drawn.setdefault(step, moved[0])
            return result

        # The loader names an op in its errors, and asks it whether it moves targets.
        watched.__name__ = getattr(function, "__name__", type(function).__name__)
        vars(watched)["moves_targets"] = getattr(function, "moves_targets", False)
        return watched

    def _load_unseen(self, builder: BatchBuilder) -> None:
        """Loads rows until a step draws, and takes the draws back."""
        states = [(put, get()) for get, put in map(_accessors, self._generators().values())]
        try:
            for group in builder.groups:
                with contextlib.suppress(Exception):  # The batch itself has loaded.
                    builder.load(group)
                if self._drawn:
                    return
        finally:
            for put, state in states:
                put(state)

    def _others_draw(self, seconds: float) -> bool:
        """Whether the generators move even while nothing is loaded."""
        if threading.active_count() == 1:
            return False
        before = self._states()
        time.sleep(min(max(seconds, _LEAST_QUIET_SECONDS), _MOST_QUIET_SECONDS))
        return bool(self._moved_since(before))

    def _generators(self) -> dict[str, object]:
        generators = {"Python's global generator": random, "NumPy's global generator": np.random, **self._held}
        default = getattr(sys.modules.get("torch"), "default_generator", None)
        return generators if default is None else {"torch's global generator": default, **generators}

    def _states(self) -> dict[str, object]:
        return {name: _comparable(_accessors(generator)[0]()) for name, generator in self._generators().items()}

    def _moved_since(self, before: dict[str, object]) -> list[str]:
        return [name for name, state in self._states().items() if before.get(name, state) != state]


def _may_draw(part: object) -> bool:
    """Whether an op or a reader itself runs code of the user's that is not seeded."""
    if isinstance(getattr(part, "seeder", None), Seeder):
        return False
    # To watch an op that defers its work would round the pixels differently.
    return isinstance(part, DatasetReader) or not (is_built_in(part) or can_defer(part))


def _accessors(generator: Any) -> tuple[Callable[[], object], Callable[..., object]]:
    """How to get and set its state. `sources.random_state` would import torch."""
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return lambda: bits.state, lambda state: setattr(bits, "state", state)
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return lambda: generator.get_state(legacy=False), generator.set_state
    if hasattr(generator, "getstate"):
        return generator.getstate, generator.setstate
    return generator.get_state, generator.set_state


def _comparable(state: object) -> object:
    if isinstance(state, dict):
        return [_comparable(value) for value in state.values()]
    return array.tobytes() if isinstance(array := as_numpy(state), np.ndarray) else state
