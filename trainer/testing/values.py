"""Turns a value into a short text that is equal, in any process, exactly when the value is."""

import dataclasses
import enum
import numbers
import sys
import zlib
from collections import UserDict, deque
from collections.abc import Iterator, Mapping
from itertools import chain, count, islice
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from restrike.data.sources import random_state
from restrike.testing.run import Kind

MAX_ELEMENTS = 2**24  # of a larger array, `SAMPLED_ELEMENTS` evenly spaced ones are read
SAMPLED_ELEMENTS = 2**12
MAX_MEMBERS = 256  # of a longer collection, half as many from each end are read
_MAX_DEPTH = 6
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


def members(collection: Any, *, whole: bool = False) -> Iterator[tuple[str, object]]:
    """Each member and its subscript. For a key with no stable text, such as a parameter, that is its position."""
    items = collection.copy() if type(collection) in (dict, deque, set) else collection  # threads may add to it
    most = max(len(items), MAX_MEMBERS) if whole else MAX_MEMBERS
    if isinstance(items, set | frozenset):
        items = sorted(map(describe, items)) if len(items) <= most else []
    is_mapping = isinstance(items, Mapping)
    numbered = enumerate(items.items() if is_mapping else items)
    half = MAX_MEMBERS // 2
    for position, item in chain(islice(numbered, half), islice(numbered, max(len(items) - most, 0), None)):
        key, member = item if is_mapping else (position, item)
        yield f"[{key if isinstance(key, str | int) else position!r}]", member


def size_of(value: Any, depth: int = 3) -> int:
    """How many members a collection has, with those of the collections in it."""
    if kind_of(value) != "collection" or not depth:
        return 0
    return len(value) + sum(size_of(member, depth - 1) for _, member in members(value))


def describe(value: Any, *, whole: bool = False, depth: int = _MAX_DEPTH) -> str:
    """With `whole`, an array or a collection is read in full however large it is."""
    kind = kind_of(value)
    if kind == "array":
        return _describe_array(value, whole)
    if kind == "generator":
        return f"{type(value).__name__} #{_checksum(describe(random_state.get_state(value)).encode())}"
    if kind == "collection" and depth:
        texts = {key: describe(member, whole=whole, depth=depth - 1) for key, member in members(value, whole=whole)}
        if isinstance(value, Mapping):
            # Sorted, since loading a state may put its keys in another order.
            text = "{" + ", ".join(f"{key[1:-1]}: {member}" for key, member in sorted(texts.items())) + "}"
        else:
            text = f"[{', '.join(texts.values())}]"
        return _shortened(text, f"{type(value).__name__} of {len(value)}")
    if kind in ("number", "other"):
        text = repr(value.item() if isinstance(value, np.generic) else value)
        return _shortened(text, f"{text[: _MAX_TEXT // 2]}...")
    return f"<{type(value).__name__}>"


def describe_fields(name: str, value: Any, depth: int = 3) -> dict[str, str]:
    """A text for each field of a batch, by its path."""
    if depth and kind_of(value) == "collection" and (0 < len(value) <= 16 or None in map(kind_of, value)):
        parts = list(members(value, whole=True))
    elif depth and kind_of(value) is None and dataclasses.is_dataclass(value):
        parts = [(f".{field.name}", getattr(value, field.name)) for field in dataclasses.fields(value)]
    elif depth and kind_of(value) is None and getattr(value, "__dict__", None):
        parts = [(f".{attribute}", member) for attribute, member in vars(value).items()]
    else:
        return {name: describe(value, whole=True)}
    return {path: text for key, part in parts for path, text in describe_fields(name + key, part, depth - 1).items()}


def _describe_array(array: Any, whole: bool) -> str:
    if _is_jax_array(array):
        jax = sys.modules["jax"]
        if isinstance(array, jax.core.Tracer) or array.is_deleted():
            return "<an array that is gone>"
        is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
        array = np.asarray(jax.random.key_data(array) if is_key else array)
    if isinstance(array, torch.Tensor):
        if torch.nn.parameter.is_lazy(array) or array.is_meta:
            return "<a tensor with no values>"
        if array.is_nested:
            return describe(array.unbind(), whole=whole)
        array = _dense(array.detach())
    if isinstance(array, np.ndarray) and array.dtype.hasobject:
        return describe(list(array.flat[: None if whole else MAX_MEMBERS]), whole=whole)
    size, label = int(np.prod(array.shape)), f"{str(array.dtype).removeprefix('torch.')}{list(array.shape)}"
    if size <= 1:
        return repr(array.item()) if size else label
    stride = 1 if whole or size <= MAX_ELEMENTS else size // SAMPLED_ELEMENTS | 1  # odd, to reach every column
    if isinstance(array, torch.Tensor):
        flat = array.reshape(-1)[::stride].cpu().resolve_conj().resolve_neg().contiguous()
        return f"{label} #{_checksum(flat.view(torch.uint8).numpy().data)}"
    elements = np.ascontiguousarray(array).reshape(-1) if stride == 1 else array.flat[::stride]
    return f"{label} #{_checksum(elements.view(np.uint8).data)}"


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    if hasattr(tensor, "to_local"):  # a DTensor
        return tensor.to_local()
    if tensor.layout != torch.strided:
        return tensor.to_sparse().coalesce().values()
    return tensor.int_repr() if tensor.is_quantized else tensor


def _is_jax_array(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def _shortened(text: str, summary: str) -> str:
    return text if len(text) <= _MAX_TEXT else f"{summary} #{_checksum(text.encode(errors='replace'))}"


def _checksum(data: bytes | memoryview) -> str:
    return f"{zlib.crc32(data):08x}"
