"""What the search of users' objects makes of each type, and how it reads an object without running its code."""

import argparse
import functools
import os
import sys
import threading
from collections import OrderedDict, UserDict, UserList, deque
from collections.abc import Callable, Collection
from enum import Enum, auto
from types import BuiltinMethodType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, TypeGuard, TypeVar

import numpy as np
import torch

from restrike.data.sources import random_state
from restrike.data.types import NotIterable

T = TypeVar("T")
SCALARS = frozenset({int, float, str, bool, type(None)})
CONTAINERS = (list, tuple, dict, deque)
_VALUES = (int, float, complex, str, bytes, bytearray, range, type(None), np.generic, torch.Tensor, type, ModuleType)
_STANDARD_HOLDERS = (SimpleNamespace, argparse.Namespace, UserDict, UserList, MethodType, BuiltinMethodType)


class Kind(Enum):
    LEAF = auto()  # a plain value; or the model, the trainer, a logger or an object of ours, which lead far away
    GENERATOR = auto()
    CONTAINER = auto()
    PART = auto()  # can be called, iterated or indexed, as the parts of a loader can
    HELPER = auto()  # any other object with attributes
    HIDDEN = auto()  # has no place that a path could name: a function, a set, a running iterator


def per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """A cache. mypy does not take classes for hashable."""
    return functools.lru_cache(maxsize=4096)(function)


@per_class
def kind_of(cls: type) -> Kind:
    if issubclass(cls, _VALUES) or hasattr(cls, "training_step"):
        return Kind.LEAF
    if any(base.__module__ == "unittest.mock" for base in cls.__mro__):  # it grows with each question about its state
        return Kind.LEAF
    if random_state.is_generator_type(cls):
        return Kind.GENERATOR
    if issubclass(cls, threading.local):
        return Kind.HELPER
    is_function = hasattr(cls, "__get__") and not hasattr(cls, "__set__")
    if cls.__dictoffset__ and cls.__weakrefoffset__ and not is_function and cls is not OrderedDict:
        is_callable = any("__call__" in vars(base) for base in cls.__mro__)
        if (
            is_callable
            or hasattr(cls, "__iter__")
            or (hasattr(cls, "__getitem__") and not issubclass(cls, NotIterable))
        ):
            return Kind.PART
    if issubclass(cls, (*CONTAINERS, np.ndarray)):
        return Kind.CONTAINER
    if package_of(cls) == "restrike" or hasattr(cls, "progress_bar_callback") or hasattr(cls, "log_hyperparams"):
        return Kind.LEAF
    if package_of(cls) in sys.stdlib_module_names and not issubclass(cls, (*_STANDARD_HOLDERS, functools.partial)):
        return Kind.HIDDEN
    return Kind.HELPER


def is_exactly(value: object, *containers: type) -> TypeGuard[Collection[object]]:
    """A subclass may hold more than its members."""
    return type(value) in containers


def package_of(definition: object) -> str:
    return str(getattr(definition, "__module__", "")).partition(".")[0]


def attributes_of(owner: object) -> dict[str, object]:
    """Those in its `__dict__` and in its `__slots__`. Only read the result."""
    cls: type = type(owner)
    if issubclass(cls, threading.local):  # this thread's
        return vars(owner)
    own = object.__getattribute__(owner, "__dict__") if cls.__dictoffset__ else {}
    if not (slots := _slots_of(cls)):
        return own
    own = dict(own)
    for name, slot in slots.items():
        try:
            own[name] = slot.__get__(owner)
        except AttributeError:  # not set yet
            continue
    return own


def set_attribute(owner: object, name: str, value: object) -> None:
    cls: type = type(owner)
    if slot := _slots_of(cls).get(name):
        slot.__set__(owner, value)
    else:
        vars(owner)[name] = value


def delete_attribute(owner: object, name: str) -> None:
    cls: type = type(owner)
    if slot := _slots_of(cls).get(name):
        slot.__delete__(owner)
    else:
        del vars(owner)[name]


@per_class
def class_attributes(cls: type) -> dict[str, object]:
    """The generators and numbers that an instance reads from its class until it sets its own."""
    members = {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()}
    return {
        name: value
        for name, value in members.items()
        if not name.startswith("__") and (type(value) in (int, float) or random_state.is_generator_type(type(value)))
    }


def members_of(container: object) -> list[object]:
    if isinstance(container, np.ndarray):
        return list(container.flat) if container.dtype.kind == "O" else []
    if isinstance(container, dict):
        return list(container.values() if type(container) is OrderedDict else dict.values(container))
    return list(base_of(container).__iter__(container))


def length_of(container: object) -> int:
    return container.size if isinstance(container, np.ndarray) else base_of(container).__len__(container)


def base_of(container: object) -> Any:
    """A subclass's own methods may load data, or raise."""
    cls = type(container)
    return cls if cls in CONTAINERS else next(base for base in CONTAINERS if issubclass(cls, base))


def is_blank(value: object) -> bool:
    """Whether it may be waiting to be filled: a scalar such as None, or a container of nothing but None."""
    if type(value) in SCALARS:
        return True
    if kind_of(type(value)) is not Kind.CONTAINER or not isinstance(value, list | dict):
        return False
    return all(member is None for member in (dict.values(value) if isinstance(value, dict) else list.__iter__(value)))


def is_process_id(name: object, value: object) -> bool:
    """As in `if self.pid != os.getpid()`, which finds a fork. A container's ids are as low as counters are."""
    is_named = "pid" in str(name).lower() or "process" in str(name).lower().split("_")
    return type(value) is int and value == os.getpid() and is_named


@per_class
def _slots_of(cls: type) -> dict[str, MemberDescriptorType]:
    declared = [base for base in cls.__mro__ if "__slots__" in vars(base)]
    return {name: slot for base in declared for name, slot in vars(base).items() if type(slot) is MemberDescriptorType}
