"""The op of `moving_job`. It is apart so that workers need not import torch."""

import contextlib
import os
import signal
import time
from pathlib import Path

import numpy as np


class Noise:
    """It notes in `notes` how far each rank's workers are. With `signal_name`, their first batch sends it."""

    prefers_processes = True

    def __init__(self, notes, signal_name):
        self.notes, self.signal_name, self.in_worker = notes, signal_name, False

    def __setstate__(self, state):
        vars(self).update(state, in_worker=True)
        while not (self.notes / f"{os.getppid()}.gate").exists():
            time.sleep(0.01)
        (self.notes / f"{os.getppid()}.ready.{os.getpid()}").touch()

    def __call__(self, sample, rng):
        if self.in_worker:
            (self.notes / f"{os.getppid()}.served").touch()
            with contextlib.suppress(FileExistsError):
                (self.notes / "first").touch(exist_ok=False)
                if self.signal_name:
                    send(self.signal_name, os.getppid())
        return {"x": np.float32(sample["x"] + rng.random((2048, 8)))}  # large enough for shared memory


def in_session(session):
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, _, own, *_ = path.read_text().rpartition(")")[2].split()
            if state not in "ZX" and int(own) == session:
                yield int(path.parent.name)


def send(name, rank):
    """SIGTERM goes to each process of the job, as SLURM sends it, and SIGKILL to the rank alone."""
    for pid in list(in_session(os.getsid(0))) if name == "SIGTERM" else [rank]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, getattr(signal, name))
