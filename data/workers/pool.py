"""Starts worker processes, gives them batches to build, and ends them."""

import contextlib
import os
import pickle
import queue
import selectors
import signal
import socket
import subprocess
import sys
import threading
import warnings
import weakref
from collections import deque
from typing import TYPE_CHECKING

from restrike.data.loading import Loaded
from restrike.data.schedule import BatchRows, Position, Schedule
from restrike.data.threads import GRACE_SECONDS
from restrike.data.workers.channel import Channel
from restrike.data.workers.memory import Borrower
from restrike.data.workers.recipe import PackedRecipe
from restrike.data.workers.replies import Reply, ReplyReader

if TYPE_CHECKING:
    from restrike.data.device_stage import DeviceStage

#: Set in a worker's environment.
WORKER_VARIABLE = "RESTRIKE_DATA_WORKER"
# An endless wait would miss a Ctrl-C that lands on another thread, or a dead worker whose child holds its socket.
_CHECK_SECONDS = 0.1
# Garbage is not collected until the recipe has loaded, which shortens the imports.
_PROGRAM = (
    "import gc, sys; gc.disable(); sys.path[:] = {path!a}; "
    "from restrike.data.workers.process import main; main(*{arguments})"
)
# What terminals and schedulers send to a whole job. The parent decides what follows.
_JOB_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_FLAGS = {"optimize": "-O", "dont_write_bytecode": "-B", "ignore_environment": "-E", "no_user_site": "-s"}
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")
# Otherwise glibc gives each image's memory back, and the next one faults it in again. Its own tuning ends at these.
_MALLOC_SETTINGS = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}


class CannotStartError(Exception):
    """Workers cannot serve this recipe here. The message says why."""


class DeadWorkerError(RuntimeError):
    """A worker has ended without being asked to."""


class WorkerPool:
    """Running workers, and the batches that they have been given, in order."""

    def __init__(
        self, recipe: PackedRecipe, size: int, schedule: Schedule, depth: int, stage: "DeviceStage | None"
    ) -> None:
        self._schedule, self._depth = schedule, depth * size
        self._jobs: deque[_Job] = deque()
        self.warned: dict[str, object] = {}
        self._error: BaseException | None = None
        # It holds no reference to this object, so dropping the last reference to an iterator ends the workers.
        self._keeper = _Keeper(recipe, size, stage)
        self._finalizer = weakref.finalize(self, self._keeper.stop, GRACE_SECONDS)
        self._keeper.start()

    @property
    def pids(self) -> list[int]:
        return [worker.process.pid for worker in self._keeper.workers]

    @property
    def failure(self) -> BaseException | None:
        """The error that a batch came back with, or that ended the workers."""
        return self._error or self._keeper.failure

    def is_ready(self, *, wait: bool) -> bool:
        """Whether every worker has loaded the recipe. It raises if one could not."""
        while True:
            ready = self._keeper.ready.wait(_CHECK_SECONDS if wait else 0)
            self._keeper.raise_failure()
            if ready or not wait:
                return ready

    def replace_recipe(self, recipe: PackedRecipe) -> None:
        """For a pool that is ready. It is not ready again until every worker has loaded this one."""
        self._jobs.clear()
        self._keeper.send_recipe(recipe)

    def take(self, position: Position, *, cross_epochs: bool) -> Loaded:
        """Waits for the batch at `position`, after submitting the ones that follow it."""
        self.keep_only_from(position)
        jobs, schedule = self._jobs, self._schedule
        while len(jobs) <= self._depth:
            following = schedule.rolled_over(schedule.after_step(jobs[-1].position)) if jobs else position
            if following.epoch != position.epoch and not cross_epochs:
                break
            jobs.append(_Job(following, schedule.rows_at(following)))
            min(self._keeper.workers, key=lambda worker: len(worker.jobs)).submit(jobs[-1])
        reply = None
        while reply is None:
            self._keeper.raise_failure()
            with contextlib.suppress(queue.Empty):
                reply = jobs[0].reply.get(timeout=_CHECK_SECONDS)
        jobs.popleft()
        for warned in reply.warnings:
            if warned[0] not in self.warned:
                self.warned[warned[0]] = None
                warnings.warn_explicit(*warned)
        if reply.error is not None:
            self._error = reply.error
            raise reply.error
        return reply.value

    def keep_only_from(self, position: Position) -> None:
        """Forgets the submitted batches unless the first is at `position`."""
        if self._jobs and self._jobs[0].position != position:
            self._jobs.clear()

    def close(self) -> None:
        self._jobs.clear()
        self._keeper.stop(timeout=None)
        self._finalizer.detach()


