"""Decoded images, kept for later epochs in memory that worker processes share."""

import contextlib
import hashlib
import marshal
import mmap
import os
import struct
import threading
import weakref
from collections.abc import Hashable, Iterator

import numpy as np

from restrike.data.images.headers import JpegHeader

Cached = np.ndarray | JpegHeader

# What an entry takes beside its pixels. Counting it keeps many tiny images within the capacity too.
_ENTRY_BYTES = 512
# An entry starts with the offset of the next one in its bucket, the hash of its key, and its shape or header.
_ENTRY = struct.Struct("Q16s104s")
_BYTES_PER_BUCKET = 4096

_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # Otherwise a child could inherit the lock from a thread that it does not have.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class PixelCache:
    """Fills up and never evicts. Every image is read once an epoch, so evicting would only lose hits.

    A key is made of strings, bytes, numbers and tuples. A worker passes the `descriptor` of its parent's cache.
    """

    def __init__(self, capacity: int, descriptor: int | None = None) -> None:
        self.capacity = capacity
        self._store: _SharedStore | _PrivateStore | None = None if descriptor is None else _SharedStore(descriptor)

    def get(self, key: Hashable) -> Cached | None:
        return (self._store or self._open()).get(key)

    def has_room(self, size: int) -> bool:
        return size + _ENTRY_BYTES <= (self._store or self._open()).free

    def add(self, key: Hashable, value: Cached, size: int) -> None:
        """Does nothing if there is no room."""
        if self.has_room(size):
            self._open().add(key, value, size)

    def descriptor(self) -> int:
        if isinstance(store := self._open(), _PrivateStore):
            raise OSError(f"no shared memory can be had for cache_bytes={self.capacity}")
        return store.descriptor

    def _open(self) -> "_SharedStore | _PrivateStore":
        with _lock:
            if self._store is None:
                try:
                    self._store = _SharedStore.create(self.capacity)
                except (AttributeError, OSError):  # not Linux, or a limit on the address space
                    self._store = _PrivateStore(self.capacity)
            return self._store

    def __reduce__(self) -> tuple[type["PixelCache"], tuple[int]]:
        return PixelCache, (self.capacity,)  # A copy starts empty.


class _PrivateStore:
    def __init__(self, capacity: int) -> None:
        self.free = capacity
        self._entries: dict[Hashable, Cached] = {}
        self.get = self._entries.get

    def add(self, key: Hashable, value: Cached, size: int) -> None:
        with _lock:
            if key not in self._entries and size + _ENTRY_BYTES <= self.free:
                self._entries[key] = value
                self.free -= size + _ENTRY_BYTES


class _SharedStore:
    """A hash table in a file with no name: the count of bytes used, the buckets, and then the entries.

    An entry is written in full before one word links it into its bucket. So readers need no lock, and a writer that
    is killed loses only the room that it had taken. The kernel releases that writer's lock.
    """

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False
        self._memory = memoryview(mmap.mmap(descriptor, 0))
        self._read_only = self._memory.toreadonly()
        self._buckets = len(self._memory) // _BYTES_PER_BUCKET + 1
        self._words = self._memory[: 8 * (1 + self._buckets)].cast("Q")
        self._start = _rounded_up(self._words.nbytes)

    @classmethod
    def create(cls, capacity: int) -> "_SharedStore":
        descriptor = os.memfd_create("restrike-cache")
        try:
            # The file takes memory only as it is written.
            os.ftruncate(descriptor, max(16, min(capacity, os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE)))
        except OSError:
            os.close(descriptor)
            raise
        return cls(descriptor)

    @property
    def free(self) -> int:
        return len(self._memory) - self._start - self._words[0]

    def get(self, key: Hashable) -> Cached | None:
        digest, bucket = self._hash(key)
        following = self._words[bucket]
        while offset := following:
            following, found, description = _ENTRY.unpack_from(self._memory, offset)
            if found == digest:
                dtype, numbers = marshal.loads(description)
                if dtype is None:
                    return JpegHeader(*numbers)
                return np.ndarray(numbers, dtype, self._read_only, offset + _ENTRY.size)
        return None

    def add(self, key: Hashable, value: Cached, size: int) -> None:
        if isinstance(value, np.ndarray):
            description, pixels = marshal.dumps((value.dtype.str, value.shape)), np.ascontiguousarray(value).data
        else:
            description, pixels = marshal.dumps((None, tuple(value))), memoryview(b"")
        digest, bucket = self._hash(key)
        length = _ENTRY.size + pixels.nbytes
        with self._locked():
            if _rounded_up(length) > self.free or self.get(key) is not None:
                return
            offset = self._start + self._words[0]
            self._words[0] += _rounded_up(length)
        try:
            # Quicker than writing to the mapping, which would fault on every page.
            written = os.pwritev(self.descriptor, [_ENTRY.pack(0, digest, description), pixels], offset)
        except OSError:
            return
        if written == length:
            with self._locked():
                struct.pack_into("Q", self._memory, offset, self._words[bucket])
                self._words[bucket] = offset

    def _hash(self, key: Hashable) -> tuple[bytes, int]:
        digest = hashlib.blake2b(repr(key).encode(), digest_size=16).digest()
        return digest, 1 + int.from_bytes(digest, "little") % self._buckets

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with _lock:  # The file's lock is one for all threads of a process.
            try:
                os.lockf(self.descriptor, os.F_LOCK, 0)
                yield
            finally:
                os.lockf(self.descriptor, os.F_ULOCK, 0)


def _rounded_up(size: int) -> int:
    return size + -size % 64
