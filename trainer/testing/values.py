"""Turns a value into a short text that is equal, in any process, exactly when the value is."""

import contextlib
import copy
import enum
import math
import numbers
import sys
import weakref
import zlib
from collections import UserDict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain, count, islice
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeGuard

import numpy as np
import torch

from restrike.data.sources import random_state
from restrike.testing.run import UNREADABLE, Kind

MAX_ELEMENTS = 2**24  # of a larger array, `SAMPLED_ELEMENTS` evenly spaced ones are read
SAMPLED_ELEMENTS = 2**12
MAX_MEMBERS = 256  # of a longer collection, half as many from each end are read
_MAX_DEPTH = 8
_MAX_TEXT = 60
_BY_REPR = (str, bytes, bytearray, type(None), enum.Enum, PurePath, range)
_COMMON: dict[type, Kind] = {
    **dict.fromkeys((bool, int, float), "number"),
    **dict.fromkeys((list, tuple, dict), "collection"),
    **dict.fromkeys((str, type(None)), "other"),
}


def kind_of(value: object) -> Kind | None:
    """None for any other object, which is compared by its attributes."""
    if type(value) in _COMMON:  # far quicker than the checks below
        return _COMMON[type(value)]
    if isinstance(value, numbers.Number | np.bool_ | count):
        return "number"
    if isinstance(value, torch.Tensor | np.ndarray) or _is_jax_array(value):
        return "array"
    if random_state.is_generator(value):
        return "generator"
    if isinstance(value, list | tuple | deque | dict | UserDict | set | frozenset):
        return "collection"
    return "other" if isinstance(value, _BY_REPR) else None


def members(collection: Collection[object], *, whole: bool = False) -> Iterator[tuple[str, object]]:
    """Each member and its subscript. For a key with no stable text, such as a parameter, that is its position."""
    items = copy.copy(collection) if type(collection) in (dict, deque, set) else collection  # threads may add to it
    most = max(len(items), MAX_MEMBERS) if whole else MAX_MEMBERS
    if isinstance(items, set | frozenset):
        items = sorted(map(describe, items)) if len(items) <= most else []
    numbered = enumerate(items.items() if isinstance(items, Mapping) else enumerate(items))
    half = MAX_MEMBERS // 2
    for position, (key, member) in chain(islice(numbered, half), islice(numbered, max(len(items) - most, 0), None)):
        yield f"[{key if isinstance(key, str | int) else position!r}]", member


def size_of(value: object, depth: int = 3) -> int:
    """How many members a collection has, with those of the collections in it."""
    if not (depth and is_collection(value)):
        return 0
    return len(value) + sum(size_of(member, depth - 1) for _, member in members(value))


def describe(value: object, *, whole: bool = False) -> str:
    """With `whole`, an array or a collection is read in full however large it is, and so is an object of any class."""
    return _Reader(whole).text(value, _MAX_DEPTH)


def describe_fields(name: str, value: object, depth: int = 3) -> dict[str, str]:
    """A text for each field of a batch, by its path."""
    kind, parts = kind_of(value), []
    with contextlib.suppress(Exception):  # `describe` says so
        if depth and kind is None:
            parts = _parts_of(value)
        elif depth and is_collection(value) and (len(value) <= 16 or None in map(kind_of, value)):
            parts = list(members(value, whole=True))
    if not parts:
        return {name: describe(value, whole=True)}
    return {path: text for key, part in parts for path, text in describe_fields(name + key, part, depth - 1).items()}


def attributes_of(owner: object) -> dict[str, object]:
    slots = [name for base in type(owner).__mro__ for name in vars(base).get("__slots__", ()) if name[:2] != "__"]
    return {name: getattr(owner, name, None) for name in slots} | dict(getattr(owner, "__dict__", {}))


def _parts_of(value: object) -> list[tuple[str, object]]:
    """What an object that is no plain value consists of, each with its subscript or attribute name."""
    if isinstance(value, Mapping):  # such as a TensorDict
        return list(members(value, whole=True))
    if isinstance(value, type | FunctionType | MethodType | ModuleType | weakref.ref):
        return []
    if hasattr(type(value), "__array__") or hasattr(type(value), "__array_interface__"):  # a table or an image
        with contextlib.suppress(Exception):
            return [("", np.asarray(value))]
    if attributes := attributes_of(value):
        return [(f".{name}", member) for name, member in attributes.items()]
    return [("", value.__reduce_ex__(4)[1:3])]  # a native object shows its content only to pickle


