"""Saves and restores the generators that a search finds, also those that the user's code makes on first use."""

import copy
import os
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any

import numpy as np
import torch

from restrike.data.errors import warn_resume
from restrike.data.sources import methods, random_state, sequences
from restrike.data.sources.changes import MIB, size_of
from restrike.data.sources.devices import devices_of, map_leaves, on_devices
from restrike.data.sources.kinds import attributes_of, delete_attribute, is_blank, is_process_id, set_attribute
from restrike.data.sources.parts import Found, Part, Search

_LAZY = "made lazily"  # no path begins like this
_MARK = "restrike.made"
_ABSENT = object()
_GROWING = (list, dict, OrderedDict, defaultdict)
_MOST_BYTES = 16 * MIB  # of each value that is made along with a generator
# A resume calls these again, and so makes anew what they make.
_REPEATED = (
    *("__iter__", "set_epoch", "setup", "train_dataloader", "val_dataloader"),
    *("on_fit_start", "on_train_start", "on_train_epoch_start", "on_validation_start", "on_validation_epoch_start"),
)

Key = Callable[[Found], str | None]  # under which a generator is saved; None to leave it out
Recipe = dict[str, tuple[object, list[str]]]  # by attribute: its value with generators described, and its devices


def capture(search: Search, key: Key) -> dict[str, object]:
    kept = [one for one in search.generators if key(one) is not None]
    generators = {id(one.value): one.value for one in kept}
    states = {number: random_state.get_state(generator) for number, generator in generators.items()}
    state = {str(key(one)): states[id(one.value)] for one in kept}
    state |= {name: sequences.get_state(one.value) for one in sequences.found_by(search) if (name := key(one))}
    _note_first_sight(search)
    recipes: dict[str, dict[str, Recipe | None]] = {}
    for part, name in _made_lazily(kept):
        recipe = _recipe(part.owner, name)
        if recipe is not None or _is_made_by_a_step(part.owner, name):
            recipes.setdefault(part.path, {})[name] = recipe
            if recipe is None:
                _warn_of_lazy(part, name, "cannot be restored")
    return {**state, _LAZY: recipes} if recipes else state


def restore(searched: Callable[[], Search], key: Key, state: Mapping[str, Any]) -> bool:
    """Returns whether it made a generator, or took one away."""
    search = searched()
    _note_first_sight(search)
    if rebuilt := _take_back(search, key, state) | _make(search, state.get(_LAZY, {})):
        search = searched()
    for one in sequences.found_by(search):
        if (name := key(one)) and name in state:
            with _if_of_the_saved_kind(one):
                sequences.set_state(one.value, state[name])
    wanted = [(one, state[name]) for one in search.generators if (name := key(one)) and name in state]
    before = [random_state.state_key(one.value) for one, _ in wanted]
    moved: dict[bytes, random_state.Generator] = {}
    for (one, saved), old in zip(wanted, before, strict=True):
        with _if_of_the_saved_kind(one):
            random_state.set_state(one.value, saved)
        if random_state.state_key(one.value) != old:
            moved.setdefault(old, one.value)
    # A partner in a closure or a global has no path. Left behind, it would no longer be in step.
    for one in search.hidden_generators() if moved else ():
        if partner := moved.get(random_state.state_key(one.value)):
            random_state.set_state(one.value, random_state.get_state(partner))
    return rebuilt


@contextmanager
def _if_of_the_saved_kind(generator: Found) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, KeyError, RuntimeError, AttributeError):
        warn_resume(
            f"The generator at {generator.path.lstrip('.')} is of another kind, or on another device, than the saved "
            "one. It starts afresh, so the run does not go on bit for bit."
        )


def _note_first_sight(search: Search) -> None:
    for part in search.parts:
        if "filled" not in (notes := part.notes):
            notes["filled"] = {
                name: _length(one) for name, one in attributes_of(part.owner).items() if not is_blank(one)
            }


def _length(value: object) -> int:
    return len(value) if type(value) in _GROWING else 0  # type: ignore[arg-type]


def _made_lazily(generators: list[Found]) -> list[tuple[Part, str]]:
    """The attributes that lead to a generator, and were blank or shorter when their owner was first seen."""
    holding: dict[tuple[Part, str], None] = {}
    for one in generators:
        inner: Found | Part = one
        while inner.parent is not None and (inner.parent, inner.attribute) not in holding:
            holding[inner.parent, inner.attribute] = None
            inner = inner.parent
    own = [(part, name) for part, name in holding if name in attributes_of(part.owner)]
    return [(part, name) for part, name in own if part.notes["filled"].get(name, -1) < _length(_get(part, name))]


