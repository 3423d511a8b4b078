"""Warns where a reader with weights is held by something that takes each of its samples once."""

import warnings
from collections.abc import Iterable
from itertools import islice
from typing import Any

from restrike.data.sampling import OrderedReader, has_weights
from restrike.data.types import NotIterable, Reader, Sample

# These bound the search of a wrapper's attributes.
_DEPTH, _MOST_MEMBERS = 4, 64
_CONTAINERS = (dict, list, tuple)


def warn_if_wrapped(reader: object) -> None:
    """For a `Subset`, a `ConcatDataset` or a user's wrapper. Our own wrappers keep the weights or refuse them."""
    if not isinstance(reader, OrderedReader) and _holds_weights(reader, _DEPTH):
        _warn(f"a {type(reader).__name__}", "Wrap or split the readers first, and apply the weights last.")


def warn_if_loaded(dataset: object) -> None:
    """For the data set of a torch `DataLoader`."""
    if _holds_weights(dataset, _DEPTH):
        _warn("a DataLoader", "Give it to a Pipeline instead.")


def read_for_data_loader(reader: Reader, indices: Iterable[int]) -> list[Sample]:
    """The body of `__getitems__`, which only torch's `DataLoader` calls."""
    if has_weights(reader):
        warn_if_loaded(reader)
    return [reader[index] for index in indices]


def _holds_weights(value: Any, depth: int) -> bool:
    if has_weights(value):
        return True
    if not depth or isinstance(value, NotIterable) or not hasattr(type(value), "__getitem__"):
        return False
    if type(value) in _CONTAINERS:  # One level only, since deeper ones are the samples themselves.
        listed = islice(value.values() if type(value) is dict else value, _MOST_MEMBERS)
        members = [member for member in listed if type(member) not in _CONTAINERS]
    else:
        members = list(getattr(value, "__dict__", {}).values())
    return any(_holds_weights(member, depth - 1) for member in members[:_MOST_MEMBERS])


def _warn(holder: str, cure: str) -> None:
    warnings.warn(
        f"A reader from readers.mix, weighted or balanced is inside {holder}, which ignores its weights and its "
        f"num_samples. {cure}",
        stacklevel=1,
    )
