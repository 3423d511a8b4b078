"""Argument checks shared by pipelines, readers and ops."""

import inspect
import math
import os
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from restrike.data.lost_weights import warn_if_wrapped
from restrike.data.types import Op, Sample
from restrike.data.values import as_numpy


def whole_number(name: str, value: object, *, least: int, most: int | None = None) -> int:
    """Returns `value` as a plain int, which unlike a NumPy one can go into JSON or a checkpoint."""
    wanted = f"of at least {least}" if most is None else f"from {least} to {most}"
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name}={value!r} is a {type(value).__name__}. Pass an integer {wanted}.")
    number = int(value)
    if number < least or (most is not None and number > most):
        raise ValueError(f"{name}={number} is out of range. Pass an integer {wanted}.")
    return number


def seed(value: object) -> int:
    return whole_number("seed", value, least=0, most=2**64 - 1)


def shard(shard_id: object, num_shards: object) -> tuple[int, int]:
    count = whole_number("num_shards", num_shards, least=1)
    return whole_number("shard_id", shard_id, least=0, most=count - 1), count


def last_batch(value: object) -> None:
    one_of("last_batch", value, ("partial", "drop", "fill"))


def real_number(name: str, value: object, *, least: float, most: float = math.inf) -> float:
    wanted = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name}={value!r} is a {type(value).__name__}. Pass a number {wanted}.")
    if not (least <= float(value) <= most and math.isfinite(value)):
        raise ValueError(f"{name}={value} is out of range. Pass a number {wanted}.")
    return float(value)


def interval(name: str, value: object, *, least: float, most: float = math.inf) -> tuple[float, float]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{name}={value!r} is not a pair. Pass (lowest, highest).")
    low, high = (real_number(f"{name}[{end}]", value[end], least=least, most=most) for end in (0, 1))
    if low > high:
        raise ValueError(f"{name}={value!r} is in the wrong order. Pass (lowest, highest).")
    return low, high


def height_and_width(size: object) -> tuple[int, int]:
    """A lone number is a square."""
    if not isinstance(size, tuple | list):
        side = whole_number("size", size, least=1)
        return side, side
    if len(size) != 2:
        raise TypeError(f"size={size!r} is not a pair. Pass (height, width).")
    return whole_number("height", size[0], least=1), whole_number("width", size[1], least=1)


def per_channel(name: str, values: float | Sequence[float]) -> tuple[float, ...]:
    array = np.atleast_1d(values)
    if array.dtype.kind not in "iuf" or array.ndim != 1 or array.size == 0 or not np.isfinite(array).all():
        raise ValueError(f"{name}={values!r} cannot be used. Pass a finite number, or a list with one per channel.")
    return tuple(map(float, array))


def flags(**values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, bool):
            raise TypeError(f"{name}={value!r} is a {type(value).__name__}. Pass True or False.")


def one_of(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name}={value!r} is not known. Pass one of {', '.join(map(repr, choices))}.")


def random_access(name: str, value: object) -> None:
    if not (hasattr(value, "__len__") and hasattr(value, "__getitem__")):
        raise TypeError(
            f"{name} must have __len__ and __getitem__, and this {type(value).__name__} does not. "
            "Use one of restrike.data.readers, or for a stream of unknown length, a DataLoader."
        )


def reader(name: str, value: Any) -> None:
    if isinstance(value, str | os.PathLike):
        raise TypeError(f"{name}={value!r} is a path. Pass readers.file({value!r}).")
    if isinstance(value, np.ndarray) or (isinstance(value, dict) and 0 not in value):
        raise TypeError(f"{name} is a bare {type(value).__name__}. Pass readers.arrays(x=..., y=...).")
    random_access(name, value)
    if len(value) == 0:
        raise ValueError(f"{name}, a {type(value).__name__}, has no samples. A pipeline needs at least one.")
    warn_if_wrapped(value)


def weights(values: object, count: int, what: str) -> np.ndarray:
    cure = f"Pass {count} finite numbers of at least 0, one for each {what}, and not all 0."
    try:
        array = np.asarray(as_numpy(values), np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"weights is not a list of numbers ({error}). {cure}") from error
    if array.shape != (count,):
        raise ValueError(f"weights has the shape {array.shape}. {cure}")
    if (unfit := np.flatnonzero(~(np.isfinite(array) & (array >= 0)))).size:
        raise ValueError(f"weights[{unfit[0]}] is {array[unfit[0]]}. {cure}")
    if not array.any():
        raise ValueError(f"Every one of the weights is 0. {cure}")
    return array


def ops(ops: object) -> tuple[Op, ...]:
    if not isinstance(ops, Sequence):
        raise TypeError(f"ops={ops!r} is not a list. Pass a list of callables, even for one op.")
    for position, op in enumerate(ops):
        if isinstance(op, type):
            raise TypeError(f"ops[{position}] is the class {op.__name__}. Pass an instance: {op.__name__}(...).")
        if not callable(op):
            raise TypeError(f"ops[{position}]={op!r} is not callable. An op is op(sample, rng) -> sample.")
    return tuple(ops)


def sample(returned: object, cure: str) -> Sample:
    if not isinstance(returned, (dict, Mapping)):
        raise TypeError(f"it returned {type(returned).__name__}, not a dict. {cure}")
    return dict(returned)


def parameters(function: object) -> list[inspect.Parameter]:
    """The positional ones of a callable, or of a torch module's `forward`."""
    try:
        found = inspect.signature(getattr(function, "forward", function)).parameters.values()  # type: ignore[arg-type]
    except (TypeError, ValueError):  # Some built-in functions do not say.
        return []
    return [one for one in found if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]


def takes_rng(function: object) -> bool:
    return any(one.default is one.empty or one.name == "rng" for one in parameters(function)[1:2])
