"""`async_checkpoints=True`: a save returns once the state is copied, and a thread writes the file."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from operator import getitem
from pathlib import Path
from typing import Any

import fsspec
import torch

from restrike.checkpoints.files import FileStore
from restrike.checkpoints.sharded import ShardedStore
from restrike.checkpoints.shards.together import together
from restrike.checkpoints.snapshot import Snapshot, SnapshotBuffers, is_memory_view
from restrike.checkpoints.store import Checkpoint, CheckpointStore
from restrike.compat.callbacks import counting_pending_writes, reads_file_after_saving
from restrike.compat.host_groups import host_group
from restrike.compat.lightning import is_overridden, pl
from restrike.compat.loggers import uploads_checkpoints
from restrike.compat.ranks import of_all_ranks
from restrike.plugins.tensors import local


class BackgroundCheckpointIO(pl.plugins.CheckpointIO):
    """Hands writes and removals to `store` on a thread, in order. After one has failed, the rest are dropped."""

    def __init__(self, trainer: pl.Trainer, store: pl.plugins.CheckpointIO) -> None:
        super().__init__()
        self._trainer, self._store = trainer, store
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="restrike-checkpoints")
        self._buffers = SnapshotBuffers()
        self._snapshot_step: int | None = None
        self._step_at_start: int | None = trainer.global_step if trainer.is_global_zero else None
        self._last_job: Future[None] | None = None
        self._exists_after: dict[str, bool] = {}  # by path: whether it exists once the jobs are done
        self._failure: BaseException | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return getitem, ([self._store], 0)  # a pickled Trainer gets the store itself, and no thread

    def save_checkpoint(self, checkpoint: Checkpoint, path: str | Path, storage_options: object = None) -> None:
        if self._is_read_at_once(path):
            self.wait()
            return self._store.save_checkpoint(checkpoint, path, storage_options=storage_options)
        snapshot = self._snapshot(checkpoint)
        save = partial(self._store.save_checkpoint, storage_options=storage_options)
        self._queue(lambda name: save(snapshot.load(), name), path, exists_after=True)

    def remove_checkpoint(self, path: str | Path) -> None:
        self._queue(self._store.remove_checkpoint, path, exists_after=False)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> Checkpoint:
        self.wait()
        return self._store.load_checkpoint(*args, **kwargs)

    def after_batch(self) -> None:
        self._raise_failure()
        # The optimizer has its state only after the first update, so the buffers are allocated then.
        if self._step_at_start is not None and self._trainer.global_step > self._step_at_start:
            self._step_at_start = None
            if self._snapshot_step is None and self._trainer.checkpoint_callbacks:
                self._last_job = self._thread.submit(self._buffers.prepare, _largest_tensors(self._trainer))

    def will_exist(self, path: str | Path) -> bool | None:
        """Whether `path` exists once the queued jobs are done. None if none of them touches it."""
        waiting = self._last_job is not None and not self._last_job.done()
        return self._exists_after.get(_full_name(path)) if waiting else None

    def wait(self) -> None:
        """Block until every job is done, and raise the error of one that failed. Each error is raised once."""
        if self._last_job is not None:
            self._last_job.result()
        failure, self._failure, self._last_job, self._exists_after = self._failure, None, None, {}
        if failure is not None:
            raise failure

    def wait_together(self) -> None:
        """As `wait`, where every rank calls it."""
        self.wait()

    def close(self) -> None:
        self._thread.shutdown()
        self._buffers = SnapshotBuffers()  # frees the memory, also if a traceback keeps this object
        self.wait()

    def _raise_failure(self) -> None:
        if self._failure is not None:
            self.wait()

    def _is_read_at_once(self, path: str | Path) -> bool:
        return reads_file_after_saving(self._trainer, path) or any(map(uploads_checkpoints, self._trainer.loggers))

    def _snapshot(self, state: object) -> Snapshot:
        # `save_last` and further callbacks save one state several times in a row.
        again = self._last_job is not None and self._snapshot_step == self._trainer.global_step
        snapshot = self._buffers.share(state) if again else None
        if snapshot is None:
            self.wait()
            snapshot, self._snapshot_step = self._buffers.take(state), self._trainer.global_step
        return snapshot

    def _queue(self, job: Callable[[str], None], path: str | Path, *, exists_after: bool) -> None:
        name = _full_name(path)  # now, since the working directory may change
        self._exists_after[name] = exists_after
        self._last_job = self._thread.submit(self._attempt, job, name)

    def _attempt(self, job: Callable[[str], None], path: str) -> None:
        try:
            if self._failure is None:
                job(path)
        except BaseException as error:
            self._failure = error


class _BackgroundShards(BackgroundCheckpointIO):
    """Every rank has a thread, and those talk over a group of their own. All ranks raise a failure at one point."""

    _store: ShardedStore

    def __init__(self, trainer: pl.Trainer, store: ShardedStore) -> None:
        super().__init__(trainer, store)
        self._step_at_start = trainer.global_step
        self._group = host_group(trainer.strategy, "saves")
        self._batches_since_save: int | None = None  # None once the ranks know that it has succeeded

    def save_checkpoint(self, checkpoint: Checkpoint, path: str | Path, storage_options: object = None) -> None:
        is_read = any(of_all_ranks(self._group is None or self._is_read_at_once(path), self._store.group))
        with together(self._store.group):
            part = self._store.part_of(checkpoint, storage_options)
            if is_read:
                self.wait()
            else:
                snapshot = self._snapshot(part)
        if is_read:
            return self._store.write(part, str(path), self._store.group)
        self._exists_after[name := _full_name(path)], self._batches_since_save = True, 0
        self._last_job = self._thread.submit(self._write, snapshot, name)

    def wait_together(self) -> None:
        with together(self._store.group):
            self.wait()

    def _write(self, snapshot: Snapshot, path: str) -> None:
        """It is never dropped, since the other ranks' threads would wait for it."""
        try:
            self._store.write(snapshot.load(), path, self._group, self._failure)
        except BaseException as error:
            self._failure = self._failure or error

    def _raise_failure(self) -> None:
        """The ranks ask each other after 1, 2, 4, 8, ... batches, so that few steps have to wait for that."""
        if self._batches_since_save is None:
            return
        self._batches_since_save += 1
        if self._batches_since_save.bit_count() == 1:
            is_done = self._last_job is None or self._last_job.done()
            if all(of_all_ranks(is_done, self._store.group)):
                self._batches_since_save = None
                self.wait_together()


