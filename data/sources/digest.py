"""A short digest of a batch, to tell whether a resumed run gets what the saved one got.

It is the same in any process: addresses, the order of sets and of keys, and absolute paths' folders do not count.
"""

import dataclasses
import enum
import inspect
import math
import numbers
import os
import re
import zlib
from collections import deque
from collections.abc import Iterator, Mapping, Set
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch

MAX_ELEMENTS = 2**26  # of a larger array, at most so many are read, evenly spaced
MAX_VALUES = 2**18  # of a batch with more arrays, numbers, strings and containers, the first so many are read
_MAX_DEPTH = 16
_ADDRESS_OR_FOLDER = re.compile(r"\b0x[0-9a-fA-F]{6,}|^(?:/|\w+://|[A-Za-z]:\\)\S*[/\\]")
_NO_DATA = (torch.nn.Module, torch.utils.data.Dataset, torch.utils.data.DataLoader, type, type(os))
_NUMBERS, _TEXT, _ATTRIBUTE = range(3)  # from the surest sign of other data to the least sure

Leaf = tuple[int, int]  # one of those three, and a checksum


class Digests(NamedTuple):
    content: int
    whole: int  # with what may differ harmlessly: names and ids beside the numbers, or the time kept in an attribute


def batch_digest(batch: object) -> int:
    """Of its numbers. Text counts only in a batch that has none, since it is often a name or an id."""
    return batch_digests(batch).content


def batch_digests(batch: object) -> Digests:
    """Never fails, and consumes no iterator. What cannot be read is left out."""
    leaves = _Reader().leaves(batch, _NUMBERS)
    surest = min((kind for kind, _ in leaves), default=_NUMBERS)
    return Digests(_checksum([value for kind, value in leaves if kind == surest]), _checksum(leaves))


class _Reader:
    def __init__(self) -> None:
        self._left = MAX_VALUES
        self._inside: list[int] = []  # a batch may refer to itself

    def leaves(self, value: object, scalars: int) -> list[Leaf]:
        """`scalars` is the kind that a single number has at this place."""
        if self._left <= 0 or len(self._inside) == _MAX_DEPTH or id(value) in self._inside:
            return []
        self._left -= 1
        self._inside.append(id(value))
        try:
            return self._read(value, scalars)
        except Exception:  # any object may be in a batch, and stock Lightning never looks at it
            return []
        finally:
            self._inside.pop()

    def _read(self, value: object, scalars: int) -> list[Leaf]:
        if isinstance(value, torch.Tensor):
            return [(_NUMBERS, _tensor_checksum(part)) for part in _dense_parts(value)]
        if isinstance(value, enum.Enum):
            return [(_TEXT, _checksum(value.name))]
        if isinstance(value, str | os.PathLike):
            return [(_TEXT, _checksum(_ADDRESS_OR_FOLDER.sub("", os.fsdecode(value))))]
        if isinstance(value, bytes | bytearray):
            return [(_TEXT, zlib.crc32(value))]
        if isinstance(value, numbers.Number | range):
            return [(scalars, _checksum(value))]
        if isinstance(value, list | tuple | deque):
            if set(map(type, value)) in ({int}, {float}):  # a row of tokens, much quicker at once
                return [(scalars, _checksum(list(value)))]
            return [leaf for member in islice(value, self._left) for leaf in self.leaves(member, scalars)]
        if isinstance(value, Set):
            return self._in_any_order(list(value), scalars)
        if isinstance(value, Mapping):
            keys = list(value.keys())
            if all(isinstance(key, str) for key in keys):
                return self._read([value[key] for key in sorted(keys)], scalars)
            return self._in_any_order([(key, value[key]) for key in keys], scalars)
        if value is None or isinstance(value, _NO_DATA) or inspect.isroutine(value):
            return []
        if hasattr(type(value), "__array__") or hasattr(type(value), "__array_interface__"):
            return self._read_array(value, scalars)
        if dataclasses.is_dataclass(value):
            fields = [field.name for field in dataclasses.fields(value) if field.compare]
            return self._read([getattr(value, name, None) for name in fields], scalars)
        slots = [name for name, member in inspect.getmembers(type(value)) if inspect.ismemberdescriptor(member)]
        attributes = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
        return self._read({**attributes, **getattr(value, "__dict__", {})}, _ATTRIBUTE)

    def _read_array(self, value: object, scalars: int) -> list[Leaf]:
        if not isinstance(value, np.ndarray) and math.prod(shape := getattr(value, "shape", ())) > MAX_ELEMENTS:
            return [(_NUMBERS, _checksum(tuple(shape)))]  # it may be a view of a whole data set on disk
        array = np.asarray(value)
        if array.dtype.names:  # the bytes between the fields are arbitrary
            return self._read([array[name] for name in array.dtype.names], scalars)
        if array.dtype.kind in "OSUT":
            return self._read(array.ravel()[: self._left].tolist(), scalars)
        read = array if array.size <= MAX_ELEMENTS else array.flat[:: _stride(array.size)]
        return [
            (_NUMBERS, zlib.crc32(np.ascontiguousarray(read).reshape(-1).view(np.uint8).data, _checksum(array.shape)))
        ]

    def _in_any_order(self, members: list[object], scalars: int) -> list[Leaf]:
        before = self._left
        # Sorted by the numbers first, so that text which does not count cannot move them.
        read = sorted(
            (self.leaves(member, scalars) for member in islice(members, before)),
            key=lambda leaves: sorted(leaves, key=lambda leaf: leaf[0]),
        )
        # Which members were read before the limit depends on their order.
        return [leaf for leaves in read for leaf in leaves] if self._left > 0 else []


def _dense_parts(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    tensor = tensor.detach()
    if tensor.is_nested:
        yield from tensor.unbind()
    elif tensor.layout != torch.strided:
        sparse = tensor.to_sparse().coalesce()
        yield from (sparse.indices(), sparse.values())
    else:
        yield tensor.int_repr() if tensor.is_quantized else tensor.as_subclass(torch.Tensor)


def _tensor_checksum(tensor: torch.Tensor) -> int:
    flat = tensor.reshape(-1)[:: _stride(tensor.numel())].cpu().resolve_conj().resolve_neg()
    if flat.stride() != (1,):  # `contiguous` leaves a single element as it is
        flat = flat.clone(memory_format=torch.contiguous_format)
    return zlib.crc32(flat.view(torch.uint8).numpy().data, _checksum(tuple(tensor.shape)))


def _stride(size: int) -> int:
    return math.ceil(size / MAX_ELEMENTS) | 1  # odd, to reach every column


def _checksum(value: object) -> int:
    return zlib.crc32(repr(value).encode(errors="replace"))
