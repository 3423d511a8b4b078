"""Decoded images, kept for later epochs."""

import os
import threading
from collections.abc import Hashable

import numpy as np

from restrike.data.images.headers import JpegHeader

# What the key, the array object and the dict's slot take. Counting it keeps many tiny images within the capacity too.
_ENTRY_BYTES = 512

_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # Otherwise a child could inherit the lock from a thread that it does not have.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class PixelCache:
    """Fills up and never evicts. Every image is read once an epoch, so evicting would only lose hits."""

    def __init__(self, capacity: int) -> None:
        self._capacity = self._free = capacity
        self._entries: dict[Hashable, np.ndarray | JpegHeader] = {}

    def get(self, key: Hashable) -> np.ndarray | JpegHeader | None:
        return self._entries.get(key)

    def has_room(self, size: int) -> bool:
        return size + _ENTRY_BYTES <= self._free

    def add(self, key: Hashable, value: np.ndarray | JpegHeader, size: int) -> None:
        """Does nothing if there is no room."""
        with _lock:
            if key not in self._entries and self.has_room(size):
                self._entries[key] = value
                self._free -= size + _ENTRY_BYTES

    def __reduce__(self) -> tuple[type["PixelCache"], tuple[int]]:
        return PixelCache, (self._capacity,)  # A copy starts empty.
