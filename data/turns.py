"""Lets loading threads run one at a time where that is faster, as it is when their work holds the GIL."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any

# A speed is measured over at least this much time with a thread at work, and this many parts of batches.
_WINDOW_SECONDS, _WINDOW_PARTS = 0.1, 8
# Threads that keep fewer cores busy wait for a disk or a network, and those that keep more busy gain from them.
_WAITING_CORES, _PARALLEL_CORES = 0.7, 1.6
# The faster way is kept for this many windows before the other is tried again.
_FIRST_RUN, _LONGEST_RUN = 16, 256


class Turns:
    """Runs the threads' work and times it. If `adaptive`, it tries both ways now and then, and keeps the faster."""

    def __init__(self, *, adaptive: bool) -> None:
        self.cpu_seconds = 0.0
        self._adaptive = adaptive
        self._lock, self._turn = threading.Lock(), threading.Lock()
        self._one_at_a_time = False
        self._working, self._working_since = 0, 0.0
        self._parts, self._seconds, self._cpu_before = 0, 0.0, 0.0
        self._speed_to_beat: float | None = None
        self._run, self._windows_left = _FIRST_RUN, 0

    def run(self, work: Callable[..., Any], *args: object) -> Any:
        with self._turn if self._one_at_a_time else contextlib.nullcontext():
            with self._lock:
                self._count(+1)
            start = time.thread_time()
            result = work(*args)
            with self._lock:
                self._count(-1)
                self.cpu_seconds += time.thread_time() - start
                self._parts += 1
                if self._adaptive and self._seconds >= _WINDOW_SECONDS and self._parts >= _WINDOW_PARTS:
                    self._choose(self._parts / self._seconds, (self.cpu_seconds - self._cpu_before) / self._seconds)
                    self._parts, self._seconds, self._cpu_before = 0, 0.0, self.cpu_seconds
        return result

    def _count(self, change: int) -> None:
        now = time.perf_counter()
        if self._working:
            self._seconds += now - self._working_since
        self._working, self._working_since = self._working + change, now

    def _choose(self, speed: float, cores: float) -> None:
        to_beat, self._speed_to_beat = self._speed_to_beat, None
        if not _WAITING_CORES < cores < _PARALLEL_CORES:
            self._one_at_a_time = False
            self._windows_left = min(self._windows_left, _FIRST_RUN) if to_beat is None else _FIRST_RUN
        elif to_beat is not None:
            if speed > to_beat:
                self._run = _FIRST_RUN
            else:
                self._one_at_a_time, self._run = not self._one_at_a_time, min(2 * self._run, _LONGEST_RUN)
            self._windows_left = self._run
        elif self._windows_left:
            self._windows_left -= 1
        else:
            self._one_at_a_time, self._speed_to_beat = not self._one_at_a_time, speed
