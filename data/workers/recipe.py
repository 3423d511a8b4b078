"""Pickles a recipe for workers, so that they share its arrays, mapped files and caches."""

import contextlib
import hashlib
import io
import mmap
import os
import pickle
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from functools import cache, cached_property
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from restrike.data.buffers import ALIGNMENT
from restrike.data.images.cache import PixelCache
from restrike.data.values import is_tensor
from restrike.data.workers.memory import address_of, new_file

_MIN_SHARED_BYTES = 1 << 10
_CHUNK_BYTES = 1 << 24
# Settings that scripts commonly change, and that decide what a reader or op returns.
_SETTINGS = {"PIL.Image": ["MAX_IMAGE_PIXELS"], "PIL.ImageFile": ["LOAD_TRUNCATED_IMAGES"]}


class PackedRecipe:
    """A file in memory with the recipe's arrays and then its pickle.

    Attributes:
        descriptors: The files that a worker must inherit. They are this object's until `close`.
        classes: The classes in the recipe. A worker refers to them by their place in this list.
    """

    def __init__(self, recipe: object) -> None:
        self.descriptors = [new_file("recipe", 0)]
        try:
            with open(self.descriptors[0], "wb", closefd=False) as file:
                stream = io.BytesIO()
                pickler = _SharingPickler(stream, file, self.descriptors)
                with pickler.modules_by_value:
                    pickler.dump(recipe)
                    self.classes = list(pickler.classes)
                    pickler.dump((self.classes, _settings(), _torch_dtype()))
                #: What `unpack_recipe` takes.
                self.place = self.descriptors[0], file.tell()
                file.write(stream.getbuffer())
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.pop())


def unpack_recipe(descriptor: int, offset: int) -> tuple[Any, list[type]]:
    unpickler = pickle.Unpickler(io.BytesIO(_mapped(descriptor)[offset:]))
    recipe = unpickler.load()
    classes, settings, torch_dtype = unpickler.load()
    for module, values in settings.items():
        with contextlib.suppress(ImportError):
            vars(__import__(module, fromlist=["*"])).update(values)
    if torch_dtype is not None and (torch := sys.modules.get("torch")) is not None:
        torch.set_default_dtype(getattr(torch, torch_dtype))
    return recipe, classes


def state_digest(recipe: object) -> bytes:
    """Changes when the recipe's state does, except for writes into an array of more than 16 MB."""
    digest = hashlib.sha256()
    pickler = _DigestPickler(types.SimpleNamespace(write=digest.update))
    with pickler.modules_by_value:
        pickler.dump(recipe)
    return digest.digest()


def tensor_as_array(value: object) -> tuple[Callable[..., object], tuple[np.ndarray]] | None:
    """How to pickle a plain tensor through NumPy, whose memory can be shared."""
    if is_tensor(value) and type(value) is sys.modules["torch"].Tensor and not vars(value):
        with contextlib.suppress(TypeError, RuntimeError):  # NumPy lacks its type, or it has a gradient.
            return _as_tensor, (value.numpy(),)
    return None


def _as_tensor(array: np.ndarray) -> object:
    import torch

    return torch.from_numpy(array)


def _settings() -> dict[str, dict[str, object]]:
    loaded = {name: sys.modules[name] for name in _SETTINGS if name in sys.modules}
    return {name: {key: getattr(module, key) for key in _SETTINGS[name]} for name, module in loaded.items()}


def _torch_dtype() -> str | None:
    torch = sys.modules.get("torch")
    return None if torch is None else str(torch.get_default_dtype()).removeprefix("torch.")


class _RecipePickler(cloudpickle.Pickler):
    """Sends the code of the modules that a worker could not, or must not, import."""

    def __init__(self, stream: Any) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self.classes: dict[type, None] = {}
        self.modules_by_value = contextlib.ExitStack()
        self._modules_seen = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
        # Importing one of these would run the script again.
        frames = [frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "<module>"]
        self._running = {frame.f_globals.get("__name__") for frame in frames}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType):
            self._note_module(value.__module__)
            if isinstance(value, type):
                self.classes[value] = None
        elif isinstance(value, types.ModuleType):
            self._note_module(value.__name__)
        elif type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            return self._reduce_array(value) if value.nbytes >= _MIN_SHARED_BYTES else NotImplemented
        elif isinstance(value, PixelCache):
            return self._reduce_cache(value)
        elif is_tensor(value) and value.device.type != "cpu":
            raise TypeError(f"it holds a tensor on {value.device}")
        return tensor_as_array(value) or super().reducer_override(value)

    def _reduce_array(self, array: np.ndarray) -> Any:
        raise NotImplementedError

    def _reduce_cache(self, pixels: PixelCache) -> Any:
        return NotImplemented

    def _note_module(self, name: str) -> None:
        if name not in self._modules_seen and (module := sys.modules.get(name)) is not None:
            self._modules_seen.add(name)
            if module.__name__ == name and (name in self._running or not _can_be_imported(name)):
                cloudpickle.register_pickle_by_value(module)
                self.modules_by_value.callback(cloudpickle.unregister_pickle_by_value, module)


