"""What a loader keeps from pass to pass in attributes: generators, counters, lists shuffled in place."""

import copy
import functools
import gc
import inspect
from collections.abc import Mapping
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from restrike.data.errors import warn_resume
from restrike.data.sources import kept_generators, methods
from restrike.data.sources.carried import carried_by
from restrike.data.sources.changes import MIB, Change, NotSaved, OtherStart, Watch, same, size_of, watch
from restrike.data.sources.kinds import (
    attributes_of,
    class_attributes,
    delete_attribute,
    is_blank,
    is_exactly,
    is_process_id,
    set_attribute,
)
from restrike.data.sources.own_state import copy_of_state, has_restorable_state
from restrike.data.sources.parts import Found, Part, Reach, Search, Stateful, is_map_style
from restrike.data.sources.torch_compat import is_torchdata

MAX_BYTES = 256 * MIB  # per attribute; anything larger is taken to be data, not position
MAX_SAMPLER_BYTES = 4096 * MIB
_MAX_LATE_BYTES = 16 * MIB  # with no first value to compare with, the whole is saved each time
_CHANGES = "changes"  # no path begins like this. Up to 0.1.2, whole values were saved beside the generators

AttributeState = dict[str, Any]  # by the path from the loader to the attribute


class Attributes:
    """Saves the attributes that have changed since the loader was first seen. The rest is its configuration."""

    def __init__(self, loader: object, *, order_only: bool = False) -> None:
        self._loader = loader
        self._order_only = order_only  # leaves out what loads and collates the samples
        self.capture()

    def capture(self) -> AttributeState:
        search = self._search()
        state, changes = kept_generators.capture(search, self._key), {}
        for part in self._parts(search):
            if _keeps_own_state(part) and (own := copy_of_state(part.owner)) is not None:
                state[f"{part.path}()"] = own
            for name, one in self._watches(part).items():
                try:
                    change = one.change(attributes_of(part.owner).get(name, one.original))
                except NotSaved:
                    if name not in part.notes.get("late", ()) or name in carried_by(type(part.owner)).collections:
                        _warn_not_saved(part, name)
                    continue
                if change and not _marks_a_cache(part, name):
                    changes[f"{part.path}.{name}"] = change
            for name, first in part.notes.get("reordered", {}).items():
                if id(attributes_of(part.owner).get(name)) != first:
                    _warn_not_saved(part, name)
        return {**state, _CHANGES: changes}

    def restore(self, state: AttributeState) -> None:
        self._restore_parts(state)
        if kept_generators.restore(self._search, self._key, state):  # which may have set other attributes too
            self._restore_parts(state)

    def _restore_parts(self, state: AttributeState) -> None:
        done: set[int] = set()
        # Paths go by position, so a list of parts has to be in its saved order before those are restored.
        while not all(self._restore_part(part, state, done) for part in self._parts(self._search())):
            pass

    def _restore_part(self, part: Part, state: AttributeState, done: set[int]) -> bool:
        """Returns whether the paths that lead through the part still hold."""
        if id(part.owner) in done:
            return True
        done.add(id(part.owner))
        watches, paths_hold = self._watches(part), True
        if _keeps_own_state(part) and f"{part.path}()" in state:
            load_own_state(part.owner, state[f"{part.path}()"])
        for name, one in watches.items():
            key, now = f"{part.path}.{name}", attributes_of(part.owner).get(name, one.original)
            if _CHANGES in state:
                change = state[_CHANGES].get(key)
            elif key in state:
                change = Change(value=state[key])
            elif part.reach is Reach.NEAR and size_of(now, MAX_BYTES) <= MAX_BYTES:
                change = None
            else:
                continue
            if change is None and _marks_a_cache(part, name):
                continue
            before = None
            if isinstance(now, list) and size_of(now[:8], MAX_BYTES) > MAX_BYTES:  # it holds parts
                before = list(map(id, now))
            try:
                value = one.restored(now, change)
            except OtherStart:
                warn_resume(
                    f"{type(part.owner).__name__}.{name} is not restored, so the data may come in another order: it "
                    "was saved as a change to its first value, and now begins as another. Build it the same each time."
                )
                continue
            if value is None and now is not None and name not in part.notes["known"]:
                delete_attribute(part.owner, name)
            elif value is not now:
                set_attribute(part.owner, name, value)
            paths_hold &= before is None or (isinstance(value, list) and before == list(map(id, value)))
        return paths_hold

    def _search(self) -> Search:
        return Search(Found(self._loader, ""))

    def _key(self, generator: Found) -> str | None:
        return None if self._leaves_out(generator) else generator.path

    def _parts(self, search: Search) -> list[Part]:
        return [part for part in search.parts if not part.opaque and not self._leaves_out(part)]

    def _leaves_out(self, one: Part | Found) -> bool:
        if not self._order_only:
            return False
        return one.holds_samples or (one.reach > Reach.NEAR and one.path.startswith((".collate_fn", ".worker_init_fn")))

    def _watches(self, part: Part) -> dict[str, Watch]:
        if part.holds_samples:
            return {}
        if "watches" not in (notes := part.notes):
            owner = part.owner
            samples = getattr(self._loader, "dataset", None) if is_map_style(self._loader) else None
            is_sampler = isinstance(owner, Sampler) or "sampler" in part.path
            only_counters = _is_a_librarys_helper(part)
            watches = {
                name: watch(
                    value,
                    MAX_SAMPLER_BYTES if is_sampler and not _is_table(value) else MAX_BYTES,
                    is_data=isinstance(owner, Dataset) and _is_table(value),  # a stream's samples
                )
                for name, value in {**class_attributes(type(owner)), **attributes_of(owner)}.items()
                if not (str(name).startswith("__") or value is samples or value is None or type(value) is bool)
                and (type(value) is int or not only_counters)
                and not _leads_back(value, owner)
            }
            own, carried = attributes_of(owner), carried_by(type(owner))
            for name in sorted(carried.numbers | carried.collections):
                if name not in watches and isinstance(own.get(name), bool | None):
                    watches[name] = watch(own.get(name), _MAX_LATE_BYTES)
                    notes.setdefault("late", set()).add(name)
            notes["watches"] = {name: one for name, one in watches.items() if one}
            notes["reordered"] = {
                name: id(own[name])
                for name in carried.reordered & watches.keys() & own.keys()
                if watches[name] is None or (isinstance(owner, Dataset) and _is_table(own[name]))
            }
            notes["blank"] = [name for name, value in attributes_of(owner).items() if is_blank(value)]
            notes["known"] = list(attributes_of(owner))
        return notes["watches"]


