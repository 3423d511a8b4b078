"""The one search of users' objects. It finds what a loader or a model is made of, and the generators in there."""

import functools
import gc
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from types import BuiltinMethodType, CellType, FunctionType, GeneratorType, MethodType
from typing import Any, NamedTuple, Protocol, TypeGuard

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from restrike.data.pipeline import Pipeline, PipelineIterator
from restrike.data.sources import methods, random_state
from restrike.data.sources.kinds import CONTAINERS, Kind, attributes_of, class_attributes, kind_of, length_of
from restrike.data.sources.kinds import members_of as all_members
from restrike.data.sources.long_collections import LONG, holds_only_samples, members_with_state
from restrike.data.sources.torch_compat import LIVE_ITERATOR

_NEAR_DEPTH = 8
_WRAPPERS = (CellType, GeneratorType, set, frozenset)  # other hidden objects, such as threads, lead everywhere

# What is noted of each object, by the id of its anchor and the path from there. A sampler may outlive many loaders.
_notes: dict[int, dict[str, dict[str, Any]]] = {}
_pinned: list[object] = []  # anchors that cannot be referred to weakly, so that their ids are not used again


class Stateful(Protocol):
    def state_dict(self) -> object: ...

    def load_state_dict(self, state: object, /) -> object: ...


class Reach(IntEnum):
    """The rounds of a search. An object has the path by which it was first found."""

    NEAR = 0  # all that 0.1.2 searched. Its paths and its order are in files, so its limits must stay as they are
    DEEP = 1  # parts at any depth and among any number of members
    HELPERS = 2  # other objects, and what they hold
    CODE = 3  # closures and globals, which have no path that a file could hold


@dataclass(frozen=True, eq=False)
class Part:
    path: str
    owner: Any
    holds_samples: bool  # a map-style data set, or something inside one
    opaque: bool  # a pipeline, whose position alone decides its batches, so its attributes are not searched
    reach: Reach
    parent: "Part | None" = field(repr=False)
    attribute: str  # of the parent, in which this part was found

    @property
    def notes(self) -> dict[str, Any]:
        """A place for what must be remembered of the owner for as long as it lives."""
        anchor = self
        while not type(anchor.owner).__weakrefoffset__ and anchor.parent:
            anchor = anchor.parent
        if (key := id(anchor.owner)) not in _notes:
            _notes[key] = {}
            if type(anchor.owner).__weakrefoffset__:
                weakref.finalize(anchor.owner, _notes.pop, key)
            else:
                _pinned.append(anchor.owner)
        return _notes[key].setdefault(self.path[len(anchor.path) :], {})


class Found(NamedTuple):
    """A value, and the way to it."""

    value: Any
    path: str
    holds_samples: bool = False
    reach: Reach = Reach.NEAR
    depth: int = _NEAR_DEPTH  # the levels left to the first round
    parent: Part | None = None
    attribute: str = ""