class _Reader:
    def __init__(self, whole: bool) -> None:
        self._whole = whole
        self._objects: dict[int, tuple[object, str]] = {}  # they may refer to each other; holding them keeps the ids

    def text(self, value: object, depth: int) -> str:
        try:
            return self._read(value, depth)
        except Exception:  # any method of the user's or a library's class may refuse
            return f"{type(value).__name__} {UNREADABLE}"

    def _read(self, value: object, depth: int) -> str:
        kind, name = kind_of(value), type(value).__name__
        if kind in ("number", "other"):
            text = repr(value.item() if isinstance(value, np.generic) else value)
            return _shortened(text, f"{text[: _MAX_TEXT // 2]}...")
        if kind == "generator" and random_state.is_generator(value):
            return f"{name} #{_checksum(describe(random_state.get_state(value)).encode())}"
        if depth < 0:
            return f"{name} {UNREADABLE}"
        if kind == "array":
            return self._array(value, depth)
        if is_collection(value):
            parts = members(value, whole=self._whole)
            return self._joined(parts, f"{name} of {len(value)}", depth, by_key=isinstance(value, Mapping))
        if not self._whole:
            return f"<{name}>"
        if id(value) not in self._objects:
            self._objects[id(value)] = (value, name)
            self._objects[id(value)] = (value, name + self._joined(_parts_of(value), "", depth, by_key=True))
        return self._objects[id(value)][1]

    def _joined(self, parts: Iterable[tuple[str, object]], summary: str, depth: int, *, by_key: bool) -> str:
        texts = {key.strip("[.]"): self.text(member, depth - 1) for key, member in parts}
        if not by_key:
            return _shortened(f"[{', '.join(texts.values())}]", summary)
        # Sorted, since loading a state may put its keys in another order.
        return _shortened("{" + ", ".join(f"{key}: {text}" for key, text in sorted(texts.items())) + "}", summary)

    def _array(self, array: Any, depth: int) -> str:
        if _is_jax_array(array):
            jax = sys.modules["jax"]
            if isinstance(array, jax.core.Tracer) or array.is_deleted():
                return "<an array that is gone>"
            is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
            array = np.asarray(jax.random.key_data(array) if is_key else array)
        if isinstance(array, np.ndarray):
            if isinstance(array, np.ma.MaskedArray):
                return self.text([array.data, array.mask], depth)
            if array.dtype.hasobject:
                return self.text(array.ravel()[: None if self._whole else MAX_MEMBERS].tolist(), depth)
            return _describe_numbers(np.asarray(array), self._whole)
        if torch.nn.parameter.is_lazy(array):
            return "<a tensor with no values>"
        if type(array).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
            if type(array) not in (torch.Tensor, torch.nn.Parameter):  # it may refuse to be sliced, as MONAI's does
                array = torch.Tensor.as_subclass(array, torch.Tensor)
        elif inner := [one for one in attributes_of(array).values() if isinstance(one, torch.Tensor)]:
            return self.text(inner[0] if len(inner) == 1 else inner, depth - 1)  # a wrapper, such as a DTensor
        if array.is_meta:
            return "<a tensor with no values>"
        if array.is_nested:
            return self.text(array.unbind(), depth)
        if array.layout != torch.strided:
            sparse = array.detach().to_sparse().coalesce()
            return self.text([sparse.indices(), sparse.values()], depth)
        return _describe_numbers(array.int_repr() if array.is_quantized else array.detach(), self._whole)


def _describe_numbers(array: torch.Tensor | np.ndarray, whole: bool) -> str:
    size, label = math.prod(array.shape), f"{str(array.dtype).removeprefix('torch.')}{list(array.shape)}"
    if size <= 1:
        return repr(array.item()) if size else label
    stride = 1 if whole or size <= MAX_ELEMENTS else size // SAMPLED_ELEMENTS | 1  # odd, to reach every column
    if isinstance(array, torch.Tensor):
        flat = array.reshape(-1)[::stride].cpu().resolve_conj().resolve_neg().contiguous()
        return f"{label} #{_checksum(flat.view(torch.uint8).numpy().data)}"
    elements = np.ascontiguousarray(array).reshape(-1) if stride == 1 else array.flat[::stride]
    return f"{label} #{_checksum(elements.view(np.uint8).data)}"


def is_collection(value: object) -> TypeGuard[Collection[object]]:
    return kind_of(value) == "collection"


def _is_jax_array(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def _shortened(text: str, summary: str) -> str:
    if len(text) <= _MAX_TEXT:
        return text
    return f"{summary} #{_checksum(text.encode(errors='replace'))}" + (f" {UNREADABLE}" if UNREADABLE in text else "")


def _checksum(data: bytes | memoryview) -> str:
    return f"{zlib.crc32(data):08x}"
