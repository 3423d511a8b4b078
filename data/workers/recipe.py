"""Pickles a recipe for workers, so that they share its arrays and caches."""

import contextlib
import hashlib
import importlib
import io
import math
import os
import pickle
import sys
import types
import weakref
from collections.abc import Callable
from typing import Protocol

import cloudpickle
import numpy as np

from restrike.data.images.cache import PixelCache
from restrike.data.values import is_tensor
from restrike.data.workers.arrays import ArrayFiles, ArrayPlace, ArrayWriter, tensor_as_array
from restrike.data.workers.memory import address_of, new_file
from restrike.data.workers.modules import ModulesByValue, code_in_file

_MIN_SHARED_BYTES = 1 << 10
_MAX_DIGESTED_BYTES = 1 << 24
# Settings that scripts commonly change, and that decide what a reader or op returns.
_SETTINGS = {"PIL.Image": ["MAX_IMAGE_PIXELS"], "PIL.ImageFile": ["LOAD_TRUNCATED_IMAGES"]}
#: A function, and the arguments with which it rebuilds a value.
Reduced = tuple[Callable[..., object], tuple[object, ...]]


class _Writable(Protocol):
    def write(self, data: bytes, /) -> object: ...


class PackedRecipe:
    """A file in memory with the recipe's arrays, and from `offset` on, its pickle.

    `by_value` sends the user's own modules with their globals. Arrays that take more than `most_bytes` are refused.

    Attributes:
        descriptors: That file, and then the caches.
        pickled_bytes: The size of what each worker has to unpickle.
        classes: The classes in the recipe. A worker refers to them by their place in this list.
    """

    def __init__(self, recipe: object, *, by_value: bool, most_bytes: float = math.inf) -> None:
        own = new_file("recipe", 0)
        weakref.finalize(self, os.close, own).atexit = False
        self._caches: list[PixelCache] = []
        with open(own, "wb", closefd=False) as file, ModulesByValue(users_too=by_value) as modules:
            stream, arrays = io.BytesIO(), ArrayWriter(file, most_bytes)
            pickler = _Pickler(stream, modules, lambda array: (_array, (arrays.place(array),)), self._reduce_cache)
            pickler.dump(recipe)
            self.classes = list(pickler.classes)
            pickler.dump(self.classes)
            self.offset = file.tell()
            pickle.dump((sys.argv, modules.importable, _settings(), _torch_dtype()), file)
            file.write(stream.getbuffer())
        self.pickled_bytes = stream.tell()
        self.descriptors = [own, *(pixels.descriptor() for pixels in self._caches)]

    def _reduce_cache(self, pixels: PixelCache) -> Reduced:
        self._caches.append(pixels)
        return _cache, (pixels.capacity, len(self._caches))


def unpack_recipe(descriptors: list[int], offset: int) -> tuple[object, list[type]]:
    """The recipe and its classes. It takes over the descriptors."""
    files = ArrayFiles(descriptors[0])
    os.close(descriptors[0])
    stream = io.BytesIO(files.recipe[offset:])
    sys.argv, modules, settings, torch_dtype = pickle.load(stream)
    for name in modules:
        importlib.import_module(name)
    unpickler = _Unpickler(stream)
    unpickler.functions = {
        _array.__name__: files.array,
        _cache.__name__: lambda capacity, number: PixelCache(capacity, descriptors[number]),
    }
    recipe, classes = unpickler.load(), unpickler.load()
    for name, values in settings.items():
        with contextlib.suppress(ImportError):
            vars(importlib.import_module(name)).update(values)
    if torch_dtype != _torch_dtype():
        torch = importlib.import_module("torch")
        torch.set_default_dtype(getattr(torch, torch_dtype))
    return recipe, classes


def state_digest(recipe: object, *, by_value: bool) -> tuple[bytes, int]:
    """A hash of the recipe's state, but for the contents of arrays of more than 16 MB, and the bytes that it covers."""
    digest, sizes = hashlib.sha256(), []

    def write(data: bytes | pickle.PickleBuffer) -> None:
        digest.update(data)
        sizes.append(memoryview(data).nbytes)

    def reduce_array(array: np.ndarray) -> Reduced:
        large = array.nbytes > _MAX_DIGESTED_BYTES
        write(b"" if large else array.tobytes())
        return tuple, ((large and address_of(array), array.shape),)

    with ModulesByValue(users_too=by_value) as modules:
        _Pickler(types.SimpleNamespace(write=write), modules, reduce_array, PixelCache.__reduce__).dump(recipe)
    return digest.digest(), sum(sizes)


def _settings() -> dict[str, dict[str, object]]:
    loaded = {name: sys.modules[name] for name in _SETTINGS if name in sys.modules}
    return {name: {key: getattr(module, key) for key in _SETTINGS[name]} for name, module in loaded.items()}


def _torch_dtype() -> str:
    torch = sys.modules.get("torch")
    return "float32" if torch is None else str(torch.get_default_dtype()).removeprefix("torch.")


class _Pickler(cloudpickle.Pickler):
    def __init__(
        self,
        stream: _Writable,
        modules: ModulesByValue,
        reduce_array: Callable[[np.ndarray], Reduced],
        reduce_cache: Callable[[PixelCache], Reduced],
    ) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self.classes: dict[type, None] = {}
        self._modules, self._reduce_array, self._reduce_cache = modules, reduce_array, reduce_cache

    def reducer_override(self, value: object) -> object:
        if isinstance(value, type | types.FunctionType):
            self._modules.note(value.__module__ or "", value)
            if isinstance(value, type):
                self.classes[value] = None
        elif isinstance(value, types.CodeType):
            return code_in_file, (value.co_filename, *self.dispatch_table[types.CodeType](value))
        elif isinstance(value, types.ModuleType):
            self._modules.note(value.__name__, value)
        elif isinstance(value, np.ndarray) and type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            return self._reduce_array(value) if value.nbytes >= _MIN_SHARED_BYTES else NotImplemented
        elif isinstance(value, PixelCache):
            return self._reduce_cache(value)
        elif is_tensor(value) and value.device.type != "cpu":
            raise TypeError(f"it holds a tensor on {value.device}")
        return tensor_as_array(value) or super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    functions: dict[str, Callable[..., object]]

    def find_class(self, module: str, name: str) -> object:
        return self.functions[name] if module == __name__ else super().find_class(module, name)


def _array(place: ArrayPlace) -> None:
    """Only a name in the pickle. `unpack_recipe` gives its meaning."""


def _cache(capacity: int, number: int) -> None:
    """Only a name in the pickle. `unpack_recipe` gives its meaning."""
