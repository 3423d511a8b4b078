"""Reads and sets what persistent workers' copies of a stream remember from one pass to the next."""

import functools
import multiprocessing
import pickle
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import NoReturn, TypedDict, TypeVar

from torch.utils.data import get_worker_info

from restrike.data.sources import random_state
from restrike.data.sources.attributes import Attributes, AttributeState
from restrike.data.sources.libraries import forget_loaded_state
from restrike.data.sources.torch_compat import NO_TASK, task_queues

T = TypeVar("T")
SECONDS_TO_ANSWER = 60  # a worker first loads the batches that it was asked for
_watched: list[object] = []  # in a worker: its data set and its collate function


class WorkerCopy(TypedDict):
    attributes: AttributeState
    random: random_state.RandomState


def watch_this_worker(collate_fn: object) -> None:
    """Call it as a persistent worker starts, since only later changes are saved."""
    _watched[:] = [_dataset(), collate_fn]
    _attributes()


def read_copies(iterator: object) -> list[WorkerCopy] | None:
    """One for each of the iterator's workers; None if any of them does not answer."""
    return _call_in_workers(iterator, [_read] * len(task_queues(iterator)))


def write_copies(iterator: object, copies: list[WorkerCopy]) -> bool:
    """Whether every worker has taken its state."""
    return _call_in_workers(iterator, [functools.partial(_write, copy) for copy in copies]) is not None


def forget_loaded_copies(iterator: object) -> None:
    _call_in_workers(iterator, [_forget] * len(task_queues(iterator)))


def _call_in_workers(iterator: object, functions: Sequence[Callable[[], T]]) -> list[T] | None:
    """Each call runs after the tasks that its worker already has, so timing does not decide what it sees."""
    queues = task_queues(iterator)
    if not queues or len(queues) != len(functions):
        return None
    with ExitStack() as pipes:
        receivers, deadline = [], time.monotonic() + SECONDS_TO_ANSWER
        for queue, function in zip(queues, functions, strict=True):
            receiver, sender = map(pipes.enter_context, multiprocessing.Pipe(duplex=False))
            queue.put(_Call(function, sender))
            receivers.append(receiver)
        for receiver in receivers:
            while not receiver.poll(0.1):
                if time.monotonic() > deadline or not task_queues(iterator):
                    return None
        answers = [receiver.recv_bytes() for receiver in receivers]
    return [pickle.loads(answer) for answer in answers] if all(answers) else None


class _Call:
    """Runs a function in the worker that unpickles it, which then goes on waiting for a task."""

    def __init__(self, function: Callable[[], object], answer: Connection) -> None:
        self._arguments = (pickle.dumps(function), answer)  # the queue's own pickler would share each tensor

    def __reduce__(self) -> tuple[object, ...]:
        return _run, self._arguments


def _run(function: bytes, answer: Connection) -> NoReturn:
    result = b""
    with suppress(Exception):  # the main process says what could not be saved or restored
        result = pickle.dumps(pickle.loads(function)())
    with suppress(OSError), answer:
        answer.send_bytes(result)
    raise NO_TASK


def _read() -> WorkerCopy:
    return {"random": random_state.capture(), "attributes": _attributes().capture()}


def _write(copy: WorkerCopy) -> None:
    _attributes().restore(copy["attributes"])
    _forget()
    random_state.restore(copy["random"])


def _forget() -> None:
    forget_loaded_state(_dataset())


def _dataset() -> object:
    worker = get_worker_info()
    assert worker is not None
    return worker.dataset


@functools.cache
def _attributes() -> Attributes:
    return Attributes(_watched or [_dataset()])
