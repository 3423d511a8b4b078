"""Finds the state that the user's code keeps: in its objects, its closures, its classes and its modules' globals."""

import contextlib
import functools
import inspect
import os
import sys
import sysconfig
import time
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from types import CodeType, FunctionType, MethodType, ModuleType

import torch
from torch.utils.data import DataLoader, Dataset

from restrike.compat.callbacks import callbacks_of
from restrike.compat.lightning import pl
from restrike.data.sources.protocol import is_registered
from restrike.data.sources.recipe import recipe_of
from restrike.testing.run import Attribute, Role, Snapshot
from restrike.testing.values import attributes_of, describe, is_collection, kind_of, members, size_of

MAX_VALUES = 100_000  # those nearest to the module, the callbacks and the data are read first
_MAX_DEPTH = 12
# These restore their own private attributes, and a mistake there would show in the run's results.
_FRAMEWORKS = {"restrike", "torch", "torchdata", "torchmetrics", "lightning", "lightning_fabric", "pytorch_lightning"}
# Objects from these packages are handles or belong to other programs, so they are not searched.
_OPAQUE = {"_pytest", "asyncio", "concurrent", "logging", "multiprocessing", "nvidia", "queue", "threading", "tqdm"}
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_DAY = 24 * 3600

Member = tuple[str, object, Role]  # its path, its value, and the role of its owner


def snapshot(trainer: pl.Trainer) -> Snapshot:
    walk, tracer = _Walk(), sys.gettrace()
    sys.settrace(None)  # tracing would make this several times as slow
    try:
        walk.visit(_roots(trainer))
        while walk.namespaces:  # globals come last, so that an object is named after its owner if it has one
            walk.visit(walk.namespaces.popleft())
    finally:
        sys.settrace(tracer)
    return walk.found


def _roots(trainer: pl.Trainer) -> list[Member]:
    datamodule = getattr(trainer, "datamodule", None)
    owners: dict[Role, Sequence[object]] = {
        "module": [trainer.lightning_module],
        "callback": [one for one in callbacks_of(trainer, pl.Callback) if not _is_framework(type(one))],
        "datamodule": [] if datamodule is None else [datamodule],
        "optimizer": [*trainer.optimizers, *(config.scheduler for config in trainer.lr_scheduler_configs)],
    }
    roots: dict[str, tuple[object, Role]] = {}
    for role, objects in owners.items():
        for owner in objects:
            name = type(owner).__name__
            roots[f"{name}#{len(roots)}" if name in roots else name] = (owner, role)
    roots.update(train_dataloader=(trainer.train_dataloader, "data"), val_dataloaders=(trainer.val_dataloaders, "data"))
    return [(name, *root) for name, root in roots.items()]


class _Walk:
    def __init__(self) -> None:
        self.found: Snapshot = {}
        self.namespaces: deque[list[Member]] = deque()
        self._seen: dict[int, object] = {}  # holding them keeps their ids unique
        self._classes: set[type] = set()

    def visit(self, roots: list[Member]) -> None:
        queue = deque((*root, _MAX_DEPTH) for root in roots)
        while queue and len(self.found) + len(self._seen) < MAX_VALUES:
            path, value, role, depth = queue.popleft()
            with contextlib.suppress(Exception):  # a proxy, or a collection that cannot be gone through
                kind = kind_of(value)
                if kind is not None and path not in self.found and not _is_time_of_day(value):
                    self.found[path] = Attribute(text=describe(value), kind=kind, role=role, size=size_of(value))
                if kind in (None, "collection") and depth and self._is_new(value):
                    queue.extend((*member, depth - 1) for member in self._members(path, value, role))

    def _is_new(self, value: object) -> bool:
        is_new = id(value) not in self._seen
        self._seen[id(value)] = value
        return is_new

    def _members(self, path: str, value: object, role: Role) -> Iterator[Member]:
        if is_collection(value):
            yield from ((path + key, member, role) for key, member in _objects_in(value))
        elif isinstance(value, ModuleType):
            self._note_globals(vars(value))
        elif isinstance(value, type):
            self._note_class(value)
        elif isinstance(value, MethodType):
            yield path, value.__self__, role
        elif isinstance(value, functools.partial):
            yield from ((f"{path}.{name}", getattr(value, name), role) for name in ("func", "args", "keywords"))
        elif isinstance(value, FunctionType):
            if _is_users(value.__globals__):
                self._note_globals(value.__globals__)
                yield from ((f"{path}.{name}", member, "global") for name, member in _closure(value))
        elif (recipe := recipe_of(value)) is not value:  # the rest of it belongs to its threads
            yield path, recipe, "data"
        elif not isinstance(value, pl.Trainer | pl.loggers.Logger) and _package(type(value)) not in _OPAQUE:
            self._note_class(type(value))
            is_data = isinstance(value, Dataset | DataLoader) or is_registered(value)
            yield from _attributes(path, value, "data" if is_data else role)

    def _note_class(self, kind: type) -> None:
        """Queues its class attributes. These include its methods, which lead on to their globals."""
        for base in (base for base in kind.__mro__ if base not in self._classes and not _is_framework(base)):
            methods = [inspect.unwrap(one) for one in vars(base).values() if isinstance(one, FunctionType)]
            is_users = any(_is_users(getattr(method, "__globals__", {})) for method in methods)
            if is_users or _is_users(getattr(sys.modules.get(base.__module__), "__dict__", {})):
                self.namespaces.append([(f"{base.__name__}.{name}", one, "global") for name, one in _named(vars(base))])
            self._classes.add(base)

    def _note_globals(self, namespace: dict[str, object]) -> None:
        if _is_users(namespace) and self._is_new(namespace):
            file = os.path.basename(str(namespace["__file__"]))
            self.namespaces.append([(f"{file}:{name}", value, "global") for name, value in _named(namespace)])


