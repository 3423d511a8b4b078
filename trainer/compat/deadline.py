"""`preemption_timeout`: how long a process may take to stop. The process in `watchdog.py` enforces it."""

import contextlib
import faulthandler
import marshal
import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Literal

from restrike.compat import watchdog
from restrike.compat.lightning import rank_zero_warn

PreemptionTimeout = float | timedelta | Literal["auto"] | None

AUTO_SECONDS = 90.0
AUTO_SECONDS_FOR_SAVE = 600.0
AUTO_MARGIN = 3  # times the longest wait for a batch's end so far

# Asks a process for its stack. Nothing else uses it, and a process without a handler ignores it.
_STACK_SIGNAL = getattr(signal, "SIGURG", 0)
_HAS_SIGNALS = hasattr(signal, "pthread_sigmask")  # on Windows, SIGTERM kills at once


class Deadline:
    """The clock starts with a signal. With "auto" it starts again at each sign of progress."""

    def __init__(self, timeout: PreemptionTimeout = "auto") -> None:
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        is_number = isinstance(seconds, int | float) and not isinstance(seconds, bool)
        if not (seconds > 0 if is_number else seconds in ("auto", None)):  # type: ignore[operator]
            raise ValueError(
                f"Trainer(preemption_timeout={timeout!r}) is no time limit. Pass a positive number of seconds, a "
                'timedelta, "auto", or None for no limit.'
            )
        self._timeout = timeout
        self._is_auto = seconds == "auto"
        self._seconds = float(seconds) if is_number else AUTO_SECONDS if self._is_auto else math.inf  # type: ignore[arg-type]
        self._signals: dict[int, str] = {}
        self._requeue: dict[int, list[str]] = {}
        self._rank, self._saves = 0, 0
        self._progressed = time.monotonic()

    def __reduce__(self) -> tuple[object, ...]:
        return Deadline, (self._timeout,)  # a copy watches nothing

    def watch(self, signals: list[int], requeue: dict[int, list[str]], rank: int) -> None:
        """Until `release`, each of `signals` starts the clock. `requeue` has the commands to run if time is up."""
        if self._seconds == math.inf or not _HAS_SIGNALS or threading.current_thread() is not threading.main_thread():
            return
        self._signals = {int(number): signal.Signals(number).name for number in signals}
        self._requeue, self._rank, self._progressed = requeue, rank, time.monotonic()
        if self not in _link.deadlines:
            _link.add(self)
        self._tell()

    def release(self) -> None:
        if self in _link.deadlines:
            _link.remove(self)
            self._signals = {}
            if _link.deadlines:  # that of a run from whose hook this one was started
                _link.deadlines[-1].progress(is_stopping=True)
            else:
                _link.send(self._settings())

    def on_signal(self, number: int) -> None:
        """From the Python handler, since the wake-up file may be somebody else's."""
        if self in _link.deadlines:
            _link.write(bytes([number]))

    def start(self, cause: str) -> None:
        self._tell(cause=cause)

    def progress(self, *, is_stopping: bool) -> None:
        now = time.monotonic()
        needed, self._progressed = AUTO_MARGIN * (now - self._progressed), now
        if needed > self._seconds and self._is_auto:
            self._seconds = needed
        elif not is_stopping:
            return
        self._tell(restart=self._is_auto)

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        self._saves += 1
        self._tell(restart=self._is_auto)
        try:
            yield
        finally:
            self._saves -= 1
            self._tell(restart=self._is_auto)

    def has_requeued(self) -> None:
        self._requeue = {}
        self._tell()

    def _tell(self, *, cause: str = "", restart: bool = False) -> None:
        if self in _link.deadlines:
            _link.send(self._settings() | {"cause": cause, "restart": restart})

    def _settings(self) -> dict[str, object]:
        seconds = max(self._seconds, AUTO_SECONDS_FOR_SAVE) if self._is_auto and self._saves else self._seconds
        settings = {"signals": self._signals, "requeue": self._requeue, "seconds": seconds, "rank": self._rank}
        return settings | {"cause": "", "restart": False}


