"""`async_checkpoints=True`: a save returns once the state is copied, and a thread writes the file."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from operator import getitem
from typing import Any

import fsspec
import torch

from restrike.checkpoints.snapshot import Snapshot, Snapshots, is_plain
from restrike.compat.callbacks import foreseeing_files, saver_needs_file_at_once
from restrike.compat.lightning import is_overridden, pl
from restrike.compat.loggers import uploads_checkpoints


class BackgroundCheckpointIO(pl.plugins.CheckpointIO):
    """Hands writes and removals to `files` in the order they were asked for, and none after one that failed."""

    def __init__(self, trainer: pl.Trainer, files: pl.plugins.CheckpointIO) -> None:
        super().__init__()
        self._trainer, self._files = trainer, files
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="restrike-checkpoints")
        self._snapshots = Snapshots()
        self._snapshot_step: int | None = None
        self._step_at_start: int | None = trainer.global_step if trainer.is_global_zero else None
        self._last_job: Future[None] | None = None
        self._outcomes: dict[str, bool] = {}  # by path: whether there is a file once the jobs are done
        self._failure: BaseException | None = None

    def __reduce__(self) -> Any:
        return getitem, ([self._files], 0)  # a copy of the Trainer, as in a loader's worker, has no thread

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        trainer = self._trainer
        if saver_needs_file_at_once(trainer, path) or any(map(uploads_checkpoints, trainer.loggers)):
            self.wait()
            return self._files.save_checkpoint(checkpoint, path, storage_options=storage_options)
        # `save_last` and further callbacks save one state several times in a row.
        again = self._last_job is not None and self._snapshot_step == trainer.global_step
        snapshot = self._snapshots.share(checkpoint) if again else None
        if snapshot is None:
            self.wait()
            snapshot, self._snapshot_step = self._snapshots.take(checkpoint), trainer.global_step
        self._queue(partial(self._write, snapshot, storage_options), path, leaves_a_file=True)

    def remove_checkpoint(self, path: Any) -> None:
        self._queue(self._files.remove_checkpoint, path, leaves_a_file=False)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        self.wait()
        return self._files.load_checkpoint(*args, **kwargs)

    def after_batch(self) -> None:
        if self._failure is not None:
            self.wait()
        # The first update has made the optimizer's state.
        if self._step_at_start is not None and self._trainer.global_step > self._step_at_start:
            self._step_at_start = None
            if self._snapshot_step is None and self._trainer.checkpoint_callbacks:
                self._last_job = self._thread.submit(self._snapshots.prepare, _largest_tensors(self._trainer))

    def will_exist(self, path: Any) -> bool | None:
        """None where no job changes what is there now."""
        waiting = self._last_job is not None and not self._last_job.done()
        return self._outcomes.get(_full_name(path)) if waiting else None

    def wait(self) -> None:
        """Until every job is done. Raises, once, what a job raised."""
        if self._last_job is not None:
            self._last_job.result()
        failure, self._failure, self._last_job, self._outcomes = self._failure, None, None, {}
        if failure is not None:
            raise failure

    def close(self) -> None:
        self._thread.shutdown()
        self.wait()

    def _queue(self, job: Callable[[str], None], path: Any, *, leaves_a_file: bool) -> None:
        name = _full_name(path)  # now, since the working directory may change
        self._outcomes[name] = leaves_a_file
        self._last_job = self._thread.submit(self._attempt, job, name)

    def _attempt(self, job: Callable[[str], None], path: str) -> None:
        try:
            if self._failure is None:
                job(path)
        except BaseException as error:
            self._failure = error

    def _write(self, snapshot: Snapshot, storage_options: Any, path: str) -> None:
        self._files.save_checkpoint(snapshot.checkpoint(), path, storage_options=storage_options)


def check_can_save_in_background(strategy: pl.strategies.Strategy) -> None:
    if type(strategy).save_checkpoint is not pl.strategies.Strategy.save_checkpoint:
        raise ValueError(
            f"async_checkpoints=True cannot work with {type(strategy).__name__}, which writes its files in its own "
            "way. Leave the flag out."
        )


@contextmanager
def saving_in_background(trainer: pl.Trainer) -> Iterator[BackgroundCheckpointIO]:
    """Every file is written, and the snapshot's memory is free, when this ends."""
    strategy = trainer.strategy
    files = strategy.checkpoint_io
    background = strategy.checkpoint_io = BackgroundCheckpointIO(trainer, files)
    try:
        with foreseeing_files(trainer, background.will_exist):
            yield background
    finally:
        strategy.checkpoint_io = files
        background.close()


def wait_for_files(trainer: pl.Trainer, *, on_every_rank: bool = False) -> None:
    if isinstance(files := trainer.strategy.checkpoint_io, BackgroundCheckpointIO):
        files.wait()
        if on_every_rank:
            trainer.strategy.barrier("checkpoints are written")


def _largest_tensors(trainer: pl.Trainer) -> list[torch.Tensor]:
    """What most of a checkpoint will be, found without running any of the user's hooks."""
    module = trainer.lightning_module
    # Such hooks often leave a frozen base model out.
    may_filter = is_overridden("on_save_checkpoint", module) or is_overridden("state_dict", module)
    weights = [parameter.data for parameter in module.parameters() if parameter.requires_grad or not may_filter]
    weights_only = all(getattr(saver, "save_weights_only", False) for saver in trainer.checkpoint_callbacks)
    optimizers = [] if weights_only else trainer.optimizers
    states = [state for optimizer in optimizers for state in getattr(optimizer, "state", {}).values()]
    moments = [value for state in states if isinstance(state, dict) for value in state.values()]
    return list(filter(is_plain, [*weights, *module.buffers(), *moments]))


def _full_name(path: Any) -> str:
    return str(path) if "://" in str(path) else fsspec.core.url_to_fs(str(path))[1]
