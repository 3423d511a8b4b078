"""A short digest of a batch, to tell whether a resumed loader gives what the saved one gave."""

import zlib
from collections.abc import Iterator, Mapping

import numpy as np
import torch

from restrike.data.values import is_numeric

_MAX_DEPTH = 8  # a batch may refer to itself


def batch_digest(batch: object) -> int:
    """Of its numbers. Text counts only in a batch that has none, since it is often a path, which may move."""
    leaves, digest = list(_leaves(batch, _MAX_DEPTH)), 0
    numbers = [data for leaf in leaves if (data := _numbers_in(leaf)) is not None]
    for data in numbers or [repr(leaf).encode() for leaf in leaves if isinstance(leaf, str | bytes)]:
        digest = zlib.crc32(data, digest)
    return digest


def _leaves(value: object, depth: int) -> Iterator[object]:
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value.keys(), key=str)]  # the keys' order may have come from a set
    elif not isinstance(value, list | tuple) and not hasattr(value, "__array__"):
        # Of any other object only the tensors count, and not such things as the time at which it was made.
        members = getattr(value, "__dict__", {}).values()
        value = [one for one in members if isinstance(one, torch.Tensor | np.ndarray | Mapping | list | tuple)] or value
    if not isinstance(value, list | tuple):
        yield value
    elif depth:
        for member in value:
            yield from _leaves(member, depth - 1)


def _numbers_in(value: object) -> bytes | None:
    try:
        if isinstance(value, torch.Tensor):
            plain = value.detach().as_subclass(torch.Tensor).cpu().flatten()
            return plain.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()
        if hasattr(value, "__array__"):
            return array.tobytes() if is_numeric(array := np.asarray(value)) else None
    except (RuntimeError, TypeError, ValueError):  # sparse, nested, ragged, or with no data
        return None
    return repr(value).encode() if is_numeric(value) else None
