"""Memory for the arrays of a batch."""

import math
import weakref
from collections import deque
from collections.abc import Callable

import numpy as np

Allocate = Callable[[tuple[int, ...], np.dtype], np.ndarray]

# JAX takes a host buffer without copying it only at this alignment.
_ALIGNMENT = 64
# Smaller blocks are recycled well enough by malloc.
_LEAST_RECYCLED_BYTES = 1 << 20
_MOST_IDLE_BLOCKS = 3


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return _aligned_in(np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8), shape, dtype)


class BufferPool:
    """Reuses large blocks, which spares the kernel mapping and zeroing them for every batch.

    A block comes back only when no array, view or tensor refers to it, so a batch stays valid while it is held.
    """

    def __init__(self) -> None:
        self._idle: deque[np.ndarray] = deque(maxlen=_MOST_IDLE_BLOCKS)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize + _ALIGNMENT
        if size < _LEAST_RECYCLED_BYTES:
            return aligned_empty(shape, dtype)
        block = self._take(size)
        # NumPy points a view at the array that owns the memory. The memoryview makes that chain end at the lease.
        lease = np.frombuffer(block.data, np.uint8)
        weakref.finalize(lease, _give_back, weakref.ref(self), block).atexit = False
        return _aligned_in(lease, shape, dtype)

    def _take(self, size: int) -> np.ndarray:
        # There is no lock, because the garbage collector may give a block back at any point in any thread.
        for _ in range(len(self._idle)):
            try:
                block = self._idle.popleft()
            except IndexError:
                break
            if size <= len(block) <= 2 * size:
                return block
            self._idle.append(block)
        return np.empty(size, np.uint8)


def _give_back(pool: "weakref.ref[BufferPool]", block: np.ndarray) -> None:
    if (alive := pool()) is not None:
        alive._idle.append(block)


def _aligned_in(memory: np.ndarray, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)