def _attributes(path: str, owner: object, role: Role) -> Iterator[Member]:
    if isinstance(owner, torch.nn.Module):
        layers = (*owner.named_children(), *owner.named_parameters(recurse=False), *owner.named_buffers(recurse=False))
        yield from ((f"{path}.{name}", value, role) for name, value in layers)
    if isinstance(owner, pl.LightningModule | pl.LightningDataModule):
        yield f"{path}.hparams", owner.hparams, role
    kind: type = owner.__class__
    used = _names_used_by(kind)
    is_reader = type(owner).__module__.startswith("restrike.data.readers")  # it holds the user's data set
    for name, value in _named(attributes_of(owner)):
        if used is None or name in used or not name.startswith("_") or (is_reader and kind_of(value) is None):
            yield f"{path}.{name}", value, role


def _objects_in(collection: Collection[object], depth: int = 3) -> Iterator[tuple[str, object]]:
    """The objects and generators in it. The collection's own text covers its other members."""
    for key, member in members(collection):
        kind = kind_of(member)
        if kind in (None, "generator"):
            yield key, member
        elif depth and is_collection(member):
            yield from ((key + inner_key, inner) for inner_key, inner in _objects_in(member, depth - 1))


def _named(namespace: Mapping[str, object]) -> list[tuple[str, object]]:
    return [(name, value) for name, value in list(namespace.items()) if not str(name).startswith("__")]


def _closure(function: FunctionType) -> Iterator[tuple[str, object]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # a variable that has no value yet
            yield name, cell.cell_contents
    yield from _named(vars(function))


@functools.lru_cache(maxsize=1024)
def _names_used_by(kind: type) -> frozenset[str] | None:
    """What the methods outside the frameworks mention. None for a class that has nothing from a framework."""
    if not any(map(_is_framework, kind.__mro__)):
        return None
    methods = [one for base in kind.__mro__ if not _is_framework(base) for one in vars(base).values()]
    functions = [inspect.unwrap(one) for one in methods if isinstance(one, FunctionType)]
    functions += [one.fget for one in methods if isinstance(one, property)]
    return frozenset(name for one in functions if isinstance(one, FunctionType) for name in _names_in(one.__code__))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _is_framework(kind: type) -> bool:
    return _package(kind) in _FRAMEWORKS


def _is_users(namespace: dict[str, object]) -> bool:
    file, package = namespace.get("__file__"), str(namespace.get("__name__")).partition(".")[0]
    installed = not isinstance(file, str) or file.startswith(_INSTALLED) or "site-packages" in file
    return not installed and package not in _FRAMEWORKS


def _is_time_of_day(value: object) -> bool:
    """Other clocks are recognised by differing between two unbroken runs, but a time in whole seconds may not."""
    return (type(value) is int or type(value) is float) and time.time() - _DAY < value < time.time() + _DAY