def _can_be_imported(name: str) -> bool:
    """Not so for a file that was loaded by its path."""
    top = name.partition(".")[0]
    if top in sys.stdlib_module_names:
        return True
    specs = (finder.find_spec(top, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
    spec, file = next(filter(None, specs), None), getattr(sys.modules.get(top), "__file__", None)
    if spec is None:
        return file is not None and not file.endswith(".py")
    return file is None or spec.origin is None or os.path.realpath(spec.origin) == os.path.realpath(file)


class _DigestPickler(_RecipePickler):
    def _reduce_array(self, array: np.ndarray) -> Any:
        content = address_of(array) if array.nbytes > _CHUNK_BYTES else hashlib.sha256(array.tobytes()).digest()
        return tuple, ((content, array.shape, array.dtype.str),)


class _FileRegion(NamedTuple):
    start: int
    end: int
    offset: int
    inode: int
    path: str


class _SharingPickler(_RecipePickler):
    def __init__(self, stream: io.BytesIO, arrays: io.BufferedWriter, descriptors: list[int]) -> None:
        super().__init__(stream)
        self._arrays, self._descriptors = arrays, descriptors
        self._opened: dict[str, int] = {}

    def _reduce_cache(self, pixels: PixelCache) -> Any:
        self._descriptors.append(os.dup(pixels.descriptor()))
        return PixelCache, (pixels.capacity, self._descriptors[-1])

    def _reduce_array(self, array: np.ndarray) -> Any:
        kind, address = (type(array), array.shape, array.dtype), address_of(array)
        for region in self._file_regions:
            if region.start <= address < region.end and (descriptor := self._open(region)) is not None:
                return _array, (descriptor, region.offset + address - region.start, *kind, array.strides)
        self._arrays.write(bytes(-self._arrays.tell() % ALIGNMENT))
        offset = self._arrays.tell()
        # The order of the axes in memory is kept, since sums depend on it.
        axes = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
        rows = np.atleast_1d(array.transpose(axes))
        step = max(1, _CHUNK_BYTES * len(rows) // rows.nbytes)
        for start in range(0, len(rows), step):
            self._arrays.write(np.ascontiguousarray(rows[start : start + step]).reshape(-1).view(np.uint8).data)
        strides, stride = [0] * array.ndim, array.itemsize
        for axis in reversed(axes):
            strides[axis], stride = stride, stride * array.shape[axis]
        return _array, (self._descriptors[0], offset, *kind, tuple(strides))

    @cached_property
    def _file_regions(self) -> list[_FileRegion]:
        return list(_shared_file_regions())

    def _open(self, region: _FileRegion) -> int | None:
        if region.path not in self._opened:
            with contextlib.suppress(OSError):
                if os.stat(region.path).st_ino == region.inode:  # or else it was replaced
                    self._descriptors.append(os.open(region.path, os.O_RDONLY))
                    self._opened[region.path] = self._descriptors[-1]
        return self._opened.get(region.path)


def _shared_file_regions() -> Iterator[_FileRegion]:
    """The memory of this process that shows a file as it is, whichever library mapped it."""
    with contextlib.suppress(OSError), open("/proc/self/maps", errors="surrogateescape") as maps:
        for line in maps:
            span, access, offset, _, inode, *path = line.rstrip("\n").split(maxsplit=5)
            if access.endswith("s") and path and not path[0].endswith("(deleted)"):
                start, end = (int(address, 16) for address in span.split("-"))
                yield _FileRegion(start, end, int(offset, 16), int(inode), path[0])


@cache
def _mapped(descriptor: int) -> mmap.mmap:
    """What a worker writes here stays its own. Without MAP_NORESERVE, Linux refuses a file larger than memory."""
    return mmap.mmap(descriptor, 0, mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000))


def _array(
    descriptor: int,
    offset: int,
    kind: type[np.ndarray],
    shape: tuple[int, ...],
    dtype: np.dtype,
    strides: tuple[int, ...],
) -> np.ndarray:
    return np.ndarray(shape, dtype, _mapped(descriptor), offset, strides).view(kind)
