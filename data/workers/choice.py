"""Whether a recipe goes to worker processes when the user has not said."""

import contextlib
import hashlib
import multiprocessing
import os
import sys
from collections.abc import Iterable, Iterator

import numpy as np

from restrike.data.buffers import RowBlocks
from restrike.data.parts import is_built_in
from restrike.data.readers.array_reader import ArrayReader
from restrike.data.readers.dataset_reader import DatasetReader
from restrike.data.values import as_numpy, is_tensor
from restrike.data.workers.pool import WORKER_VARIABLE

# Starting a worker takes about this much CPU time: with NumPy and OpenCV, and with a library such as torch as well.
_START_SECONDS, _START_SECONDS_WITH_LIBRARIES = 0.5, 2.0
# Workers are started for the rest of a pass only if that is this many times the work of starting one.
_MIN_WORK_LEFT = 8
# Where no threads can help, less is enough, and it is judged as soon as loading has been timed for this long.
_MIN_WORK_LEFT_ALONE, _MIN_TIMED_SECONDS = 4, 0.1
# The memory of a worker that holds no data yet, for each second of its start.
_BYTES_PER_START_SECOND = 200 << 20
# An unpickled list of small objects takes about this many times the bytes of its pickle.
_UNPICKLED_SIZE = 4
_SPARE_DESCRIPTORS = 32
#: The part of the free memory that workers may take by default: once for their own needs, and once for shared arrays.
MEMORY_SHARE = 0.25


def users_parts(parts: Iterable[object]) -> list[object]:
    """Those that run the user's code or show the user's memory, and so may change or have side effects."""
    return [
        part
        for part in parts
        if not is_built_in(part) or isinstance(part, ArrayReader | DatasetReader) or _preference(part)
    ]


def seconds_before_workers(parts: list[object]) -> float | None:
    """The CPU time that loading must have used before workers are worth starting. None if they never are."""
    preferences = [_preference(part) for part in parts]
    # A daemon is a worker of a DataLoader or a pool, whose siblings use the other cores.
    if False in preferences or multiprocessing.current_process().daemon:
        return None
    if True in preferences:
        return _START_SECONDS_WITH_LIBRARIES
    # With no op, receiving a file's bytes from a worker costs more than reading them.
    only_reads = all(hasattr(part, "__getitem__") for part in parts)
    return None if only_reads or users_parts(parts) else _START_SECONDS


def workers_pay(start_seconds: float, spent: float, batches: int, batches_left: float) -> bool:
    """`spent` is the CPU time that `batches` have taken."""
    return spent >= start_seconds and spent * batches_left >= _MIN_WORK_LEFT * start_seconds * batches > 0


def workers_pay_early(start_seconds: float, spent: float, batches: int, batches_left: float) -> bool:
    """For a recipe that loads in the caller's thread, where each second without workers holds up the training."""
    return spent >= _MIN_TIMED_SECONDS and spent * batches_left >= _MIN_WORK_LEFT_ALONE * start_seconds * batches


def worker_bytes(start_seconds: float, pickled_bytes: int, batch: int, prefetch: int) -> float:
    """An estimate of one worker's memory. Beside those it loads ahead, it has a batch in use and one coming back."""
    return _BYTES_PER_START_SECOND * start_seconds + _UNPICKLED_SIZE * pickled_bytes + (prefetch + 2) * batch


def has_spare_descriptors(workers: int) -> bool:
    """Each worker takes one, and the script must not run out because of that."""
    return len(os.listdir("/proc/self/fd")) + workers + _SPARE_DESCRIPTORS <= os.sysconf("SC_OPEN_MAX")


def batch_bytes(batch: object) -> int:
    return sum(len(value) if isinstance(value, bytes) else getattr(value, "nbytes", 0) for value in _values(batch))


def same_values(batch: object, other: object) -> bool:
    """Whether the arrays, numbers and strings of two batches are equal bit for bit."""
    return list(map(_bits, _values(batch))) == list(map(_bits, _values(other)))


def obstacle() -> str | None:
    """Why this process can have no workers."""
    if WORKER_VARIABLE in os.environ:
        return "this process is itself a worker"
    if sys.platform != "linux" or not hasattr(os, "memfd_create"):
        return "workers need Linux, and a Python with os.memfd_create"
    if not sys.executable or getattr(sys, "frozen", False):
        return "this program has no Python interpreter to start"
    return None


def _values(batch: object) -> Iterator[object]:
    if isinstance(batch, RowBlocks):
        yield from batch.blocks
    elif isinstance(batch, dict | list | tuple):
        for value in batch.values() if isinstance(batch, dict) else batch:
            yield from _values(value)
    else:
        yield batch


def _bits(value: object) -> object:
    if is_tensor(value):
        with contextlib.suppress(TypeError):  # NumPy lacks its type.
            value = as_numpy(value.cpu())
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return value.shape, value.dtype, hashlib.sha256(value.tobytes()).digest()
    return repr(value) if isinstance(value, str | bytes | int | float) else None


def _preference(part: object) -> bool | None:
    preference = getattr(part, "prefers_processes", None)
    return preference if isinstance(preference, bool) else None
