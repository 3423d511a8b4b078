"""Runs a function in new processes, which are killed until one gets through."""

import itertools
import os
import signal

from torch.optim.optimizer import register_optimizer_step_post_hook

from support.new_process import in_new_process


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def with_kills(work, *, after_steps=None, most=30):
    """Each process gets SIGKILL after that many optimizer steps. Returns the result, and how many were killed."""
    folder = os.getcwd()

    def killable():
        os.chdir(folder)
        steps = itertools.count(1)
        register_optimizer_step_post_hook(lambda *_: kill() if next(steps) == after_steps else None)
        return work()

    killable.__module__ = work.__module__  # so that the test's own functions travel by value
    for kills in range(most):
        try:
            return in_new_process(killable), kills
        except EOFError:
            pass
    raise AssertionError(f"{most} starts did not finish the work.")
