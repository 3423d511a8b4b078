"""Keeps DataLoader workers alive through the signals that a scheduler or a terminal sends to a whole job."""

import multiprocessing.context
import os
import signal
from collections.abc import Iterator
from operator import getitem
from typing import Any

from torch.utils.data import DataLoader

from restrike.data.sources.parts import parts_of


class Shield:
    """While raised, the loaders' new workers ignore `signals`. Once lowered, SIGTERM ends them as usual."""

    def __init__(self, loaders: list[Any], signals: list[int]) -> None:
        owners = {id(part.owner): part.owner for loader in loaders for part in parts_of(loader)}
        self._loaders = [owner for owner in owners.values() if isinstance(owner, DataLoader) and owner.num_workers]
        self._signals = signals
        self._raised: Any = None

    def raise_(self) -> None:
        if self._raised is None and self._loaders and self._signals:
            self._raised = multiprocessing.RawValue("b", 1)
            for loader in self._loaders:
                loader.worker_init_fn = _WorkerStart(loader.worker_init_fn, self._signals, self._raised)

    def lower(self) -> None:
        if self._raised is not None:
            self._raised.value, self._raised = 0, None
            for loader in self._loaders:
                if isinstance(loader.worker_init_fn, _WorkerStart):
                    loader.worker_init_fn = loader.worker_init_fn.users


def start_workers(loader: Any) -> Iterator[Any]:
    """`iter(loader)`. The workers inherit blocked signals, so that none is lost before it can ignore them."""
    start = getattr(loader, "worker_init_fn", None)
    if not isinstance(start, _WorkerStart) or not hasattr(signal, "pthread_sigmask"):
        return iter(loader)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, start.signals)
    try:
        return iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class _WorkerStart:
    __slots__ = ("raised", "signals", "users")

    def __init__(self, users: Any, signals: list[int], raised: Any) -> None:
        self.users, self.signals, self.raised = users, signals, raised

    def __call__(self, worker_id: int) -> None:
        for number in self.signals:
            signal.signal(number, self._on_signal)
        if hasattr(signal, "pthread_sigmask"):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, self.signals)
        if self.users is not None:
            self.users(worker_id)

    def __reduce__(self) -> tuple[Any, ...]:
        if multiprocessing.context.get_spawning_popen() is None:  # the user's copy of the loader is not ours to shield
            return getitem, ([self.users], 0)
        return _WorkerStart, (self.users, self.signals, self.raised)

    def _on_signal(self, number: int, frame: object) -> None:
        if not self.raised.value:
            os._exit(0)  # as torch's own handler does when the parent asks
