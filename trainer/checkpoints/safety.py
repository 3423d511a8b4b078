"""Loads a checkpoint without running code from it, and names at save time the objects that would prevent that."""

import io
import pickle
from collections import OrderedDict
from collections.abc import Iterator
from typing import IO

import torch
from torch.serialization import MAP_LOCATION

from restrike.checkpoints.configuration import HYPERPARAMETERS, load_with_configuration
from restrike.checkpoints.store import Checkpoint
from restrike.plugins.tensors import is_sharded

_ALWAYS_SAFE = (bool, int, float, str, type(None), torch.Tensor)


def load_safely(file: IO[bytes], map_location: MAP_LOCATION = "cpu") -> Checkpoint:
    """As `torch.load(weights_only=True)`, but it also accepts plain configuration, such as a Namespace or a Path."""
    try:
        return torch.load(file, map_location=map_location, weights_only=True)
    except pickle.UnpicklingError as error:
        return load_with_configuration(file, map_location, error)


def refusal(path: str, error: pickle.UnpicklingError) -> pickle.UnpicklingError:
    return pickle.UnpicklingError(
        f"{path} holds objects whose loading could run code. If you trust the file, pass "
        f"weights_only=False to fit, validate, test, predict, the Trainer or restrike.install.\n{error}"
    )


def has_own_rules(checkpoint_io: object) -> bool:
    """Whether a library or the user decides what a file may hold, as darts does."""
    package = getattr(getattr(checkpoint_io, "load_checkpoint", None), "__module__", "").partition(".")[0]
    return package not in ("restrike", "lightning", "lightning_fabric", "pytorch_lightning")


def unsafe_objects(checkpoint: Checkpoint) -> list[str]:
    """The place and type of one object of each type that would be refused.

    Outside the hyperparameters that is all that torch refuses, so that other tools can load the file.
    """
    firsts: dict[tuple[type, bool], tuple[str, object]] = {}
    for place, value in _unusual_values(dict(checkpoint), ""):
        if not is_sharded(value):  # its store takes it apart
            firsts.setdefault((type(value), place.split(".")[1] in HYPERPARAMETERS), (place, value))
    return [
        f"{place.lstrip('.')} (a {kind.__module__}.{kind.__qualname__})"
        for (kind, is_configuration), (place, value) in firsts.items()
        if not _loads(value, is_configuration=is_configuration)
    ]


def _unusual_values(value: object, place: str) -> Iterator[tuple[str, object]]:
    if type(value) is dict or type(value) is OrderedDict:
        members = [*value.items(), *((f"key {key!r}", key) for key in value if type(key) not in _ALWAYS_SAFE)]
    elif type(value) is list or type(value) is tuple:
        members = list(enumerate(value))
    else:
        yield place, value
        return
    for name, member in members:
        if type(member) not in _ALWAYS_SAFE:
            yield from _unusual_values(member, f"{place}.{name}")


def _loads(value: object, *, is_configuration: bool) -> bool:
    file = io.BytesIO()
    try:
        torch.save({HYPERPARAMETERS[0]: value}, file)
    except (pickle.PicklingError, AttributeError, TypeError):
        return True  # the real save will raise this error
    file.seek(0)
    try:
        if is_configuration:
            load_safely(file)
        else:
            torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        return False
    return True
