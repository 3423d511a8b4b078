"""Memory for the arrays of a batch."""

import contextlib
import ctypes
import math
import mmap
import weakref
from collections import deque
from collections.abc import Callable

import numpy as np

Allocate = Callable[[tuple[int, ...], np.dtype], np.ndarray]

# JAX takes a host buffer without copying it only at this alignment.
ALIGNMENT = 64
# Smaller blocks are recycled well enough by malloc.
_LEAST_RECYCLED_BYTES = 1 << 20
_MOST_IDLE_BLOCKS = 3


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return _aligned_in(np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8), shape, dtype)


class BufferPool:
    """Reuses large blocks, which spares the kernel mapping and zeroing them for every batch.

    A block comes back only when no array, view or tensor refers to it, so a batch stays valid while it is held.
    """

    def __init__(self) -> None:
        self._idle: deque[mmap.mmap] = deque(maxlen=_MOST_IDLE_BLOCKS)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize + ALIGNMENT
        if size < _LEAST_RECYCLED_BYTES:
            return aligned_empty(shape, dtype)
        block = self._take(size)
        lease = np.frombuffer(block, np.uint8)  # Every view of it refers to it, so it is the last to go.
        weakref.finalize(lease, _give_back, weakref.ref(self), block).atexit = False
        return _aligned_in(lease, shape, dtype)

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
        # Not from malloc, which would keep dropped blocks of ever different sizes, and so grow from epoch to epoch.
        block = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        with contextlib.suppress(AttributeError, OSError):  # Only some Linux kernels have huge pages.
            block.madvise(mmap.MADV_HUGEPAGE)
        return block


def _give_back(pool: "weakref.ref[BufferPool]", block: mmap.mmap) -> None:
    if (alive := pool()) is not None:
        alive._idle.append(block)


def _aligned_in(memory: np.ndarray, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory.data))  # faster than `memory.ctypes.data`
    return np.ndarray(shape, dtype, memory, -address % ALIGNMENT)
