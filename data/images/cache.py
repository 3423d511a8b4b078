"""Decoded images, kept for later epochs."""

import os
import threading
import weakref
from collections.abc import Hashable
from typing import Any

# The key, the array's own header and the dict's slot, so that many tiny images keep to the bound too.
_ENTRY_BYTES = 512


class PixelCache:
    """Fills up and then stays as it is. Every image is wanted once an epoch, so evicting would only lose hits."""

    def __init__(self, capacity: int) -> None:
        self._capacity = self._room = capacity
        self._entries: dict[Hashable, Any] = {}
        self._lock = threading.Lock()
        _caches.add(self)

    def get(self, key: Hashable) -> Any:
        return self._entries.get(key)

    def has_room(self, size: int) -> bool:
        return size + _ENTRY_BYTES <= self._room

    def offer(self, key: Hashable, value: Any, size: int) -> None:
        with self._lock:
            if key not in self._entries and self.has_room(size):
                self._entries[key] = value
                self._room -= size + _ENTRY_BYTES

    def __reduce__(self) -> tuple[Any, ...]:
        return PixelCache, (self._capacity,)  # A copy starts empty.


_caches: "weakref.WeakSet[PixelCache]" = weakref.WeakSet()


def _renew_locks() -> None:
    # A thread that held one at the fork does not exist in the child.
    for cache in _caches:
        cache._lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
