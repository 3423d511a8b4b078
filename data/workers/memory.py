"""Blocks of shared memory, which a worker fills and lends to its parent.

Each is a file with no name. So it takes no room in /dev/shm, and the kernel frees it when its last user has gone.
"""

import ctypes
import itertools
import math
import mmap
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from functools import cache
from typing import ClassVar

import numpy as np

from restrike.data.buffers import aligned_empty

#: Smaller arrays are copied, so that keeping the labels of every batch keeps no block.
MIN_SHARED_BYTES = 1 << 16
# A block is freed once this many of its worker's batches have not needed it. The need varies, and a new block
# costs a page fault for every 4 KB.
_MAX_IDLE_BATCHES = 128
# Linux allows a process 65,530 mappings by default, and a block takes two.
_MAX_BLOCKS = 16_384
_MREMAP_TO_ADDRESS = 3  # MREMAP_MAYMOVE | MREMAP_FIXED


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    libc.mremap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p]
    return libc


def new_file(name: str, size: int) -> int:
    descriptor = os.memfd_create(f"restrike-{name}")
    try:
        os.ftruncate(descriptor, size)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def address_of(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


class Block:
    """A mapped file. Unlike `mmap.mmap` it keeps no descriptor open, so a process may hold thousands."""

    alive: ClassVar["weakref.WeakSet[Block]"] = weakref.WeakSet()

    def __init__(self, descriptor: int) -> None:
        self.size = size = os.fstat(descriptor).st_size
        self.address, _ = self._map(descriptor, mmap.MAP_SHARED)
        self._private: tuple[int, weakref.finalize] | None = self._map(descriptor, mmap.MAP_PRIVATE)
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (self.address, False)}
        self.alive.add(self)

    def lease(self, on_end: Callable[..., object], *args: object) -> np.ndarray:
        """The block's bytes. `on_end(*args)` is called, in any thread, when no view of them is left."""
        memory = np.asarray(self)
        weakref.finalize(memory, on_end, *args).atexit = False
        return memory

    def make_private(self) -> None:
        """For a forked child, whose edits must not show in its parent's batches. Nothing is copied until it edits."""
        if self._private is not None:
            (address, unmap), self._private = self._private, None
            unmap.detach()
            _libc().mremap(address, self.size, self.size, _MREMAP_TO_ADDRESS, self.address)

    def _map(self, descriptor: int, flags: int) -> tuple[int, weakref.finalize]:
        address = _libc().mmap(None, self.size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), f"Cannot map {self.size:,} bytes: {os.strerror(ctypes.get_errno())}")
        unmap = weakref.finalize(self, _libc().munmap, address, self.size)
        unmap.atexit = False
        return address, unmap


class Lender:
    """A worker's blocks. One is used again when neither process refers to its contents."""

    def __init__(self) -> None:
        self._blocks: dict[int, Block] = {}
        self._numbers = itertools.count()
        self._batches = 0
        self._ended: deque[int] = deque()
        self._idle_since: dict[int, int] = {}
        self._in_batch: dict[int, np.ndarray] = {}
        self._lent: dict[int, np.ndarray] = {}
        self._unsent: dict[int, int] = {}
        self._lock = threading.Lock()

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        memory = self._take(size) if size >= MIN_SHARED_BYTES else None
        return aligned_empty(shape, dtype) if memory is None else np.ndarray(shape, dtype, memory)

    def lend(self, data: np.ndarray) -> tuple[int, int] | None:
        """The block and offset of these bytes, which are copied into a block unless they were built in one."""
        address = address_of(data)
        for number, memory in self._in_batch.items():
            if 0 <= (offset := address - self._blocks[number].address) < len(memory):
                self._lent[number] = memory
                return number, offset
        if (copy := self._take(len(data))) is None:
            return None
        copy[: len(data)] = data
        return self.lend(copy)

    def take_back(self, number: int, reusable: bool) -> None:
        del self._lent[number]
        if not reusable:
            del self._blocks[number]

    def end_batch(self) -> tuple[dict[int, int], list[int]]:
        """The descriptors of the new blocks, which the caller closes, and the numbers of the freed ones."""
        self._batches += 1
        self._in_batch.clear()
        freed = [number for number, since in self._idle_since.items() if self._batches - since > _MAX_IDLE_BATCHES]
        for number in freed:
            del self._idle_since[number], self._blocks[number]
        new, self._unsent = self._unsent, {}
        return new, freed

    def _take(self, size: int) -> np.ndarray | None:
        with self._lock:
            while self._ended:
                if (ended := self._ended.popleft()) in self._blocks:
                    self._idle_since[ended] = self._batches
            fitting = (number for number in reversed(self._idle_since) if size <= self._blocks[number].size <= 2 * size)
            if (number := next(fitting, None)) is not None:
                del self._idle_since[number]
            else:
                number = next(self._numbers)
                try:
                    self._unsent[number] = new_file("batch", size)
                    self._blocks[number] = Block(self._unsent[number])
                except OSError:  # One of the process's limits. The bytes can still go through the socket.
                    if number in self._unsent:
                        os.close(self._unsent.pop(number))
                    return None
            self._in_batch[number] = memory = self._blocks[number].lease(self._ended.append, number)
            return memory


class Borrower:
    """The parent's side of one worker's blocks."""

    forks: ClassVar[list[None]] = []

    def __init__(self, pin: Callable[[np.ndarray], None] | None) -> None:
        self._blocks: dict[int, Block] = {}
        self._pin, self._pinned = pin, dict[int, np.ndarray]()
        self._ended: deque[tuple[int, bool]] = deque()

    def add(self, number: int, descriptor: int) -> None:
        try:
            self._blocks[number] = Block(descriptor)
        finally:
            os.close(descriptor)
        if self._pin is not None:
            self._pinned[number] = np.asarray(self._blocks[number])
            self._pin(self._pinned[number])

    def remove(self, number: int) -> None:
        self._pinned.pop(number, None)
        self._blocks.pop(number, None)  # They are all gone if the worker has just died.

    def borrow(self, number: int) -> np.ndarray:
        memory = self._blocks[number].lease(_end_loan, self._ended, number, len(self.forks))
        if len(Block.alive) <= _MAX_BLOCKS:
            return memory
        copy = aligned_empty(memory.shape, memory.dtype)
        copy[:] = memory
        return copy

    def returns(self) -> list[tuple[int, bool]]:
        """The blocks that are no longer in use, and whether each may be written again."""
        ended = [self._ended.popleft() for _ in range(len(self._ended))]
        for number, reusable in ended:
            if not reusable:
                self.remove(number)
        return ended

    def clear(self) -> None:
        self._pinned.clear()
        self._blocks.clear()


def _end_loan(ended: deque[tuple[int, bool]], number: int, forks: int) -> None:
    ended.append((number, forks == len(Borrower.forks)))  # A child that was forked meanwhile may still hold the batch.


def _make_blocks_private() -> None:
    for block in list(Block.alive):
        block.make_private()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lambda: Borrower.forks.append(None), after_in_child=_make_blocks_private)
