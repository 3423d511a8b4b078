"""Sends a recipe's arrays to workers as places in files, so that all workers share one copy."""

import contextlib
import io
import mmap
import os
import sys
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from restrike.data.buffers import ALIGNMENT
from restrike.data.values import is_tensor
from restrike.data.workers.memory import address_of

_CHUNK_BYTES = 1 << 24


class ArrayPlace(NamedTuple):
    """`file` is a path and its inode, or None for the recipe's own file."""

    file: tuple[str, int] | None
    offset: int
    kind: type[np.ndarray]
    shape: tuple[int, ...]
    dtype: np.dtype
    strides: tuple[int, ...]


class ArrayWriter:
    def __init__(self, file: io.BufferedWriter, most_bytes: float) -> None:
        self._file, self._most_bytes = file, most_bytes

    def place(self, array: np.ndarray) -> ArrayPlace:
        """An array that shows a file stays there. Any other is written to the recipe's file."""
        address = address_of(array)
        for start, end, offset, file in self._mapped_files:
            if start <= address < end:
                return ArrayPlace(file, offset + address - start, type(array), array.shape, array.dtype, array.strides)
        self._file.write(bytes(-self._file.tell() % ALIGNMENT))
        offset = self._file.tell()
        if offset + array.nbytes > self._most_bytes:
            raise MemoryError("there is no room for a shared copy of its arrays, so map them from a file")
        # The order of the axes in memory is kept, since the rounding of sums depends on it.
        axes = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
        rows = np.atleast_1d(array.transpose(axes))
        step = max(1, _CHUNK_BYTES * len(rows) // rows.nbytes)
        for start in range(0, len(rows), step):
            self._file.write(np.ascontiguousarray(rows[start : start + step]).reshape(-1).view(np.uint8).data)
        strides, stride = [0] * array.ndim, array.itemsize
        for axis in reversed(axes):
            strides[axis], stride = stride, stride * array.shape[axis]
        return ArrayPlace(None, offset, type(array), array.shape, array.dtype, tuple(strides))

    @cached_property
    def _mapped_files(self) -> list[tuple[int, int, int, tuple[str, int]]]:
        return list(_mapped_files())


def _mapped_files() -> Iterator[tuple[int, int, int, tuple[str, int]]]:
    """The memory of this process that shows a file as it is, whichever library mapped it."""
    with contextlib.suppress(OSError), open("/proc/self/maps", errors="surrogateescape") as maps:
        for line in maps:
            span, access, offset, _, _, *path = line.rstrip("\n").split(maxsplit=5)
            # The path of a file that was deleted or replaced ends in "(deleted)".
            if access.endswith("s") and path and os.path.isfile(path[0]):
                start, end = (int(address, 16) for address in span.split("-"))
                yield start, end, int(offset, 16), (path[0], os.stat(path[0]).st_ino)


class ArrayFiles:
    """Maps each file once. What a worker writes to an array stays its own."""

    def __init__(self, recipe: int) -> None:
        self.recipe = _private_map(recipe)
        self._others: dict[tuple[str, int], mmap.mmap] = {}

    def array(self, place: ArrayPlace) -> np.ndarray:
        if place.file is not None and place.file not in self._others:
            with open(place.file[0], "rb") as file:
                if os.fstat(file.fileno()).st_ino != place.file[1]:
                    raise OSError(f"{place.file[0]} has just been replaced")
                self._others[place.file] = _private_map(file.fileno())
        memory = self.recipe if place.file is None else self._others[place.file]
        return np.ndarray(place.shape, place.dtype, memory, place.offset, place.strides).view(place.kind)


def _private_map(descriptor: int) -> mmap.mmap:
    # Without MAP_NORESERVE, Linux refuses a file that is larger than memory.
    return mmap.mmap(descriptor, 0, mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000))


def tensor_as_array(value: object) -> tuple[Callable[..., object], tuple[np.ndarray]] | None:
    """How to pickle a plain tensor through NumPy, whose memory can be shared."""
    if is_tensor(value) and type(value) is sys.modules["torch"].Tensor and not vars(value):
        with contextlib.suppress(TypeError, RuntimeError):  # NumPy lacks its type, or it has a gradient.
            return _as_tensor, (value.numpy(),)
    return None


def _as_tensor(array: np.ndarray) -> object:
    import torch

    return torch.from_numpy(array)