class Search:
    """Searches `roots`. `owners`, such as the model, are searched only because they are named here, by their paths."""

    def __init__(self, *roots: Found, owners: Iterable[str] = (), until: Reach = Reach.HELPERS) -> None:
        self.parts: list[Part] = []
        self.generators: list[Found] = []  # one for each path, so a generator may be here twice
        self._owners = set(owners)
        self._seen: dict[int, object] = {}  # by id, which stays theirs while they are held here
        self._hidden: list[Found] | None = None
        self._waiting: list[list[Found]] = [list(roots), [], [], []]
        for reach in list(Reach)[: until + 1]:
            self._run(reach)

    def hidden_generators(self) -> list[Found]:
        """Those that only a closure, a global or a running iterator holds. Each has a description for a path."""
        if self._hidden is None:
            parts, generators = self.parts, self.generators
            self.parts, self.generators = [], []
            for cls in dict.fromkeys(type(part.owner) for part in parts):
                self._waiting[Reach.CODE] += [Found(value, name) for name, value in methods.used_by(cls)]
            self._run(Reach.CODE)
            known = {id(one.value) for one in generators}
            self._hidden = list({id(one.value): one for one in self.generators if id(one.value) not in known}.values())
            self.parts, self.generators = parts, generators
        return self._hidden

    def _run(self, reach: Reach) -> None:
        stack, self._waiting[reach] = self._waiting[reach][::-1], []
        while stack:
            found = stack.pop()
            if id(found.value) in self._seen:
                continue
            kind = Kind.PART if found.path in self._owners else kind_of(type(found.value))
            if kind is Kind.GENERATOR:
                if not random_state.is_global(found.value):
                    self.generators.append(found._replace(reach=max(reach, Reach.DEEP)))
            elif kind is Kind.LEAF:
                continue
            elif (needed := _reach_needed(found, kind)) > reach:
                self._waiting[needed].append(found)
            else:
                if kind is not Kind.CONTAINER or reach is not Reach.NEAR:
                    self._seen[id(found.value)] = found.value
                stack += reversed(list(self._inside(found, kind, reach)))

    def _inside(self, found: Found, kind: Kind, reach: Reach) -> Iterator[Found]:
        value, path, holds_samples, _, depth, parent, attribute = found
        if reach is Reach.CODE and kind is not Kind.CONTAINER:
            code = value if isinstance(value, FunctionType) else type(value)
            yield from (Found(one, name) for name, one in methods.used_by(code))
            if isinstance(value, _WRAPPERS):
                yield Found(gc.get_referents(value), path)
            if isinstance(value, staticmethod | classmethod | property):
                yield Found(value.fget if isinstance(value, property) else value.__func__, path)
        if kind in (Kind.PART, Kind.HELPER):
            holds_samples |= isinstance(value, Dataset) and not isinstance(value, IterableDataset)
            holds_samples |= kind is Kind.HELPER and hasattr(type(value), "train_dataloader")  # a data module
            opaque = isinstance(value, Pipeline | PipelineIterator)
            part = Part(path, value, holds_samples, opaque, reach, parent, attribute)
            self.parts.append(part)
            if not opaque:
                yield from self._attributes(part, depth - 1)
        if issubclass(type(value), (*CONTAINERS, np.ndarray)):
            earliest = reach if kind is Kind.CONTAINER else max(reach, Reach.DEEP)
            for key, member in _members(value):
                if _may_hold_state(member):
                    yield Found(member, f"{path}.{key}", holds_samples, earliest, depth - 1, parent, attribute)

    def _attributes(self, part: Part, depth: int) -> Iterator[Found]:
        owner, path, reach = part.owner, part.path, part.reach
        is_owner, own = path in self._owners, attributes_of(owner)
        if is_map_style(owner):
            yield Found(owner.dataset, f"{path}.dataset", True, reach, depth, part, "dataset")
        for name, value in list(own.items()):
            if not _may_hold_state(value):
                continue
            # Sharding adds a layer, and paths must be the same with and without it.
            inner = path if name == "unsharded" else f"{path}.{name}"
            found = Found(value, inner, part.holds_samples, reach, depth, part, name)
            if kind_of(type(value)) is Kind.GENERATOR:
                if reach is Reach.NEAR or not random_state.is_global(value):
                    self.generators.append(found)
            elif is_owner and name.startswith("_"):
                yield found._replace(reach=Reach.HELPERS)
            # torch's live iterator, and Lightning's record of the constructor's arguments, repeat the other members.
            elif not (name == LIVE_ITERATOR or str(name).startswith("__")):
                yield found
        for name, value in (*class_attributes(type(owner)).items(), *_bound_in(owner).items()):
            if name not in own and _may_hold_state(value):
                yield Found(value, f"{path}.{name}", part.holds_samples, Reach.HELPERS, 0, part, name)


def parts_of(root: object, *, holds_samples: bool = False) -> list[Part]:
    """Samplers, data sets, transforms and inner loaders; but not other objects, which may lead to other loaders."""
    return Search(Found(root, "", holds_samples), until=Reach.DEEP).parts


def owner_roots(owners: Mapping[str, object], reach: Reach) -> list[Found]:
    return [
        Found(owner, path, reach=reach, depth=_NEAR_DEPTH - 1) for path, owner in owners.items() if owner is not None
    ]


def has_state(thing: object) -> TypeGuard[Stateful]:
    return callable(getattr(thing, "state_dict", None)) and callable(getattr(thing, "load_state_dict", None))


def is_map_style(loader: object) -> TypeGuard[DataLoader[object]]:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def _reach_needed(found: Found, kind: Kind) -> Reach:
    if kind is Kind.HIDDEN:
        return Reach.CODE
    if kind is Kind.HELPER:
        return Reach.HELPERS
    is_near = kind is Kind.PART or (type(found.value) in (list, tuple, dict) and len(found.value) <= LONG)
    return max(found.reach, Reach.NEAR if is_near and found.depth > 0 else Reach.DEEP)


def _may_hold_state(value: object) -> bool:
    kind = kind_of(type(value))
    if kind is Kind.CONTAINER:
        return value.dtype.kind == "O" if isinstance(value, np.ndarray) else length_of(value) > 0
    return kind is not Kind.LEAF


def _members(container: object) -> Iterable[tuple[object, object]]:
    if length_of(container) > LONG:
        members = members_with_state(container)
    elif holds_only_samples(container):
        return ()
    else:
        members = (
            iter(list(dict.items(container))) if isinstance(container, dict) else enumerate(all_members(container))
        )
    if not isinstance(container, dict):
        return members
    return ((key if _is_a_name(key) else number, member) for number, (key, member) in enumerate(members))


def _is_a_name(key: object) -> bool:
    """An address would be another in the next process. Optimizers use tensors, whose text is slow to make."""
    return not isinstance(key, torch.Tensor) and " at 0x" not in str(key)


def _bound_in(owner: object) -> dict[str, object]:
    if isinstance(owner, functools.partial):
        return {"func": owner.func, "args": owner.args, "keywords": owner.keywords}
    if isinstance(owner, MethodType):
        return {"self": owner.__self__, "func": owner.__func__}
    return {"self": owner.__self__} if isinstance(owner, BuiltinMethodType) else {}