class _Job:
    def __init__(self, position: Position, rows: BatchRows) -> None:
        self.position, self.rows = position, rows
        self.reply: queue.SimpleQueue[Reply] = queue.SimpleQueue()


class _Worker:
    def __init__(self, number: int, signals: list[int], stage: "DeviceStage | None") -> None:
        self.number = number
        #: What it has not yet replied to.
        self.jobs: deque[_Job | PackedRecipe] = deque()
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours)
        self.borrower = Borrower(None if stage is None else stage.pin)
        self.reader = ReplyReader(self.channel, self.borrower)
        arguments = (os.getpid(), theirs.fileno(), signals)
        program = _PROGRAM.format(path=[str(entry) for entry in sys.path], arguments=arguments)
        flags = ["-u", "-X", f"utf8={sys.flags.utf8_mode}"]
        flags += [flag for name, flag in _FLAGS.items() for _ in range(getattr(sys.flags, name))]
        environment = {
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # An op that uses JAX must leave the GPU's memory to training.
            **_MALLOC_SETTINGS,
            **os.environ,
            **dict.fromkeys(_THREAD_VARIABLES, "1"),
            WORKER_VARIABLE: str(number),
        }
        with theirs, contextlib.ExitStack() as on_error:
            on_error.enter_context(ours)
            self.process = subprocess.Popen(
                [sys.executable, *flags, "-c", program],
                stdin=subprocess.DEVNULL,
                env=environment,
                pass_fds=[theirs.fileno()],
            )
            on_error.pop_all()

    def submit(self, job: _Job | PackedRecipe) -> None:
        self.jobs.append(job)
        with contextlib.suppress(ConnectionError):  # The keeper reports a dead worker.
            if isinstance(job, _Job):
                self.channel.send(pickle.dumps(("batch", job.rows, self.borrower.returns())))
            else:
                self.channel.send(pickle.dumps(("recipe", job.offset, len(job.descriptors))))
                for descriptor in job.descriptors:
                    self.channel.send_file(descriptor)

    def kill(self) -> None:
        """Also ends the programs that its ops have started, which are in its process group."""
        self.process.kill()
        if self.process.returncode is None:  # Its id is still its own.
            with contextlib.suppress(OSError):
                os.killpg(self.process.pid, signal.SIGKILL)

    def death(self) -> Exception:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(GRACE_SECONDS)
        code, job = self.process.returncode, self.jobs[0] if self.jobs else None
        name = f"Data worker {self.number} (process {self.process.pid})"
        cure = "Pass num_workers=0 to run the reader and the ops in this process."
        if code is None or code >= 0:
            how = "closed its connection" if code is None else f"exited with code {code}"
            if isinstance(job, PackedRecipe):
                return CannotStartError(f"a worker {how} as it started")
        else:
            names = {known.value: known.name for known in signal.Signals}
            how = f"was killed by {names.get(-code, f'signal {-code}')}"
            if -code == signal.SIGKILL:
                cure = "If the machine ran out of memory, lower num_workers, prefetch or cache_bytes."
        if not isinstance(job, _Job):
            return DeadWorkerError(f"{name} {how} while it had no batch. {cure}")
        (epoch, consumed), indices = job.position, job.rows.indices.tolist()
        shown = ", ".join(map(str, indices[:8])) + ", ..." * (len(indices) > 8)
        return DeadWorkerError(
            f"{name} {how} while it loaded the batch at sample {consumed} of epoch {epoch} (indices {shown}). {cure}"
        )


