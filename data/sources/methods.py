"""What users' functions do with attributes and globals, read from their bytecode without running them."""

import dis
import functools
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from itertools import pairwise
from types import CodeType, FunctionType, ModuleType

from restrike.data.sources.kinds import package_of, per_class

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})
_FRAMEWORKS = {"torch", "pytorch_lightning", "lightning", "lightning_fabric", "torchmetrics", "restrike", "builtins"}
CONSTRUCTORS = ("__init__", "__post_init__")
_SHUFFLES = ("SWAP", "ROT_", "LOAD_FAST", "LOAD_DEREF")  # the instructions between a sum and its assignment


def is_installed(definition: object) -> bool:
    """Whether a module, a class or a function is a library's, and not the user's own."""
    is_module = isinstance(definition, ModuleType)
    return _is_installed(str(getattr(definition, "__name__" if is_module else "__module__", "")))


@functools.cache
def _is_installed(module: str) -> bool:
    if module.partition(".")[0] in (*_FRAMEWORKS, *sys.stdlib_module_names):
        return True
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return file.startswith(_INSTALLED) or "site-packages" in file or "dist-packages" in file


@per_class
def methods_of(cls: type) -> dict[str, list[FunctionType]]:
    """By name, with those that they override and with properties; but none of torch's, Lightning's or ours."""
    found: dict[str, list[FunctionType]] = {}
    for base in (base for base in cls.__mro__ if package_of(base) not in _FRAMEWORKS):
        for name, member in vars(base).items():
            if isinstance(member, property | functools.cached_property):
                member = member.fget if isinstance(member, property) else member.func
            is_method = isinstance(member, FunctionType | staticmethod | classmethod)
            if is_method and isinstance(function := inspect.unwrap(member), FunctionType):
                found.setdefault(name, []).append(function)
    return found


def reached_from(cls: type, names: Iterable[str]) -> list[FunctionType]:
    """The named methods, and the other methods and the user's functions that they may call."""
    own = methods_of(cls)
    reached = [function for name in names for function in own.get(name, ())]
    for function in reached:  # which grows
        for name in names_in(function.__code__):
            if name == "__init__":  # of a helper that the method makes
                continue
            other = function.__globals__.get(name)
            called = [other] if isinstance(other, FunctionType) and not is_installed(other) else []
            reached += [one for one in (*own.get(name, ()), *called) if one not in reached]
    return reached


@functools.lru_cache(maxsize=4096)
def instructions(code: CodeType) -> list[dis.Instruction]:
    """With those of its comprehensions and inner functions."""
    return [one for inner in _codes(code) for one in dis.get_instructions(inner) if one.opname != "EXTENDED_ARG"]


def assigned_by(function: FunctionType) -> set[str]:
    """Each `x` in `something.x = ...`."""
    return {one.argval for one in instructions(function.__code__) if one.opname == "STORE_ATTR"}


@per_class
def assignments(cls: type) -> dict[FunctionType, set[str]]:
    """What each method but the constructor assigns."""
    later = [one for name, own in methods_of(cls).items() if name not in CONSTRUCTORS for one in own]
    return {function: names for function in later if (names := assigned_by(function))}


def assigned_with(cls: type, name: str) -> set[str]:
    """The attributes that are set by the methods that set this one."""
    return {other for names in assignments(cls).values() if name in names for other in names}


@per_class
def counters_of(cls: type) -> set[str]:
    """Each `x` in `something.x += ...` and in `something.x = ... + ...`."""
    return {
        following.argval
        for function in assignments(cls)
        for code in [[one for one in instructions(function.__code__) if not one.opname.startswith(_SHUFFLES)]]
        for one, following in pairwise(code)
        if following.opname == "STORE_ATTR" and one.opname.startswith(("BINARY_OP", "BINARY_ADD", "INPLACE"))
    }


def appends(cls: type) -> bool:
    """Whether any of its methods adds to a list."""
    names = {name for own in methods_of(cls).values() for one in own for name in names_in(one.__code__)}
    return bool(names & {"append", "extend"})


def used_by(definition: type | FunctionType) -> Iterator[tuple[str, object]]:
    """A class's members, or a function's closure, defaults and globals, each with its name. No library's globals."""
    if isinstance(definition, type):
        for base in (base for base in definition.__mro__ if not is_installed(base)):
            yield from ((f"{base.__name__}.{name}", one) for name, one in vars(base).items() if name != "__dict__")
        return
    code, where = definition.__code__, definition.__qualname__
    for name, cell in zip(code.co_freevars, definition.__closure__ or (), strict=True):
        yield f"`{name}` in the closure of {where}", cell
    yield (
        f"a default or an attribute of {where}",
        (definition.__defaults__, definition.__kwdefaults__, vars(definition)),
    )
    if is_installed(definition):
        return
    scopes, seen = [definition.__globals__], set()
    for scope in scopes:  # which grows, for `module.name` and `Class.name`
        for name, value in [(name, scope[name]) for name in names_in(code) if name in scope]:
            if not issubclass(type(value), ModuleType | type):
                yield f"the global `{name}` that {where} uses", value
            elif id(value) not in seen and not is_installed(value):
                seen.add(id(value))
                scopes.append(dict(vars(value)))


def _codes(code: CodeType) -> list[CodeType]:
    return [code, *(inner for value in code.co_consts if isinstance(value, CodeType) for inner in _codes(value))]


def names_in(code: CodeType) -> list[str]:
    return [name for inner in _codes(code) for name in inner.co_names]
