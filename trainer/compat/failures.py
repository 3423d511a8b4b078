"""After an error on one of several ranks. The others may never join a collective, so this rank must wait in none."""

import atexit
import contextlib
import itertools
import logging
import os
import re
import sys
import threading
import time
from collections.abc import Iterator

import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from restrike.compat import lightning
from restrike.compat.callbacks import ModelCheckpoint, callbacks_of
from restrike.compat.lightning import pl
from restrike.compat.overrides import overriding

PATIENCE_SECONDS = 3.0  # for the other ranks to fail too

_FROM_A_COLLECTIVE = re.compile(r"gloo|nccl|by peer", re.IGNORECASE)
_votes = itertools.count()


class RanksGoneError(RuntimeError):
    """A collective was called after an error that not all ranks have had."""


def comes_from_collective(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and bool(_FROM_A_COLLECTIVE.search(str(error)))


def all_ranks_failed(trainer: pl.Trainer, error: BaseException) -> bool:
    """Whether all have this kind of error at this step, so that collectives still work. All get the same answer.

    They meet in the process group's store, which unlike a collective can be left when the others do not come.
    """
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")  # torchrun may keep its store
    key = f"restrike/failed/{attempt}/{next(_votes)}/{trainer.global_step}/{type(error).__name__}"
    if comes_from_collective(error):
        return False
    with contextlib.suppress(RuntimeError):  # the store has ended with its rank
        store, end = dist.distributed_c10d._get_default_store(), time.monotonic() + PATIENCE_SECONDS
        count = store.add(key, 1)
        while count < trainer.world_size and time.monotonic() < end:
            time.sleep(0.02)
            count = store.add(key, 0)
        return store.compare_set(f"{key}/answer", "", "all" if count == trainer.world_size else "some") == b"all"
    return False


@contextlib.contextmanager
def showing_if_slow(trainer: pl.Trainer, error: BaseException) -> Iterator[None]:
    """Python prints an error only after all hooks and teardown, and by then the launcher may have killed the rank."""
    message = f"Rank {trainer.global_rank} is still cleaning up after this error:"
    timer = threading.Timer(PATIENCE_SECONDS + 1, logging.getLogger(__name__).error, [message], {"exc_info": error})
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@contextlib.contextmanager
def keeping_last_files(trainer: pl.Trainer) -> Iterator[None]:
    """A file that lacks the ranks' state must not take the place of `last.ckpt`."""
    with contextlib.ExitStack() as stack:
        for saver in callbacks_of(trainer, ModelCheckpoint):
            stack.enter_context(overriding(saver, _save_last_checkpoint=lambda *_, **__: None))
        yield


@contextlib.contextmanager
def without_other_ranks(trainer: pl.Trainer) -> Iterator[None]:
    """The strategy's barriers and decisions involve only this rank, and any other collective raises."""

    def own(_: object, obj: object = None, *args: object, decision: object = None, **kwargs: object) -> object:
        return obj if decision is None else decision

    alone = overriding(trainer.strategy, barrier=lambda *_, **__: None, broadcast=own, reduce_boolean_decision=own)
    with alone, _RefusingCollectives():
        yield


class _RefusingCollectives(TorchDispatchMode):
    """Each collective is an operator, whatever its group and whoever calls it."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):  # type: ignore[no-untyped-def]
        if re.match(r"_?c10d", str(func)):
            raise RanksGoneError(
                f"A collective ({func}) was called after the error above. Not all ranks have had that error, so it "
                "would wait for ever. Call none in `on_exception`."
            )
        return func(*args, **(kwargs or {}))


def end_started_ranks_at_exit(trainer: pl.Trainer) -> None:
    """If the error ends this process. A rank that is busy, or waits in NCCL, would not notice."""
    launcher = trainer.strategy.launcher
    started = launcher.procs if isinstance(launcher, lightning.ScriptLauncher) else []

    def end() -> None:
        while started and hasattr(sys, "last_value"):
            started.pop().kill()  # taken off the list, or the launcher's watcher would kill this process

    if started:
        atexit.register(end)
