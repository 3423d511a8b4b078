"""All the generators of a run: the global ones, the device's, and those that the user's objects keep."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypedDict

import torch

from restrike.accelerators.selection import accelerator_of
from restrike.compat.lightning import pl
from restrike.data.sources import generators, random_state
from restrike.data.sources.parts import parts_of


class GlobalState(TypedDict):
    host: random_state.RandomState
    device: torch.Tensor | None


class Randomness(GlobalState):
    owned: dict[str, object]  # by the generator's path in the module, the data module or the training loader


class LoaderRequest(TypedDict):
    """The epoch and the random state in which the user's `*_dataloader()` ran."""

    epoch: int
    random: Randomness


def capture_global(trainer: pl.Trainer) -> GlobalState:
    device = accelerator_of(trainer).get_random_state(trainer.strategy.root_device)
    return GlobalState(host=random_state.capture(), device=device)


def restore_global(trainer: pl.Trainer, state: GlobalState) -> None:
    random_state.restore(state["host"])
    if state["device"] is not None:
        accelerator_of(trainer).set_random_state(state["device"], trainer.strategy.root_device)


def capture_owned(trainer: pl.Trainer) -> dict[str, object]:
    return {path: generators.get_state(generator) for path, generator in _owned_generators(trainer)}


def restore_owned(trainer: pl.Trainer, states: dict[str, object]) -> None:
    for path, generator in _owned_generators(trainer):
        if path in states:
            generators.set_state(generator, states[path])


def capture_randomness(trainer: pl.Trainer) -> Randomness:
    return Randomness(**capture_global(trainer), owned=capture_owned(trainer))


def restore_randomness(trainer: pl.Trainer, state: Randomness) -> None:
    restore_global(trainer, state)
    restore_owned(trainer, state["owned"])


@contextmanager
def with_randomness(trainer: pl.Trainer, state: Randomness) -> Iterator[None]:
    """Draw from `state` inside, and leave the generators as they were."""
    present = capture_randomness(trainer)
    restore_randomness(trainer, state)
    yield
    restore_randomness(trainer, present)


def _owned_generators(trainer: pl.Trainer) -> Iterator[tuple[str, generators.Generator]]:
    owners = {"module": trainer.lightning_module, "datamodule": getattr(trainer, "datamodule", None)}
    # Private attributes lead into the network and back to the trainer.
    members = {
        f"{role}.{name}": value
        for role, owner in owners.items()
        for name, value in getattr(owner, "__dict__", {}).items()
        if generators.is_generator(value) or not (name.startswith("_") or name == "trainer")
    }
    yield from ((path, value) for path, value in members.items() if generators.is_generator(value))
    for part in parts_of([members, trainer.train_dataloader]):
        for name, value in vars(part.owner).items():
            if generators.is_generator(value):
                yield f"{part.path}.{name} {type(value).__module__}", value
