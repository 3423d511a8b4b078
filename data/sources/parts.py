"""Finds the objects that a loader is made of: samplers, data sets, transforms, inner loaders."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from restrike.data.pipeline import Pipeline, PipelineIterator
from restrike.data.sources.torch_compat import LIVE_ITERATOR

MAX_DEPTH = 8
MAX_MEMBERS = 256  # a longer list holds samples, not parts


@dataclass(frozen=True)
class Part:
    path: str
    owner: Any
    holds_samples: bool  # a map-style data set, or something inside one
    opaque: bool  # a pipeline, whose position alone decides its batches, so its attributes are not searched


def has_state(thing: object) -> bool:
    return callable(getattr(thing, "state_dict", None)) and callable(getattr(thing, "load_state_dict", None))


def is_map_style(loader: object) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def parts_of(root: object, *, holds_samples: bool = False) -> list[Part]:
    return list(_walk(root, "", holds_samples, MAX_DEPTH, set()))


def _walk(value: object, path: str, holds_samples: bool, depth: int, seen: set[int]) -> Iterator[Part]:
    if depth == 0 or id(value) in seen:
        return
    members: list[tuple[object, object]]
    if isinstance(value, list | tuple | dict) and type(value) in (list, tuple, dict):
        if len(value) > MAX_MEMBERS:
            return
        members = list(value.items() if isinstance(value, dict) else enumerate(value))
    elif _is_part(value):
        seen.add(id(value))
        holds_samples |= isinstance(value, Dataset) and not isinstance(value, IterableDataset)
        yield (part := Part(path, value, holds_samples, isinstance(value, Pipeline | PipelineIterator)))
        if part.opaque:
            return
        if is_map_style(value):
            yield from _walk(part.owner.dataset, f"{path}.dataset", True, depth - 1, seen)
        # torch's live iterator, and Lightning's record of the constructor's arguments, repeat the other members.
        members = [item for item in vars(value).items() if item[0] != LIVE_ITERATOR and not item[0].startswith("__")]
    else:
        return
    for name, member in members:
        # Sharding adds a layer, and paths must be the same with and without it.
        yield from _walk(member, path if name == "unsharded" else f"{path}.{name}", holds_samples, depth - 1, seen)


def _is_part(value: object) -> bool:
    if not hasattr(value, "__dict__") or isinstance(value, type | torch.Tensor) or inspect.isroutine(value):
        return False
    if not type(value).__weakrefoffset__:
        return False
    if hasattr(type(value), "training_step"):  # the model, which a data set may refer to
        return False
    return callable(value) or hasattr(type(value), "__iter__") or hasattr(type(value), "__getitem__")
