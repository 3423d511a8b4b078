"""Loads batches ahead of their consumer, in threads."""

import contextlib
import os
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial

from restrike.data.assembly import BatchBuilder, Unfinished
from restrike.data.loading import Loaded, Loader
from restrike.data.schedule import BatchRows, Position, Schedule
from restrike.data.threads import GRACE_SECONDS, serial_opencv
from restrike.data.turns import Turns

# An endless wait would miss a Ctrl-C that lands just before it begins, or on another thread.
_SIGNAL_CHECK_SECONDS = 0.1


class Prefetcher:
    """A running pool of threads, and the batches that they have been given, in order."""

    def __init__(self, loader: Loader, schedule: Schedule, depth: int, turns: Turns) -> None:
        self._loader, self._schedule, self._depth = loader, schedule, depth
        # The pool holds no reference to this object, so dropping the last reference to an iterator stops its threads.
        self._pool = _Pool(turns)
        self._finalizer = weakref.finalize(self, self._pool.stop, GRACE_SECONDS)

    def take(self, position: Position, *, cross_epochs: bool) -> "Loaded | Unfinished":
        """Waits for the batch at `position`, after submitting the ones that follow it."""
        self._pool.grow_to(self._loader.num_threads)
        self.keep_only_from(position)
        jobs, schedule = self._pool.jobs, self._schedule
        while len(jobs) <= self._depth:
            following = schedule.rolled_over(schedule.after_step(jobs[-1].position)) if jobs else position
            if following.epoch != position.epoch and not cross_epochs:
                break
            self._pool.submit(_BatchJob(self._loader, following, schedule.rows_at(following)))
        batch = jobs[0].result()
        jobs.popleft()
        return batch

    def wait_until_idle(self) -> None:
        while not all(job.done for job in self._pool.jobs):
            time.sleep(0.005)

    def keep_only_from(self, position: Position) -> None:
        """Cancels the queued batches unless the first is at `position`."""
        if self._pool.jobs and self._pool.jobs[0].position != position:
            self._pool.cancel_jobs()

    def close(self) -> None:
        self._pool.stop(timeout=None)
        self._finalizer.detach()


class _BatchJob:
    """One batch, split into a part for each thread. The thread that finishes last assembles it."""

    def __init__(self, loader: Loader, position: Position, rows: BatchRows) -> None:
        self.position = position
        self.cancelled = False
        self._builder = BatchBuilder(loader, rows)
        self.num_parts = self._parts_left = max(1, min(loader.num_threads, len(self._builder.groups)))
        self._errors: dict[int, BaseException] = {}
        self._lock = threading.Lock()
        self._outcome: queue.SimpleQueue[Loaded | Unfinished | BaseException] = queue.SimpleQueue()

    def run_part(self, part: int) -> None:
        # Errors of every kind are passed on, since a thread that died would leave the consumer waiting for ever.
        for group in self._builder.groups[part :: self.num_parts]:
            if self.cancelled:
                return
            try:
                self._builder.load(group)
            except BaseException as error:
                self._errors[group.start] = error
                break
        with self._lock:
            self._parts_left -= 1
            last = self._parts_left == 0
        if not last or self.cancelled:
            return
        try:
            # The first error by row is raised, whichever thread was quicker.
            self._outcome.put(self._errors[min(self._errors)] if self._errors else self._builder.finish())
        except BaseException as error:
            self._outcome.put(error)

    @property
    def done(self) -> bool:
        return not self._outcome.empty()

    def result(self) -> "Loaded | Unfinished":
        outcome = None
        while outcome is None:
            with contextlib.suppress(queue.Empty):
                outcome = self._outcome.get(timeout=_SIGNAL_CHECK_SECONDS)
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome


class _Pool:
    """Daemon threads. `ThreadPoolExecutor` would not do: it finishes all queued work before the process may exit."""

    def __init__(self, turns: Turns) -> None:
        self.jobs: deque[_BatchJob] = deque()
        self._turns = turns
        self._parts: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._process_id = os.getpid()

    @property
    def forked(self) -> bool:
        return self._process_id != os.getpid()

    def grow_to(self, num_threads: int) -> None:
        serial_opencv.hold(self)
        while len(self._threads) < num_threads:
            self._threads.append(threading.Thread(target=self._work, name="restrike-data", daemon=True))
            self._threads[-1].start()

    def submit(self, job: _BatchJob) -> None:
        self.jobs.append(job)
        for part in range(job.num_parts):
            self._parts.put(partial(job.run_part, part))

    def cancel_jobs(self) -> None:
        while self.jobs:
            self.jobs.pop().cancelled = True

    def stop(self, timeout: float | None) -> None:
        if self.forked:
            return
        self.cancel_jobs()
        self._parts.put(None)
        deadline = None if timeout is None else time.monotonic() + timeout
        for thread in self._threads:
            # The garbage collector may run this in one of the pool's own threads.
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(None if deadline is None else max(0.0, deadline - time.monotonic()))
        serial_opencv.release(self)

    def _work(self) -> None:
        self._turns.serve(self._parts.get, lambda run_part: run_part())
        self._parts.put(None)  # Makes the next thread stop too.
