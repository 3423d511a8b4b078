"""The program of a worker process."""

import contextlib
import ctypes
import gc
import os
import pickle
import signal
import socket
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from restrike.data.assembly import BatchBuilder
from restrike.data.buffers import Allocate, allocate_in_blocks
from restrike.data.deferred import Scaling
from restrike.data.loading import Loader, Result
from restrike.data.schedule import BatchRows
from restrike.data.seeding import isolated
from restrike.data.types import Batch
from restrike.data.unseeded import DrawWatch
from restrike.data.workers.channel import Channel
from restrike.data.workers.memory import Lender
from restrike.data.workers.recipe import unpack_recipe
from restrike.data.workers.replies import ReplyWriter, Warned

_PR_SET_PDEATHSIG = 1


class Task(NamedTuple):
    """What every worker of a pool does. `make_loader` takes the arguments `num_threads`, `stage` and `blocks`."""

    make_loader: Callable[..., Loader]
    num_threads: int
    for_device: bool
    blocks: int


class _ParentsStage(NamedTuple):
    """Takes the place of the device stage, which runs in the parent."""

    allocate: Allocate

    def send(self, batch: Batch, scaling: Scaling | None) -> tuple[Batch, Scaling | None]:
        return batch, scaling


def main(parent: int, end: int, signals: list[int]) -> None:
    """Replies to each message, which is a recipe or the rows of a batch. The parent has blocked `signals`."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        return
    # A notebook's kernel cannot shut down while its group has a process that ignores SIGTERM.
    os.setpgid(0, 0)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # Outside the terminal's group, printing could otherwise stop it.
    for number in signals:
        # Unlike SIG_IGN, a handler is not passed on to the programs that an op runs.
        signal.signal(number, lambda number, frame: None)
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.set_inheritable(end, False)
    channel, lender = Channel(socket.socket(fileno=end)), Lender()
    warned = _collect_warnings()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            match pickle.loads(channel.receive()):
                case "recipe", offset, count:
                    descriptors = [channel.receive_file() for _ in range(count)]
                    loaded, error = _attempt(_load, descriptors, offset, lender.allocate)
                    if loaded is None:  # The parent ends the workers.
                        ReplyWriter(channel, lender, []).send(None, error)
                        continue
                    build, classes = loaded
                    writer = ReplyWriter(channel, lender, classes)
                    gc.collect()  # The last recipe's cache must not be closed while this one's is locked.
                    gc.enable()
                    writer.send(None)
                case "batch", rows, returns:
                    for number, reusable in returns:
                        lender.take_back(number, reusable)
                    writer.send(*_attempt(build, rows), warned)
            warned.clear()  # The parent has had the warnings of the recipe's imports.


def _attempt(function: Callable[..., Result], *args: object) -> tuple[Result | None, BaseException | None]:
    try:
        return function(*args), None
    except BaseException as error:
        return None, error


def _load(descriptors: list[int], offset: int, allocate: Allocate) -> tuple[Callable[[BatchRows], object], list[type]]:
    task, classes = unpack_recipe(descriptors, offset)
    assert isinstance(task, Task)
    return _builder(task, allocate), classes


def _builder(task: Task, allocate: Allocate) -> Callable[[BatchRows], object]:
    stage = _ParentsStage(allocate) if task.for_device else None
    loader = task.make_loader(num_threads=0, stage=stage, blocks=task.blocks)
    loader.allocate = allocate if task.blocks == 1 else partial(allocate_in_blocks, allocate, task.blocks)
    if (cv2 := sys.modules.get("cv2")) is not None:
        cv2.setNumThreads(0)
    if loader.uses_global_generators:
        with isolated():  # It imports torch, for which the first batch would otherwise wait.
            pass
    if task.num_threads <= 1 or loader.uses_global_generators:
        return DrawWatch(loader).load_alone
    threads = ThreadPoolExecutor(task.num_threads)

    def build(rows: BatchRows) -> object:
        builder = BatchBuilder(loader, rows)
        loads = [threads.submit(builder.load, group) for group in builder.groups]
        # Every row is waited for, so that none is still being written during the next batch.
        for error in [load.exception() for load in loads]:
            if error is not None:
                raise error
        return builder.finish()

    return build


def _collect_warnings() -> list[Warned]:
    """The parent's filters decide what becomes of them."""
    warned: list[Warned] = []

    def note(message: object, category: type[Warning], filename: str, lineno: int, *_: object, **__: object) -> None:
        files = {getattr(module, "__dict__", {}).get("__file__"): name for name, module in list(sys.modules.items())}
        warned.append((str(message), category, filename, lineno, files.get(filename, "__main__")))

    warnings.simplefilter("default")
    warnings.showwarning = note
    return warned
