"""How many threads or workers a process loads with, how long it waits for them, and OpenCV's own threads."""

import contextlib
import math
import os
import sys
import threading
from pathlib import Path

# A thread that is inside OpenCV, torch or JAX when the interpreter ends can abort the process, so abandoned threads get
# a moment to finish their sample. One that is stuck is then left behind.
GRACE_SECONDS = 1.0
# Each sample holds the GIL for a moment, so threads beyond these add little.
_MAX_DEFAULT_THREADS = 8
# Each worker has its own interpreter and batches, so these bound the memory that the default takes.
_MAX_DEFAULT_WORKERS = 32


def default_threads(num_shards: int) -> int:
    return min(_share_of_cores(num_shards), _MAX_DEFAULT_THREADS)


def default_workers(num_shards: int) -> int:
    """None on one core. With more than four, one is left to the training loop."""
    cores = _share_of_cores(num_shards)
    return 0 if cores == 1 else min(cores - (cores > 4), _MAX_DEFAULT_WORKERS)


def share_of_memory(num_shards: int) -> float:
    """This rank's share of the bytes that are free, within its container's or job's limit. It needs Linux."""
    return free_memory() * min(1, _share_of_cores(num_shards) / _cores())


def free_memory() -> float:
    rooms = [math.inf]
    with contextlib.suppress(OSError, KeyError):
        rooms.append(_numbers_in(Path("/proc/meminfo"))["MemAvailable:"] * 1024)
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own = Path("/sys/fs/cgroup", controllers, path.lstrip("/"))
            for group in (own, *own.parents) if controllers in ("", "memory") else ():
                with contextlib.suppress(OSError, ValueError):  # It has no limit.
                    limit = int((group / ("memory.limit_in_bytes" if controllers else "memory.max")).read_text())
                    used = _numbers_in(group / "memory.stat")
                    rooms.append(limit - sum(used.get(kind, 0) for kind in ("anon", "shmem", "total_rss")))
    return min(rooms)


def _numbers_in(path: Path) -> dict[str, int]:
    return {name: int(number) for name, number, *_ in map(str.split, path.read_text().splitlines())}


def _cores() -> int:
    """Unlike `os.cpu_count`, it honours CPU affinity and a container's quota."""
    # Here, because it is slow to import. `joblib.cpu_count` would give 1 where /dev/shm is full or missing.
    from joblib.externals import loky

    return loky.cpu_count()


def _share_of_cores(num_shards: int) -> int:
    """This rank's share of the cores that it may use."""
    cores = _cores()
    if ranks := _env_int("LOCAL_WORLD_SIZE"):  # torchrun and Ray Train
        share = cores // ranks
    elif _env_int("SLURM_NTASKS") > 1 and (granted := _env_int("SLURM_CPUS_PER_TASK")):
        share = min(cores, granted)
    else:
        ranks = _env_int("OMPI_COMM_WORLD_LOCAL_SIZE") or math.ceil(num_shards / (_env_int("SLURM_NNODES") or 1))
        share = cores // ranks
    return max(1, share)


def in_loading_thread() -> bool:
    return threading.current_thread().name == "restrike-data"


def _env_int(name: str) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else 0


class _SerialOpenCV:
    """Turns OpenCV's thread pool off while any pipeline's threads run. The setting is one for the whole process."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # Garbage collection may call `release` in a thread that is in `hold`.
        self._holders: set[object] = set()
        self._threads_before = 1

    def hold(self, holder: object) -> None:
        if holder in self._holders or (cv2 := sys.modules.get("cv2")) is None:
            return
        with self._lock:
            if not self._holders:
                self._threads_before = cv2.getNumThreads()
            self._holders.add(holder)
            # Passing 1 would join OpenCV's threads, which hangs in a forked process.
            cv2.setNumThreads(0)

    def release(self, holder: object) -> None:
        with self._lock:
            if holder in self._holders:
                self._holders.remove(holder)
                if not self._holders and self._threads_before > 1:
                    sys.modules["cv2"].setNumThreads(self._threads_before)


serial_opencv = _SerialOpenCV()
