"""How many threads a process loads with, how long it waits for them, and keeping OpenCV from adding its own."""

import math
import os
import sys
import threading
from pathlib import Path

# A thread that is inside OpenCV, torch or JAX when the interpreter ends can abort the process, so abandoned threads get
# a moment to finish their sample. One that is stuck is then left behind.
GRACE_SECONDS = 1.0
# Each sample holds the GIL for a moment, so threads beyond these add little.
_MOST_DEFAULT_THREADS = 8
_CGROUP = Path("/sys/fs/cgroup")


def default_threads(num_shards: int) -> int:
    """This rank's share of the cores that it may use."""
    cores = usable_cores()
    if ranks := _setting("LOCAL_WORLD_SIZE"):  # torchrun and Ray Train
        share = cores // ranks
    elif _setting("SLURM_NTASKS") > 1 and (granted := _setting("SLURM_CPUS_PER_TASK")):
        share = min(cores, granted)
    else:
        ranks = _setting("OMPI_COMM_WORLD_LOCAL_SIZE") or math.ceil(num_shards / (_setting("SLURM_NNODES") or 1))
        share = cores // ranks
    return max(1, min(share, _MOST_DEFAULT_THREADS))


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A container sees all of its host's cores, and is throttled to its quota. The files are of cgroup v2, then v1.
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = (int(word) for name in names for word in (_CGROUP / name).read_text().split())
        except (OSError, ValueError):
            continue
        if quota > 0:
            return min(cores, math.ceil(quota / period))
    return cores


def _setting(name: str) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else 0


class _SerialOpenCV:
    """Turns OpenCV's thread pool off while any pipeline's threads run. The setting is one for the whole process."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # The garbage collector may release while this thread holds.
        self._holders: set[object] = set()
        self._threads_before = 1

    def hold(self, holder: object) -> None:
        if holder in self._holders or (cv2 := sys.modules.get("cv2")) is None:
            return
        with self._lock:
            if not self._holders:
                self._threads_before = cv2.getNumThreads()
            self._holders.add(holder)
            # Not 1, which joins OpenCV's threads, and so hangs in a forked process.
            cv2.setNumThreads(0)

    def release(self, holder: object) -> None:
        with self._lock:
            if holder in self._holders:
                self._holders.remove(holder)
                if not self._holders and self._threads_before > 1:
                    sys.modules["cv2"].setNumThreads(self._threads_before)


serial_opencv = _SerialOpenCV()