def _keeps_own_state(part: Part) -> bool:
    if not part.path or isinstance(part.owner, DataLoader | torch.nn.Module) or is_torchdata(part.owner):
        return False
    # A data module's or an optimizer's state is Lightning's to save, and a library's may be of any kind.
    if part.reach >= Reach.HELPERS and (part.holds_samples or methods.is_installed(type(part.owner))):
        return False
    return has_restorable_state(part.owner)


def load_own_state(owner: Stateful, state: object) -> None:
    if same(copy_of_state(owner), state):
        return
    # `load_state_dict` often sets a flag that makes the next `iter` skip ahead. We skip by ourselves, so undo that.
    flags = {name: value for name, value in attributes_of(owner).items() if isinstance(value, bool | None)}
    owner.load_state_dict(copy.deepcopy(state))
    if same(owner.state_dict(), state):
        loaded = {name: attributes_of(owner)[name] for name in flags}
        _set_all(owner, flags)
        if not same(owner.state_dict(), state):  # they were part of the state after all
            _set_all(owner, loaded)


def _set_all(owner: object, values: Mapping[str, object]) -> None:
    for name, value in values.items():
        set_attribute(owner, name, value)


def _is_table(value: object) -> bool:
    return type(value).__module__ in ("numpy", "torch") and getattr(value, "ndim", 0) > 1


def _is_a_librarys_helper(part: Part) -> bool:
    """Such as a file system or a tokenizer, whose lists and dicts are caches."""
    cls = type(part.owner)
    is_plain = issubclass(cls, Dataset | Sampler) or cls.__module__ in ("types", "argparse")
    return part.reach >= Reach.HELPERS and not is_plain and methods.is_installed(cls)


def _leads_back(value: object, owner: object) -> bool:
    """A watch lasts as long as its owner, so one that refers to the owner would keep both for ever."""
    if not is_exactly(value, list, tuple, dict):
        return False
    members = list(islice(value.values() if isinstance(value, dict) else value, 64))
    near = gc.get_referents(*members)
    near += gc.get_referents(*(one for one in near if type(one) is dict))
    is_code = any(inspect.isroutine(one) or isinstance(one, functools.partial) for one in members)
    return is_code or any(one is owner for one in (*members, *near))


def _marks_a_cache(part: Part, name: str) -> bool:
    """As in `self.shard, self.rows = number, load(number)`. Without the rows, the number must not be restored."""
    cls = type(part.owner)
    own, notes, carried = attributes_of(part.owner), part.notes, carried_by(cls)
    if is_process_id(name, own.get(name)):
        return True
    if name in notes.get("late", ()):
        if isinstance(own.get(name), int | float | None):
            return name not in carried.numbers
        if name not in carried.collections:
            return True
    elif part.reach < Reach.HELPERS or name in methods.counters_of(cls):
        return False
    unwatched = (methods.assigned_with(cls, name) & own.keys()) - notes["watches"].keys()
    filled = [own[other] for other in unwatched if other in notes["blank"] or other not in notes["known"]]
    return not all(map(is_blank, filled))


def _warn_not_saved(part: Part, name: str) -> None:
    if name not in (warned := part.notes.setdefault("warned", set())):
        warned.add(name)
        warn_resume(
            f"{type(part.owner).__name__}.{name} changes during training and is not saved, as it is a table of samples "
            f"or has over {MAX_BYTES // MIB} MiB ({MAX_SAMPLER_BYTES // MIB} in a sampler, {_MAX_LATE_BYTES // MIB} if "
            "made on first use). If later batches depend on that change, a resume is not exact. Shuffle a list of "
            "indices that `__init__` makes, or give the class a state_dict()."
        )