class _Link:
    """To this process's watchdog, which starts with the first run and ends when the socket is closed."""

    def __init__(self) -> None:
        self.deadlines: list[Deadline] = []  # of the runs under way
        self._pipe: int | None = None
        self._stacks = -1  # to the watchdog, which prints each stack in one piece, so that the ranks' do not mix
        self._has_wakeup_file = False
        self._forking = threading.local()

    def add(self, deadline: Deadline) -> None:
        if self._pipe is not None and not self.deadlines and _has_ended(self._pipe):
            os.close(self._pipe)
            os.close(self._stacks)
            self._pipe = None
        if self._pipe is None:
            try:
                self._pipe, self._stacks = _start_watchdog()
            except OSError as error:
                return rank_zero_warn(f"preemption_timeout has no effect, as its process did not start: {error}")
        if not self.deadlines:
            with contextlib.suppress(OSError), _as_socket(self._pipe) as link:
                socket.send_fds(link, [watchdog.NO_SIGNAL], [2])  # for this run only: its reader may wait for its end
            faulthandler.register(_STACK_SIGNAL, file=self._stacks)
            earlier = signal.set_wakeup_fd(self._pipe, warn_on_full_buffer=False)
            self._has_wakeup_file = earlier == -1
            if not self._has_wakeup_file:  # such as asyncio's
                signal.set_wakeup_fd(earlier)
        return self.deadlines.append(deadline)

    def remove(self, deadline: Deadline) -> None:
        self.deadlines.remove(deadline)
        if not self.deadlines:
            faulthandler.unregister(_STACK_SIGNAL)
            self._give_up_wakeup_file()

    def send(self, settings: dict[str, object]) -> None:
        message = marshal.dumps(settings)
        self.write(b"\0" + len(message).to_bytes(2, "big") + message)  # short enough to be written in one piece

    def write(self, message: bytes) -> None:
        if self._pipe is not None:
            with contextlib.suppress(OSError):
                os.write(self._pipe, message)

    # A forked worker must not report its own signals as this process's, not even in its first moment.

    def before_fork(self) -> None:
        self._forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() if self.deadlines else [])

    def after_fork_in_parent(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._forking.mask)

    def after_fork_in_child(self) -> None:
        self._give_up_wakeup_file()
        if self._pipe is not None:
            os.close(self._pipe)
        self._pipe, self.deadlines = None, []
        self.after_fork_in_parent()

    def _give_up_wakeup_file(self) -> None:
        if self._has_wakeup_file and (present := signal.set_wakeup_fd(-1)) != self._pipe:
            signal.set_wakeup_fd(present)
        self._has_wakeup_file = False


def _start_watchdog() -> tuple[int, int]:
    """Returns the socket to it, and the pipe for stacks."""
    if not sys.executable or getattr(sys, "frozen", False):  # a bundled program would start itself again
        raise OSError("there is no Python interpreter to run it")
    their_stacks, stacks = os.pipe()
    command = [
        sys.executable,
        "-I",
        "-S",
        watchdog.__file__,
        *map(str, (os.getpid(), int(_STACK_SIGNAL), their_stacks)),
    ]
    theirs, ours = (end.detach() for end in socket.socketpair())
    # It inherits the mask, and so outlives the signals that a scheduler sends to all of a job's processes.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        subprocess.call(
            command, stdin=theirs, stdout=subprocess.DEVNULL, pass_fds=[their_stacks], start_new_session=True
        )
        os.set_blocking(ours, False)
        if _has_ended(ours):
            raise OSError(f"{sys.executable} could not run {watchdog.__file__}")
    except OSError:
        os.close(ours)
        os.close(stacks)
        raise
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.close(theirs)
        os.close(their_stacks)
    os.set_blocking(stacks, False)
    return ours, stacks


def _has_ended(link: int) -> bool:
    try:
        return not os.read(link, 1)
    except OSError as error:
        return not isinstance(error, BlockingIOError)


@contextlib.contextmanager
def _as_socket(number: int) -> Iterator[socket.socket]:
    link = socket.socket(fileno=number)
    try:
        yield link
    finally:
        link.detach()


_link = _Link()
if _HAS_SIGNALS:
    os.register_at_fork(
        before=_link.before_fork, after_in_parent=_link.after_fork_in_parent, after_in_child=_link.after_fork_in_child
    )
