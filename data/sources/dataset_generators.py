"""The generators that a map-style data set keeps, and the seed that each gets in a worker."""

import gc
import pickle
from collections.abc import Iterator
from types import FunctionType, ModuleType

import torch

from restrike.data.sources import random_state
from restrike.data.sources.parts import MAX_MEMBERS, parts_of
from restrike.data.sources.random_state import Generator


def generator_groups(dataset: object) -> dict[int, list[Generator]]:
    """By the number that a group's seed is derived from. Generators in equal states are one group.

    A data set keeps such generators in step on purpose, for example to flip an image and its mask alike.
    """
    parts = parts_of(dataset, holds_samples=True)
    seeded = [generator for part in parts for generator in random_state.kept_by(part.owner).values()]
    numbers = {_state_key(generator): number for number, generator in enumerate(seeded)}
    groups: dict[int, list[Generator]] = {number: [] for number in numbers.values()}
    # A partner may be kept where `parts_of` does not look, such as in a dict or a closure.
    candidates = [*seeded, *_reachable_generators(dataset)] if seeded else []
    for generator in {id(generator): generator for generator in candidates}.values():
        if (number := numbers.get(_state_key(generator))) is not None:
            groups[number].append(generator)
    return groups


def _state_key(generator: Generator) -> bytes:
    state = random_state.get_state(generator)
    return state.numpy().tobytes() if isinstance(state, torch.Tensor) else pickle.dumps(state)


def _reachable_generators(root: object) -> Iterator[Generator]:
    """Passes over long collections, which hold samples, and over modules, classes and the model."""
    waiting, seen = [root], set()
    while waiting:
        value = waiting.pop()
        if id(value) in seen or issubclass(type(value), type | ModuleType) or hasattr(type(value), "training_step"):
            continue
        seen.add(id(value))
        if random_state.is_generator(value):
            yield value
        elif isinstance(value, FunctionType):
            waiting += [value.__closure__, value.__defaults__, value.__kwdefaults__]
        elif not (isinstance(value, list | tuple | dict | set | frozenset) and len(value) > MAX_MEMBERS):
            waiting += gc.get_referents(value)
