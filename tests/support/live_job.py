"""A job in another process that trains into the folder "run", and pauses."""

import contextlib
import os
import signal
import socket

from torch.utils.data import DataLoader

from restrike import ResumeError
from restrike.checkpoints import claim
from support.folders import Tiny, at_step, every, fit
from support.ranks import context


class WithWorker(Tiny):
    def train_dataloader(self):
        return DataLoader([0, 1, 1, 0], batch_size=2, num_workers=1, multiprocessing_context="fork")


def pausing_job(folder, host, paused, go_on):
    os.setsid()
    os.chdir(folder)
    claim.RENEW_SECONDS = 0.05
    if host:
        socket.gethostname = lambda: host
    try:
        fit(6, every(2), at_step(3, lambda: (paused.send(0), go_on.recv())), module=WithWorker())
    except ResumeError as error:
        paused.send(str(error))


@contextlib.contextmanager
def live_job(host=None):
    """In another process. It has saved step 2, and waits for a message."""
    ours, theirs = context.Pipe()
    process = context.Process(target=pausing_job, args=(os.getcwd(), host, theirs, theirs))
    process.start()
    try:
        assert ours.poll(120) and ours.recv() == 0
        yield process, ours
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()
