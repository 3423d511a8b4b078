"""Lets torch's restricted unpickler load plain configuration, for the length of one load."""

import dataclasses
import enum
import importlib
import pickle
import sys
from collections.abc import Callable
from functools import partial
from typing import IO, cast

import numpy as np
import torch
from torch.serialization import MAP_LOCATION
from torch.torch_version import TorchVersion

from restrike.checkpoints.store import Checkpoint
from restrike.compat import configuration

HYPERPARAMETERS = ("hyper_parameters", "hparams_type", "datamodule_hyper_parameters", "datamodule_hparams_type")
_NUMBER_TYPES = [type(np.dtype(code)) for code in "?bhilqBHILQefdFD"]
_HOOKS = ("__post_init__", "__setstate__", "__del__")  # in which a dataclass would run code on the file's values


def load_with_configuration(file: IO[bytes], map_location: MAP_LOCATION, refusal: pickle.UnpicklingError) -> Checkpoint:
    """For a file that `torch.load(weights_only=True)` has refused. It raises if the file holds anything else."""
    if TorchVersion(torch.__version__) < "2.6.0.dev0":
        raise pickle.UnpicklingError(f"Configuration objects load safely from torch 2.6 on. {refusal}") from None
    file.seek(0)
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    except (ValueError, RuntimeError):  # it is no archive
        raise refusal from None
    stand_ins = _StandIns()
    allowed = [(builder, name) for name in names if (builder := _builder(name, stand_ins)) is not None]
    numbers = _NUMBER_TYPES if configuration.NUMPY_SCALARS.intersection(names) else []
    own = torch.serialization.get_safe_globals()  # which the block would remove at its end
    file.seek(0)
    with torch.serialization.safe_globals([*allowed, *(kind for kind in numbers if kind not in own)]):  # type: ignore[list-item]
        try:
            return stand_ins.replace_in(torch.load(file, map_location=map_location, weights_only=True))
        except (TypeError, AttributeError) as error:  # it asks more of an object than to hold values
            raise pickle.UnpicklingError(error) from error


class _StandIns:
    """Inert objects that the file fills, and that become the real ones once it is loaded."""

    def __init__(self) -> None:
        self._classes: dict[type, type] = {}  # the real one of each
        self._dicts: dict[int, tuple[object, Callable[[], dict[object, object]]]] = {}  # by the id of a plain one
        self._done: dict[int, tuple[object, object]] = {}

    def for_dict(self, kind: type) -> type:
        def new(_: type, *factory: object) -> dict[object, object]:
            if not all(isinstance(one, type) for one in factory):
                raise TypeError(f"A {kind.__name__} is made empty, and then filled.")
            plain: dict[object, object] = {}
            self._dicts[id(plain)] = (plain, partial(kind, *factory))
            return plain

        self._classes[stand_in := type(kind.__name__, (), {"__new__": new})] = kind
        return stand_in

    def for_object(self, kind: type) -> type:
        self._classes[stand_in := type(kind.__name__, (), {})] = kind
        return stand_in

    def replace_in(self, checkpoint: Checkpoint) -> Checkpoint:
        if self._classes and isinstance(checkpoint, dict):
            for key in sorted(checkpoint, key=HYPERPARAMETERS.__contains__):
                checkpoint[key] = self._real(checkpoint[key], key)
        return checkpoint

    def _real(self, value: object, key: str) -> object:
        if id(value) in self._done:
            return self._done[id(value)][1]
        if isinstance(value, type):
            return self._classes.get(value, value)
        if type(value) is tuple:
            return tuple(self._real(member, key) for member in value)
        members = value if isinstance(value, dict | list) else getattr(value, "__dict__", None)
        if members is None or isinstance(value, enum.Enum | torch.Tensor) or callable(value):
            return value
        result, filled = value, members
        if id(value) in self._dicts:
            result = filled = self._dicts[id(value)][1]()
        elif kind := self._classes.get(type(value)):
            if key not in HYPERPARAMETERS:  # which a resume never reads
                raise pickle.UnpicklingError(f"A {kind.__name__} loads only among the hyperparameters, not in {key!r}.")
            result = object.__new__(kind)
            filled = cast(dict[str, object], vars(result))
            filled.update(configuration.INTERPOLATING_DEFAULTS)
        self._done[id(value)] = (value, result)
        for name, member in list(enumerate(members) if isinstance(members, list) else members.items()):
            filled[name] = self._real(member, key)
        return result


def _builder(name: str, stand_ins: _StandIns) -> object:
    """What the file gets for this name, or None. No module is imported on the file's word alone."""
    if name in configuration.NUMPY_SCALARS:
        return _number
    if name == configuration.GET_ITEM:
        return _annotation
    module, _, attribute = name.rpartition(".")
    package = module.partition(".")[0]
    if name in configuration.PLAIN and package in sys.stdlib_module_names:
        module = importlib.import_module(package).__name__
    found = getattr(sys.modules.get(module), "__dict__", {}).get(attribute)
    if found is not None and name in configuration.DICTS:
        return stand_ins.for_dict(found)
    if found is not None and name in configuration.INTERPOLATING:
        return stand_ins.for_object(found)
    return found if name in configuration.PLAIN or _is_plain(found) else None


def _is_plain(kind: object) -> bool:
    """An enumeration, or a dataclass that only holds values."""
    if not isinstance(kind, type):
        return False
    if issubclass(kind, enum.Enum):
        return bool(kind.__members__)  # calling an empty one makes a class
    return not any(hasattr(kind, hook) for hook in _HOOKS) and all(map(_only_holds_values, kind.__mro__[:-1]))


def _only_holds_values(kind: type) -> bool:
    methods = [vars(kind)[name] for name in ("__new__", "__init__", "__setattr__") if name in vars(kind)]
    are_generated = all(hasattr(one, "__code__") and one.__code__.co_filename == "<string>" for one in methods)
    return dataclasses.is_dataclass(kind) and type(kind) is type and are_generated


def _number(dtype: np.dtype, data: bytes) -> np.generic:
    """NumPy's own function would also unpickle an object."""
    if type(dtype) not in _NUMBER_TYPES:
        raise pickle.UnpicklingError(f"A NumPy scalar of the type {dtype} is no number.")
    return np.frombuffer(data, np.dtype(dtype.str))[0]


def _annotation(generic: object, arguments: object) -> object:
    """Without its arguments, since `typing` compiles those that are strings."""
    if getattr(generic, "__module__", None) != "typing":
        raise pickle.UnpicklingError(f"An item of a {type(generic).__name__} is no annotation.")
    return getattr(generic, "__origin__", object)