def check_can_save_in_background(strategy: pl.strategies.Strategy) -> None:
    """A sharding plugin overrides `save_checkpoint` to call its store on each rank. Other overrides may bypass it."""
    store = strategy.checkpoint_io
    has_own_store = isinstance(store, ShardedStore if isinstance(store, FileStore) else CheckpointStore)
    if type(strategy).save_checkpoint is not pl.strategies.Strategy.save_checkpoint and not has_own_store:
        raise ValueError(
            f"async_checkpoints=True cannot work with {type(strategy).__name__}, which writes its files in its own "
            "way. Leave the flag out."
        )


@contextmanager
def saving_in_background(trainer: pl.Trainer) -> Iterator[BackgroundCheckpointIO]:
    """Every file is written, and the snapshot's memory is free, when this ends."""
    strategy = trainer.strategy
    store = strategy.checkpoint_io
    kind = _BackgroundShards if isinstance(store, ShardedStore) else BackgroundCheckpointIO
    background = strategy.checkpoint_io = kind(trainer, store)  # type: ignore[arg-type]
    try:
        with counting_pending_writes(trainer, background.will_exist):
            yield background
        background.wait_together()
    finally:
        strategy.checkpoint_io = store
        background.close()


def wait_for_files(trainer: pl.Trainer, *, on_every_rank: bool = False) -> None:
    if isinstance(background := trainer.strategy.checkpoint_io, BackgroundCheckpointIO):
        background.wait_together() if on_every_rank else background.wait()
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
    return list(filter(is_memory_view, map(local, [*weights, *module.buffers(), *moments])))


def _full_name(path: str | Path) -> str:
    return str(path) if "://" in str(path) else fsspec.core.url_to_fs(str(path))[1]
