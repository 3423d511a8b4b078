"""Keeps DataLoader workers alive through the signals that a scheduler or a terminal sends to a whole job."""

import multiprocessing.context
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from ctypes import c_byte
from functools import partial
from operator import getitem

from torch.utils.data import DataLoader

from restrike.data.sources.parts import is_map_style, parts_of
from restrike.data.sources.worker_copies import watch_this_worker
from restrike.data.sources.worker_draws import note_worker_start


class WorkerSignalGuard:
    """While enabled, the loaders' new workers ignore `signals`. Once disabled, SIGTERM ends them as usual."""

    def __init__(self, loaders: Sequence[object], signals: list[int]) -> None:
        owners = {id(part.owner): part.owner for loader in loaders for part in parts_of(loader)}
        self._loaders = [owner for owner in owners.values() if isinstance(owner, DataLoader) and owner.num_workers]
        self._signals = signals
        self._enabled: c_byte | None = None  # a flag in shared memory

    def enable(self) -> None:
        if self._enabled is None and self._loaders:
            self._enabled = multiprocessing.RawValue(c_byte, 1)
            for loader in self._loaders:
                remembers = loader.persistent_workers and not is_map_style(loader)
                watch = partial(watch_this_worker, loader.collate_fn) if remembers else None
                loader.worker_init_fn = _WorkerInit(loader.worker_init_fn, self._signals, self._enabled, watch)

    def disable(self) -> None:
        if self._enabled is not None:
            self._enabled.value, self._enabled = 0, None
            for loader in self._loaders:
                if isinstance(loader.worker_init_fn, _WorkerInit):
                    loader.worker_init_fn = loader.worker_init_fn.user_init


def start_workers(loader: Iterable[object]) -> Iterator[object]:
    """`iter(loader)`. The workers inherit blocked signals, so that none is lost before it can ignore them."""
    init = getattr(loader, "worker_init_fn", None)
    if not isinstance(init, _WorkerInit) or not hasattr(signal, "pthread_sigmask"):
        return iter(loader)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, init.signals)
    try:
        return iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class _WorkerInit:
    """A `worker_init_fn` that installs the signal handlers and then calls the user's, and `watch`."""

    __slots__ = ("enabled", "signals", "user_init", "watch")

    def __init__(
        self,
        user_init: Callable[[int], None] | None,
        signals: list[int],
        enabled: c_byte,
        watch: Callable[[], None] | None,
    ) -> None:
        self.user_init, self.signals, self.enabled, self.watch = user_init, signals, enabled, watch

    def __call__(self, worker_id: int) -> None:
        if threading.current_thread() is not threading.main_thread():  # litdata's workers may be threads
            return self.user_init(worker_id) if self.user_init else None
        for number in self.signals:
            signal.signal(number, self._on_signal)
        if hasattr(signal, "pthread_sigmask"):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, self.signals)
        if self.user_init is not None:
            self.user_init(worker_id)
        note_worker_start()
        if self.watch is not None:
            self.watch()

    def __reduce__(self) -> tuple[object, ...]:
        if multiprocessing.context.get_spawning_popen() is None:  # the user is copying the loader: leave the guard out
            return getitem, ([self.user_init], 0)
        return _WorkerInit, (self.user_init, self.signals, self.enabled, self.watch)

    def _on_signal(self, number: int, frame: object) -> None:
        if not self.enabled.value:
            os._exit(0)  # as torch's own handler does when the parent asks
