"""All the generators of a run: the global ones, the device's, and those that the user's objects keep."""

from collections.abc import Iterator

from restrike.accelerators import Accelerator, CPUAccelerator, GPUAccelerator
from restrike.compat.lightning import pl
from restrike.data.sources import random_state
from restrike.data.sources.parts import parts_of
from restrike.state.component import Component
from restrike.state.fit_state import FitState
from restrike.state.schema import Randomness


class RNG(Component[Randomness]):
    def state_dict(self) -> Randomness:
        return capture_randomness(self.trainer)

    def load_state_dict(self, state: Randomness) -> None:
        restore_randomness(self.trainer, state)

    def reshard(self, states: list[Randomness]) -> Randomness:
        state = super().reshard(states)
        if self.inherited(states):
            return state
        # A new rank must not repeat the draws of the one that it copies.
        stream = random_state.Stream.branched(state["host"], self.trainer.global_rank)
        return Randomness(host=stream.state, device=None, owned=state["owned"])


class StartHookRNG(Component[dict[str, Randomness]]):
    """The random state before each start hook. A resume calls those hooks again, and they must draw the same."""

    def __init__(self, fit: FitState) -> None:
        super().__init__(fit)
        self._before: dict[str, Randomness] = {}

    def record(self, hook: str) -> None:
        self._before[hook] = capture_randomness(self.trainer)

    def rewind(self, hook: str) -> None:
        if hook in self._before:
            restore_randomness(self.trainer, self._before[hook])

    def state_dict(self) -> dict[str, Randomness]:
        return dict(self._before)

    def load_state_dict(self, state: dict[str, Randomness]) -> None:
        self._before = dict(state)


def capture_randomness(trainer: pl.Trainer) -> Randomness:
    device = _accelerator_of(trainer).get_random_state(trainer.strategy.root_device)
    owned = {path: random_state.get_state(generator) for path, generator in _owned_generators(trainer)}
    return Randomness(host=random_state.capture(), device=device, owned=owned)


def restore_randomness(trainer: pl.Trainer, state: Randomness) -> None:
    random_state.restore(state["host"])
    if state["device"] is not None:
        _accelerator_of(trainer).set_random_state(state["device"], trainer.strategy.root_device)
    for path, generator in _owned_generators(trainer):
        if path in state["owned"]:
            random_state.set_state(generator, state["owned"][path])


def _owned_generators(trainer: pl.Trainer) -> Iterator[tuple[str, random_state.Generator]]:
    owners = {"module": trainer.lightning_module, "datamodule": getattr(trainer, "datamodule", None)}
    # Private attributes lead into the network and back to the trainer.
    members = {
        f"{role}.{name}": value
        for role, owner in owners.items()
        for name, value in getattr(owner, "__dict__", {}).items()
        if random_state.is_generator(value) or not (name.startswith("_") or name == "trainer")
    }
    yield from ((path, value) for path, value in members.items() if random_state.is_generator(value))
    for part in parts_of([members, trainer.train_dataloader]):
        for name, value in vars(part.owner).items():
            if random_state.is_generator(value):
                yield f"{part.path}.{name} {type(value).__module__}", value


def _accelerator_of(trainer: pl.Trainer) -> Accelerator:
    """The trainer's accelerator or, if the user passed one of Lightning's, ours for the same device."""
    if isinstance(trainer.accelerator, Accelerator):
        return trainer.accelerator
    return GPUAccelerator() if trainer.strategy.root_device.type == "cuda" else CPUAccelerator()
