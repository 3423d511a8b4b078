"""Finds what a user's op, transform or data set holds: its attributes, closures and the globals that its code names."""

import functools
import itertools
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from restrike.data.values import is_tensor

# These bound the cost for a data set that holds its samples.
_MAX_MEMBERS = 256
_MAX_OBJECTS = 20_000
_PLAIN = (str, bytes, int, float, type(None), np.ndarray, np.generic)
# What these libraries hold draws nothing for a sample, and leads to the whole program.
_CLOSED = {"logging", "threading", "pytorch_lightning", "lightning", "lightning_fabric", "fsspec", "_pytest", "numpy"}
_GLOBAL = (np.random.rand.__self__, random.getstate.__self__)  # type: ignore[attr-defined]


def held_by(root: object, stop_at: Callable[[object], bool] = lambda value: False) -> Iterator[tuple[str, Any]]:
    """`root` and what it holds, nearest first, each with a path that is the same in every process."""
    waiting, seen = deque([("", root)]), {id(root): root}
    while waiting and len(seen) < _MAX_OBJECTS:
        path, value = waiting.popleft()
        yield path, value
        if stop_at(value) or is_generator(value):
            continue
        for name, inner in _inside(value):
            if id(inner) not in seen and not issubclass(type(inner), _PLAIN) and not is_tensor(inner):
                seen[id(inner)] = inner
                waiting.append((f"{path}.{name}", inner))
    yield from waiting


def is_generator(value: object) -> bool:
    """Whether `value` is a generator that can be seeded, other than the global ones."""
    torch = sys.modules.get("torch")
    kinds = (np.random.Generator, np.random.RandomState, random.Random, getattr(torch, "Generator", random.Random))
    if not issubclass(type(value), kinds) or isinstance(value, random.SystemRandom):
        return False
    return all(value is not other for other in (*_GLOBAL, getattr(torch, "default_generator", None)))


def comes_from(value: object, *packages: str) -> bool:
    """Whether `value` is one of these packages, a function or class in one, or an instance of such a class."""
    kind = type(value)
    if issubclass(kind, ModuleType):
        names = [vars(value).get("__name__")]
    elif issubclass(kind, FunctionType | type):
        names = [value.__module__]
    else:
        names = [base.__module__ for base in kind.__mro__]
    prefixes = tuple(f"{package}." for package in packages)
    return any(f"{name}.".startswith(prefixes) for name in names)


def _inside(value: Any) -> Iterator[tuple[object, object]]:
    kind = type(value)
    if issubclass(kind, ModuleType | type) or _is_closed(kind):
        return
    if issubclass(kind, dict):
        items = enumerate(list(itertools.islice(dict.items(value), _MAX_MEMBERS)))
        yield from ((key if isinstance(key, str) else number, member) for number, (key, member) in items)
    elif issubclass(kind, list | tuple):
        yield from enumerate(itertools.islice(value, _MAX_MEMBERS))
    elif issubclass(kind, functools.partial):
        yield from (("func", value.func), ("args", value.args), ("keywords", value.keywords))
    elif kind is MethodType:
        yield from (("self", value.__self__), ("func", value.__func__))
    elif kind is BuiltinMethodType:
        yield "self", value.__self__
    elif kind is FunctionType:
        yield from _used_by(value)
    else:
        yield from _attributes(value)


def _attributes(value: object) -> Iterator[tuple[str, object]]:
    try:
        own = object.__getattribute__(value, "__dict__")  # `getattr` could run the user's `__getattr__`.
    except AttributeError:
        own = {}
    yield from ((name, one) for name, one in list(own.items()) if not str(name).startswith("__"))
    for base in type(value).__mro__:
        if not _is_closed(base) and not comes_from(base, "builtins", "torch", "restrike", "typing", "abc"):
            for name, one in sorted(vars(base).items()):
                if type(one).__name__ == "member_descriptor":  # One of `__slots__`.
                    yield name, getattr(value, name, None)
                elif name in ("__call__", "__getitem__") or not name.startswith("__"):
                    yield name, one


def _used_by(function: FunctionType) -> Iterator[tuple[str, object]]:
    if _is_closed(function) or comes_from(function, "torch", "restrike"):
        return
    yield from (("defaults", function.__defaults__), ("keywords", function.__kwdefaults__))
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # The variable has no value yet.
            continue
    yield from ((name, function.__globals__.get(name)) for name in _names(function.__code__))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _is_closed(code: type | FunctionType) -> bool:
    return str(code.__module__).partition(".")[0] in _CLOSED or code.__module__ == "restrike.trainer"
