"""The types that readers, ops and iterators share."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

import numpy as np

PathLike = str | os.PathLike[str]
#: One row of a data set, as a dict from a field's name to its value.
Sample = dict[str, Any]
#: Samples stacked field by field: an array or tensor for a numeric field, and a list for any other.
Batch = dict[str, Any]
#: One step of a pipeline. It must take all its randomness from the generator.
Op = Callable[[Sample, np.random.Generator], Sample]


class Reader(Protocol):
    """Random access to samples, each a dict. `fingerprint()` and `sample_name(index)` are optional extras."""

    # With any narrower type here, the config parser would refuse each reader that is not annotated in the same words.
    def __len__(self) -> Any: ...

    def __getitem__(self, index: Any, /) -> Any: ...


class NotIterable:
    """The base of `Pipeline`. Code that takes whatever has `__getitem__` for a data set must leave it out."""

    # A `for` falls back on this method. With `__iter__`, a pipeline would pass for an `Iterable`.
    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError(
            f"A {type(self).__name__} cannot be iterated or indexed, since it has no position. "
            "Call its .iterator(), as in `for batch in pipeline.iterator()`."
        )


class Layout(ABC):
    """A `device` for JAX output that spreads each batch over several devices."""

    #: How many equal blocks of rows the devices take from a batch. Each should start at an aligned address.
    blocks = 1

    @abstractmethod
    def place(self, batch: Batch) -> Batch:
        """This process's rows, as JAX arrays."""
