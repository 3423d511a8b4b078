"""Tells whether the user's code in a stream may keep something from one sample to the next, as a packer does."""

import functools
from collections import deque
from contextlib import suppress
from types import CellType, FunctionType, MethodType

from restrike.data.sources import methods
from restrike.data.sources.kinds import attributes_of
from restrike.data.sources.parts import Found, Search

_ENTRY_POINTS = ["__call__", "__iter__", "__next__", "__getitem__"]
_CHANGING_CALLS = {"add", "append", "appendleft", "clear", "extend", "insert", "pop", "popleft", "setdefault", "update"}


def users_code_remembers(root: object) -> bool:
    """Read from bytecode. It errs towards True, which costs only a fast-forward."""
    things: list[tuple[object, list[str]]] = [(part.owner, _ENTRY_POINTS) for part in Search(Found(root, "")).parts]
    seen: set[tuple[int, FunctionType]] = set()
    for thing, names in things:  # which grows
        functions, held = _code_of(thing, names)
        things += [(one, []) for one in held if isinstance(one, FunctionType) and not isinstance(thing, FunctionType)]
        for function in functions:
            if methods.is_installed(function) or (id(thing), function) in seen:
                continue
            seen.add((id(thing), function))
            used = methods.names_in(function.__code__)
            outer = [*_outer_values(function), *(held if isinstance(thing, functools.partial) else [])]
            outer += [value for name, value in _attributes(thing).items() if name in used]
            if _changes(function, any(isinstance(one, list | dict | set | deque) for one in outer)):
                return True
            things += [(one, [*_ENTRY_POINTS, *used]) for one in outer if _is_users(one)]
    return False


def _code_of(thing: object, names: list[str]) -> tuple[list[FunctionType], list[object]]:
    """The functions that may run when `thing` is used by these names, and the values that it holds."""
    if isinstance(thing, FunctionType):
        return [thing], []
    if isinstance(thing, functools.partial):
        return _code_of(thing.func, names)[0], [*thing.args, *thing.keywords.values()]
    if isinstance(thing, MethodType):
        return methods.reached_from(type(thing.__self__), [thing.__name__]), []
    return methods.reached_from(type(thing), names), list(attributes_of(thing).values())


def _attributes(thing: object) -> dict[str, object]:
    return attributes_of(thing.__self__ if isinstance(thing, MethodType) else thing)


def _outer_values(function: FunctionType) -> list[object]:
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for _, value in methods.used_by(function):
        with suppress(ValueError):  # an empty cell
            values.append(value.cell_contents if isinstance(value, CellType) else value)
    return values


def _changes(function: FunctionType, reaches_a_container: bool) -> bool:
    code = function.__code__
    for one in methods.instructions(code):
        if one.opname in ("STORE_ATTR", "STORE_GLOBAL"):
            return True
        if one.opname == "STORE_DEREF" and one.argval in code.co_freevars:
            return True
        if reaches_a_container and one.opname in ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"):
            return True
    return reaches_a_container and not _CHANGING_CALLS.isdisjoint(methods.names_in(code))


def _is_users(value: object) -> bool:
    return isinstance(value, FunctionType | MethodType | functools.partial) or not methods.is_installed(type(value))
