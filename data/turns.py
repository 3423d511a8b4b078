"""Leaves the loading to one thread where that is faster, as it is when the work holds the GIL."""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")

# A speed is measured over at least this much time with a thread at work, and this many parts of batches.
_WINDOW_SECONDS, _WINDOW_PARTS = 0.05, 8
# Threads that keep fewer cores busy wait for a disk or a network, and those that keep more busy gain from them.
_WAITING_CORES, _PARALLEL_CORES = 0.7, 1.6
# The faster way is kept for this many windows before the other is tried again, so trials cost under 1% of the time.
_FIRST_RUN, _LONGEST_RUN = 128, 512


class Turns:
    """Runs the threads' work and times it. If `adaptive`, it tries one thread and all of them, and keeps the faster."""

    def __init__(self, *, adaptive: bool) -> None:
        self.cpu_seconds = 0.0
        self._adaptive = adaptive
        self._lock, self._turn = threading.Lock(), threading.Lock()
        self._alone = self._on_trial = False
        self._working, self._working_since = 0, 0.0
        self._parts, self._seconds, self._cpu_before = 0, 0.0, 0.0
        self._other_speed, self._run, self._windows = 0.0, 0, 0

    def serve(self, next_task: Callable[[], Task | None], work: Callable[[Task], object]) -> None:
        """The loop of each thread, which ends at the first None."""

        def step() -> bool:
            if (task := next_task()) is not None:
                self.run(work, task)
            return task is not None

        while step():
            # One thread keeps the turn. Passing it on would cost a wake-up and cold caches each time.
            with self._turn:
                while self._alone:
                    if not step():
                        return

    def run(self, work: Callable[[Task], Result], task: Task) -> Result:
        with self._lock:
            self._count(+1)
        start = time.thread_time()
        result = work(task)
        with self._lock:
            self._count(-1)
            self.cpu_seconds += time.thread_time() - start
            self._parts += 1
            if self._adaptive and self._seconds >= _WINDOW_SECONDS and self._parts >= _WINDOW_PARTS:
                self._choose(self._parts / self._seconds, (self.cpu_seconds - self._cpu_before) / self._seconds)
            if self._parts <= 0:
                self._seconds, self._cpu_before = 0.0, self.cpu_seconds
        return result

    def _count(self, change: int) -> None:
        now = time.perf_counter()
        if self._working:
            self._seconds += now - self._working_since
        self._working, self._working_since = self._working + change, now

    def _choose(self, speed: float, cores: float) -> None:
        self._parts, self._windows = 0, self._windows + 1
        if self._on_trial:
            self._on_trial, self._windows = False, 0
            if speed > self._other_speed:
                self._run = 0  # It has to win twice, since a pause may have slowed the other way.
            else:
                self._run = min(max(2 * self._run, _FIRST_RUN), _LONGEST_RUN)
                self._switch(speed)
        elif self._windows > self._run or speed < self._other_speed:
            self._on_trial = self._alone or _WAITING_CORES < cores < _PARALLEL_CORES
            if self._on_trial:
                self._switch(speed)

    def _switch(self, speed: float) -> None:
        self._alone, self._other_speed = not self._alone, speed
        self._parts = -self._working  # The next window begins when the parts that are under way have ended.
