"""Memory for the arrays of a batch."""

import contextlib
import ctypes
import math
import mmap
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

Allocate = Callable[[tuple[int, ...], np.dtype], np.ndarray]

# JAX takes a host buffer without copying it only at this alignment.
ALIGNMENT = 64
# Smaller blocks are recycled well enough by malloc.
_MIN_RECYCLED_BYTES = 1 << 20
_MAX_IDLE_BLOCKS = 3


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return _aligned_view(np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8), shape, dtype)


class BufferPool:
    """Reuses large blocks, which spares the kernel mapping and zeroing them for every batch.

    A block comes back only when no array, view or tensor refers to it, so a batch stays valid while it is held.
    """

    def __init__(self) -> None:
        self._idle: deque[mmap.mmap] = deque(maxlen=_MAX_IDLE_BLOCKS)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize + ALIGNMENT
        if size < _MIN_RECYCLED_BYTES:
            return aligned_empty(shape, dtype)
        block = self._take(size)
        base = np.frombuffer(block, np.uint8)  # Every view keeps this array alive, so it is freed last.
        weakref.finalize(base, _recycle, weakref.ref(self), block).atexit = False
        return _aligned_view(base, shape, dtype)

    def _take(self, size: int) -> mmap.mmap:
        # There is no lock, because the garbage collector may give a block back at any point in any thread.
        for _ in range(len(self._idle)):
            try:
                block = self._idle.popleft()
            except IndexError:
                break
            if size <= len(block) <= 2 * size:
                return block
            self._idle.append(block)
        # malloc would hold on to freed blocks of many different sizes, so memory use would grow with each epoch.
        block = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        with contextlib.suppress(AttributeError, OSError):  # Only some Linux kernels have huge pages.
            block.madvise(mmap.MADV_HUGEPAGE)
        return block


class RowBlocks:
    """Equal blocks of rows, each aligned for one JAX device. They act as one array while a batch is written."""

    def __init__(self, blocks: list[np.ndarray]) -> None:
        self.blocks, self._rows = blocks, len(blocks[0])
        self.shape = (self._rows * len(blocks), *blocks[0].shape[1:])
        self.dtype = blocks[0].dtype

    def __getitem__(self, rows: int | slice) -> np.ndarray:
        """One row or a slice of rows. It is a view for one row or one whole block, and otherwise a copy."""
        if not isinstance(rows, slice):
            return self.blocks[rows // self._rows][rows % self._rows]
        start, stop, _ = rows.indices(self.shape[0])
        if start % self._rows == 0 and stop - start == self._rows:
            return self.blocks[start // self._rows]
        return np.concatenate(self.blocks)[rows]

    def __setitem__(self, where: int | tuple[int, slice], value: ArrayLike) -> None:
        row, within = (where[0], where[1:]) if isinstance(where, tuple) else (where, ())
        self.blocks[row // self._rows][(row % self._rows, *within)] = value


def blocks_of(rows: np.ndarray | RowBlocks) -> list[np.ndarray]:
    """The arrays to write to: equal blocks of rows, of which an ordinary array has one."""
    return rows.blocks if isinstance(rows, RowBlocks) else [rows]


def allocate_in_blocks(allocate: Allocate, count: int, shape: tuple[int, ...], dtype: np.dtype) -> Any:
    """One array, or `RowBlocks` if splitting it into `count` equal blocks of rows would leave some unaligned."""
    # Indices and counts are not written a row at a time. JAX narrows them to int32, which is a copy anyway.
    is_index = len(shape) == 1 and dtype == np.int64
    if is_index or shape[0] % count or math.prod(shape) * dtype.itemsize // count % ALIGNMENT == 0:
        return allocate(shape, dtype)
    return RowBlocks([allocate((shape[0] // count, *shape[1:]), dtype) for _ in range(count)])


def _recycle(pool: "weakref.ref[BufferPool]", block: mmap.mmap) -> None:
    if (alive := pool()) is not None:
        alive._idle.append(block)


def _aligned_view(memory: np.ndarray, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory.data))  # faster than `memory.ctypes.data`
    return np.ndarray(shape, dtype, memory, -address % ALIGNMENT)
