"""Notices an op or a reader that draws from generators which the pipeline does not seed.

The generators' states are compared before and after a batch. That says something only while the training loop waits
for the batch. Which step drew is then found by comparing them around each step, while no other is running.
"""

import random
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from restrike.data.deferred import can_defer
from restrike.data.held import held_by, is_generator
from restrike.data.readers.dataset_reader import DatasetReader
from restrike.data.seeding import Seeder

#: The place of an op, or None for the reader.
Step = int | None
Stamp = dict[str, object]

# A process in which other threads keep drawing is not watched for ever.
_MAX_SUSPECT_BATCHES = 16
_LEAST_QUIET_SECONDS, _MOST_QUIET_SECONDS = 0.02, 0.25


class DrawWatch:
    """Watches `steps`, until it has found one that draws."""

    def __init__(self, steps: Mapping[Step, object]) -> None:
        self.steps = steps
        # The first batch is watched step by step at once, so that it need not be loaded again.
        self.suspicious, self.has_moved = True, False
        self._held = {
            f"the generator {path.lstrip('.')} of {'the reader' if step is None else f'ops[{step}]'}": value
            for step, root in steps.items()
            for path, value in held_by(root)
            if is_generator(value)
        }
        self._drawn: dict[Step, str] = {}
        self._batches_left = _MAX_SUSPECT_BATCHES

    @property
    def active(self) -> bool:
        # `peek_async` loads a batch while the training loop goes on.
        return self._batches_left > 0 and threading.current_thread().name != "restrike-peek"

    @property
    def found(self) -> bool:
        return bool(self._drawn)

    def stamp(self) -> Stamp:
        generators = {"Python's global generator": random, "NumPy's global generator": np.random, **self._held}
        if (default := getattr(sys.modules.get("torch"), "default_generator", None)) is not None:
            generators["torch's global generator"] = default
        return {name: _state(generator) for name, generator in generators.items()}

    def moved_since(self, before: Stamp) -> list[str]:
        return [name for name, state in self.stamp().items() if before.get(name, state) != state]

    def around(self, step: Step, function: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*arguments: object) -> object:
            before, modules = self.stamp(), len(sys.modules)
            result = function(*arguments)
            # Some modules draw while they are imported.
            if (moved := self.moved_since(before)) and len(sys.modules) == modules:
                self._drawn.setdefault(step, moved[0])
            return result

        if step not in self.steps:
            return function
        # The loader names an op in its errors, and asks it whether it moves targets.
        name, moves = getattr(function, "__name__", type(function).__name__), getattr(function, "moves_targets", False)
        watched.__name__, vars(watched)["moves_targets"] = name, moves
        return watched

    def others_draw(self, seconds: float) -> bool:
        """Whether the generators move even while nothing is loaded."""
        if threading.active_count() == 1:
            return False
        before = self.stamp()
        time.sleep(min(max(seconds, _LEAST_QUIET_SECONDS), _MOST_QUIET_SECONDS))
        return bool(self.moved_since(before))

    def conclude(self, seconds: float) -> dict[Step, str]:
        """After `seconds` of watching step by step: the steps that drew, and from what."""
        drawn, self._drawn = self._drawn, {}
        if drawn and self.others_draw(seconds):
            drawn = {}
        self._batches_left = 0 if drawn else self._batches_left - 1
        return drawn

    def call_unseen(self, function: Callable[[], object]) -> None:
        """Calls `function`, and takes back its draws."""
        default = getattr(sys.modules.get("torch"), "default_generator", None)
        generators = [random, np.random, *self._held.values(), *([] if default is None else [default])]
        states = [_accessors(generator)[0]() for generator in generators]
        try:
            function()
        finally:
            for generator, state in zip(generators, states, strict=True):
                _accessors(generator)[1](state)


def may_draw(step: object) -> bool:
    """Whether an op or a reader runs code of the user's that is not seeded."""
    if isinstance(getattr(step, "seeder", None), Seeder):
        return False
    is_ours = type(step).__module__.startswith("restrike.data.")
    # To watch an op that defers its work would round the pixels differently.
    if isinstance(step, DatasetReader) or not (is_ours or can_defer(step)):
        return True
    return any(map(may_draw, (*getattr(step, "readers", ()), *getattr(step, "ops", ()))))


def warning(name: str, step: Step, generator: str) -> str:
    cure = (
        "Read it with readers.dataset(..., seeded=True), or move its random steps into ops.Transform(...)"
        if step is None
        else "Wrap it in ops.Transform(...), or draw from the `rng` that it is given"
    )
    return (
        f"{name} draws from {generator}, which the pipeline does not seed. So its samples may differ from run to run, "
        f"after a resume, and on another number of threads, workers or ranks. {cure}."
    )


def _accessors(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return lambda: bits.state, lambda state: setattr(bits, "state", state)
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return lambda: generator.get_state(legacy=False), generator.set_state
    if hasattr(generator, "getstate"):
        return generator.getstate, generator.setstate
    return generator.get_state, generator.set_state


def _state(generator: object) -> object:
    return _comparable(_accessors(generator)[0]())


def _comparable(state: Any) -> object:
    if isinstance(state, dict):
        return [_comparable(value) for value in state.values()]
    if hasattr(state, "shape"):
        return (state if isinstance(state, np.ndarray) else state.numpy()).tobytes()
    return state
