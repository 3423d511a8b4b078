"""All the generators of a run: the global ones, the device's, and those that the user's objects keep."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from restrike.accelerators.selection import accelerator_of
from restrike.compat.lightning import pl
from restrike.data.sources import generators, random_state
from restrike.data.sources.parts import parts_of


def capture_randomness(trainer: pl.Trainer) -> dict[str, Any]:
    return {
        "host": random_state.capture(),
        "device": accelerator_of(trainer).get_random_state(trainer.strategy.root_device),
        "owned": {path: generators.get_state(generator) for path, generator in _owned_generators(trainer)},
    }


def restore_randomness(trainer: pl.Trainer, state: dict[str, Any]) -> None:
    random_state.restore(state["host"])
    if state["device"] is not None:
        accelerator_of(trainer).set_random_state(state["device"], trainer.strategy.root_device)
    for path, generator in _owned_generators(trainer):
        if path in state["owned"]:
            generators.set_state(generator, state["owned"][path])


@contextmanager
def as_random_as(trainer: pl.Trainer, state: dict[str, Any]) -> Iterator[None]:
    present = capture_randomness(trainer)
    restore_randomness(trainer, state)
    yield
    restore_randomness(trainer, present)


def _owned_generators(trainer: pl.Trainer) -> Iterator[tuple[str, Any]]:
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
