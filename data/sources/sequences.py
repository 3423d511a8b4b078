"""What is drawn from like a generator, but is never seeded anew in a worker, since users index it for fixed values."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.quasirandom import SobolEngine

from restrike.data.sources.parts import Found, Search

Drawn = np.random.BitGenerator | np.random.SeedSequence | SobolEngine
_KINDS = (np.random.BitGenerator, np.random.SeedSequence, SobolEngine)


def found_by(search: Search) -> Iterator[Found]:
    for part in search.parts:
        if issubclass(type(part.owner), _KINDS):
            yield Found(part.owner, part.path, part.holds_samples, part.reach)
    for one in search.generators:  # `spawn` moves this, and leaves the generator's state as it is
        seeds = getattr(getattr(one.value, "bit_generator", None), "seed_seq", None)
        if isinstance(seeds, np.random.SeedSequence):
            yield one._replace(value=seeds, path=f"{one.path}.seed_seq", attribute="")


def get_state(sequence: Drawn) -> object:
    """None for a SeedSequence that has spawned nothing."""
    if isinstance(sequence, SobolEngine):
        return {name: _copied(value) for name, value in vars(sequence).items()}
    return sequence.state if getattr(sequence, "n_children_spawned", True) else None


def set_state(sequence: Drawn, state: Any) -> None:
    if isinstance(sequence, SobolEngine):
        vars(sequence).update({name: _copied(value) for name, value in state.items()})
    elif isinstance(sequence, np.random.BitGenerator):
        sequence.state = state
    elif state or sequence.n_children_spawned:  # its attributes are read-only
        type(sequence).__init__(sequence, **(state or {**sequence.state, "n_children_spawned": 0}))


def _copied(value: object) -> object:
    return value.clone() if isinstance(value, torch.Tensor) else value
