"""A process of its own that ends its parent when that does not stop in time. `deadline.py` starts it, as a script.

A thread would not do: C code that hangs may hold the interpreter's lock. It imports little, to start quickly.
Its input is the parent's wake-up file, to which Python's C handler writes each signal's number as one byte.
A zero byte announces a message with settings. `NO_SIGNAL` comes with the parent's present standard error.
"""

import _socket
import marshal
import os
import select
import sys
import time

NO_SIGNAL = b"\xff"
HEAD_START_SECONDS = 3.0  # of rank 0, which must have requeued the job before a launcher kills it for another's end


class Watchdog:
    def __init__(self, parent: int, stack_signal: int, stacks: int) -> None:
        self._parent, self._stack_signal, self._stacks = parent, stack_signal, stacks
        self._signals: dict[int, str] = {}  # those that start the clock, with their names
        self._requeue: dict[int, list[str]] = {}  # the command that a signal calls for
        self._seconds: float | None = None
        self._rank = 0
        self._received: set[int] = set()
        self._cause, self._since = "", 0.0

    def run(self) -> None:
        link = _socket.socket(fileno=0)
        _drop_output()
        while True:
            left = None
            if self._cause and self._seconds is not None:
                left = min(self._since + self._seconds - time.monotonic(), 3600)
            if left is not None and left <= 0:
                return self._end_parent()
            if select.select([0], [], [], left)[0]:
                byte, files, _, _ = link.recvmsg(1, _socket.CMSG_SPACE(4))
                if not byte:
                    return None
                for _, _, number in files:
                    _use_as_output(int.from_bytes(number[:4], sys.byteorder))
                self._on_signal(byte[0]) if byte[0] else self._on_message()

    def _on_signal(self, number: int) -> None:
        if number in self._signals:
            self._received.add(number)
            self._start(self._signals[number])

    def _on_message(self) -> None:
        message = marshal.loads(os.read(0, int.from_bytes(os.read(0, 2), "big")))
        self._signals, self._requeue = message["signals"], message["requeue"]
        self._seconds, self._rank = message["seconds"], message["rank"]
        if not self._signals:
            self._cause, self._received = "", set()
            _drop_output()
        if message["cause"]:
            self._start(message["cause"])
        if message["restart"]:
            self._since = time.monotonic()

    def _start(self, cause: str) -> None:
        if not self._cause:
            self._cause, self._since = cause, time.monotonic()

    def _end_parent(self) -> None:
        import signal

        _say(
            f"Rank {self._rank} has not stopped within {self._seconds:.4g} seconds after {self._cause}, and is killed. "
            'Run again with ckpt_path="auto" to go on from the last checkpoint. If it was only slow, allow it more '
            "with Trainer(preemption_timeout=SECONDS), or None for no limit. It and its child processes were here:"
        )
        family = _family(self._parent)
        for process in family:
            _say(f"Rank {self._rank}, process {process}:\n{self._stack_of(process)}")
        time.sleep(HEAD_START_SECONDS if self._rank else 0.3)
        for number in self._received & self._requeue.keys():
            if problem := requeue(self._requeue[number]):
                _say(f"The job was not requeued: {problem} Submit it again.")
        # The parent goes last: whoever waits for it must find nothing left.
        for process in reversed(dict.fromkeys([*family, *_family(self._parent)])):
            _send(process, signal.SIGKILL)

    def _stack_of(self, process: int) -> str:
        _send(process, self._stack_signal)
        time.sleep(0.3 if process == self._parent else 0.05)
        is_written = select.select([self._stacks], [], [], 0)[0]
        return os.read(self._stacks, 2**16).decode(errors="replace") if is_written else ""


def requeue(command: list[str]) -> str | None:
    """What went wrong, if anything did."""
    import subprocess

    try:
        subprocess.run(command, check=True, stdin=subprocess.DEVNULL, timeout=60)
    except (OSError, subprocess.SubprocessError) as error:
        return str(error)
    return None


def _use_as_output(file: int) -> None:
    if file != 2:
        os.dup2(file, 2)
        os.close(file)


def _drop_output() -> None:
    _use_as_output(os.open(os.devnull, os.O_WRONLY))


def _family(root: int) -> list[int]:
    """It and its descendants, but for this process."""
    parents, family = _parents(), [root]
    for process in family:
        family += [child for child, parent in parents.items() if parent == process and child != os.getpid()]
    return family


def _parents() -> dict[int, int]:
    import contextlib

    if not os.path.exists("/proc/self/stat"):
        with os.popen("ps -A -o pid= -o ppid=") as lines:
            return {int(process): int(parent) for process, parent in map(str.split, lines)}
    parents = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            parents[int(name)] = int(file.read().rpartition(b")")[2].split()[1])
    return parents


def _send(process: int, number: int) -> None:
    import contextlib

    with contextlib.suppress(OSError):
        os.kill(process, number)


def _say(text: str) -> None:
    import contextlib

    rest = f"{text}\n".encode()
    with contextlib.suppress(OSError):  # nobody may be reading any more
        while rest and select.select([], [2], [], 1)[1]:
            end = rest.rfind(b"\n", 0, select.PIPE_BUF) + 1 or select.PIPE_BUF  # more could block on a pipe
            rest = rest[os.write(2, rest[:end]) :]


if __name__ == "__main__":
    if os.fork():  # it lives on as nobody's child, since a program may wait for all of its own
        os._exit(0)
    Watchdog(*map(int, sys.argv[1:])).run()