def _get(part: Part, name: str) -> object:
    return attributes_of(part.owner).get(name)


def _recipe(owner: object, name: str) -> Recipe | None:
    """With the generator in place, the code that makes it is passed over. So this has all that such code sets."""
    own, recipe = attributes_of(owner), {}
    for other in sorted({name, *methods.assigned_with(type(owner), name)} & own.keys()):
        value = {_MARK: None} if is_process_id(other, own[other]) else own[other]
        described = map_leaves(dict(value) if type(value) is defaultdict else value, _described)
        if size_of(described, _MOST_BYTES) > _MOST_BYTES:
            return None
        recipe[other] = (described, devices_of(described))
    return recipe


def _described(value: object) -> object:
    if random_state.is_generator(value):
        return {_MARK: random_state.describe(value)}
    if type(value) is int and value == os.getpid() > 64:  # under any name, unless a counter may be as high
        return {_MARK: None}
    if type(value) is np.ndarray:
        return value.copy() if value.nbytes <= _MOST_BYTES else value
    return value.detach().clone() if type(value) is torch.Tensor and value.numel() <= _MOST_BYTES else value


def _built(value: object) -> object:
    if type(value) is dict and _MARK in value:
        return os.getpid() if value[_MARK] is None else random_state.new_generator(*value[_MARK])
    if isinstance(value, dict):
        return {key: _built(member) for key, member in value.items()}
    if type(value) is list:
        return list(map(_built, value))
    return tuple(map(_built, value)) if type(value) is tuple else value


def _is_made_by_a_step(owner: object, name: str) -> bool:
    cls = type(owner)
    repeated = methods.reached_from(cls, _REPEATED)
    if setters := [one for one, names in methods.assignments(cls).items() if name in names]:
        return any(one not in repeated for one in setters)
    is_filled_again = any(name in methods.names_in(one.__code__) for one in repeated)
    return bool(_length(attributes_of(owner)[name])) and not is_filled_again and not methods.is_installed(cls)


def _completed(present: object, built: object) -> object:
    """What is there stays, since other objects may hold it too."""
    if isinstance(present, dict) and isinstance(built, dict):
        completed = copy.copy(present)
        completed.update({key: member for key, member in built.items() if present.get(key) is None})
        return completed
    if isinstance(present, list) and isinstance(built, list) and len(present) <= len(built):
        return [new if old is None else old for old, new in zip_longest(present, built)]
    return built


def _make(search: Search, recipes: Mapping[str, Mapping[str, Recipe | None]]) -> bool:
    made = False
    for part in (part for part in search.parts if part.path in recipes):
        for name, recipe in recipes[part.path].items():
            own = dict(attributes_of(part.owner))
            is_shorter = recipe is not None and 0 < _length(own.get(name)) < _length(recipe[name][0])
            if not (is_blank(own.get(name)) or is_shorter):
                continue
            if recipe is None:
                _warn_of_lazy(part, name, "is not restored")
                continue
            blank = {other: value for other, value in recipe.items() if other == name or is_blank(own.get(other))}
            part.notes.setdefault("replaced", {})[name] = {other: own.get(other, _ABSENT) for other in blank}
            for other, (described, devices) in blank.items():
                set_attribute(part.owner, other, _completed(own.get(other), _built(on_devices(described, devices))))
            made = True
    return made


def _take_back(search: Search, key: Key, state: Mapping[str, object]) -> bool:
    """Undoes `_make` for an earlier state, in which the user's code had yet to make the generator."""
    taken = False
    for one in search.generators:
        if one.parent is None or key(one) is None or key(one) in state:
            continue
        for name, value in one.parent.notes.get("replaced", {}).pop(one.attribute, {}).items():
            taken = True
            if value is _ABSENT:
                delete_attribute(one.parent.owner, name)
            else:
                set_attribute(one.parent.owner, name, value)
    return taken


def _warn_of_lazy(part: Part, name: str, verdict: str) -> None:
    if (name, verdict) not in (warned := part.notes.setdefault("warned", set())):
        warned.add((name, verdict))
        warn_resume(
            f"{type(part.owner).__name__}.{name} holds a random generator that {verdict}, so a resume is not bit for "
            "bit: it is made on first use, inside or along with objects that cannot be saved. Make it in `__init__`."
        )