class _Keeper(threading.Thread):
    """Starts the workers and takes their replies. Linux kills them when the thread that started them ends."""

    def __init__(self, recipe: PackedRecipe, size: int, stage: "DeviceStage | None") -> None:
        super().__init__(name="restrike-workers", daemon=True)
        self.workers: list[_Worker] = []
        #: Set while every worker has loaded the latest recipe, and once they have ended.
        self.ready = threading.Event()
        self._first_recipe, self._size, self._stage = [recipe], size, stage
        self._loading = 0
        self.failure: BaseException | None = None
        self._process_id = os.getpid()

    def raise_failure(self) -> None:
        if self.failure is not None:
            raise self.failure

    def send_recipe(self, recipe: PackedRecipe) -> None:
        self.ready.clear()
        self._loading = len(self.workers)
        for worker in self.workers:
            worker.submit(recipe)

    def stop(self, timeout: float | None) -> None:
        if self._process_id != os.getpid():
            return
        self.failure = self.failure or RuntimeError("The iterator was closed while a batch was being waited for.")
        for worker in self.workers:
            worker.kill()
        # The garbage collector may run this in the keeper itself.
        if self.is_alive() and self is not threading.current_thread():
            self.join(timeout)
        for worker in self.workers:
            if not self.is_alive():
                worker.channel.socket.close()

    def run(self) -> None:
        try:
            self._start_workers()
            self._serve()
        except BaseException as error:
            self.failure = self.failure or error
        finally:
            self.ready.set()
            for worker in self.workers:
                worker.kill()
            for worker in self.workers:
                worker.process.wait()
                with contextlib.suppress(OSError):
                    worker.channel.socket.shutdown(socket.SHUT_RDWR)  # ends a `submit` that is waiting
                worker.jobs.clear()
                worker.borrower.clear()

    def _start_workers(self) -> None:
        handled = [int(number) for number in signal.valid_signals() if callable(signal.getsignal(number))]
        signals = sorted({*handled, *(int(getattr(signal, name)) for name in _JOB_SIGNALS)} - {signal.SIGCHLD})
        signal.pthread_sigmask(signal.SIG_BLOCK, signals)  # Workers inherit this, so they are safe from their start.
        try:
            while len(self.workers) < self._size and self.failure is None:
                self.workers.append(_Worker(len(self.workers), signals, self._stage))
            self.send_recipe(self._first_recipe.pop())
        except OSError as error:
            raise CannotStartError(f"a process cannot be started ({error})") from error

    def _serve(self) -> None:
        with selectors.PollSelector() as selector:
            for worker in self.workers:
                selector.register(worker.channel.socket, selectors.EVENT_READ, worker)
            while self.failure is None:
                events = selector.select(_CHECK_SECONDS)
                for key, _ in events:
                    self._receive(key.data)
                for worker in () if events else self.workers:
                    if worker.process.poll() is not None:
                        raise worker.death()

    def _receive(self, worker: _Worker) -> None:
        try:
            reply = worker.reader.receive()
        except EOFError:
            raise worker.death() from None
        job = worker.jobs.popleft()
        if isinstance(job, _Job):
            if self._stage is not None and reply.error is None:
                reply = reply._replace(value=self._stage.send_shared(*reply.value))
            job.reply.put(reply)
        elif reply.error is not None:
            raise CannotStartError(f"a worker cannot load the recipe ({type(reply.error).__name__}: {reply.error})")
        else:
            worker.reader.classes = job.classes
            self._loading -= 1
            if not self._loading:
                self.ready.set()
