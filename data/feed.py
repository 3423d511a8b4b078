"""Gets an iterator's batches from the caller's thread, from threads or from worker processes."""

import math
import os
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from restrike.data.assembly import Unfinished
from restrike.data.loading import Loader
from restrike.data.prefetch import Prefetcher
from restrike.data.schedule import Position, Schedule
from restrike.data.threads import default_workers, free_memory, share_of_memory
from restrike.data.turns import Turns
from restrike.data.unseeded import DrawWatch
from restrike.data.workers import choice
from restrike.data.workers.pool import CannotStartError, DeadWorkerError, WorkerPool
from restrike.data.workers.process import Task
from restrike.data.workers.recipe import PackedRecipe, state_digest

if TYPE_CHECKING:
    from restrike.data.device_stage import DeviceStage


class Feed:
    """All that runs between an iterator's first batch and its `close`.

    By default it begins with threads, and moves to workers once loading has cost enough to pay for their start.
    `parts` are the reader and the callables that `make_loader` holds.
    """

    def __init__(
        self,
        make_loader: Callable[..., Loader],
        parts: Sequence[object],
        schedule: Schedule,
        stage: "DeviceStage | None",
        *,
        blocks: int,
        num_threads: int | None,
        num_workers: int | None,
        prefetch: int,
        warned: dict[str, object],
    ) -> None:
        self.stage, self._schedule, self._depth = stage, schedule, prefetch
        self._loader = make_loader(num_threads=num_threads, stage=stage, blocks=blocks)
        self._loader.warned = warned
        self._watch = DrawWatch(self._loader)
        self._task = Task(make_loader, num_threads or 1, stage is not None, blocks)
        self._threads: Prefetcher | None = None
        self._pool: WorkerPool | None = None
        self._pool_serves = False
        self._process_id = os.getpid()
        parts = list(choice.parts_of(parts))
        self._users_parts = choice.users_parts(parts)
        self._by_value, self._digest, self._last_taken = True, b"", Position(-1, 0)
        self._turns = Turns(adaptive=num_threads is None and self._loader.num_threads > 1)
        self._batches = self._batch_bytes = 0
        self._asked = num_workers is not None
        self._num_workers, self._start_seconds = num_workers or 0, 0.0
        by_default = num_workers is None and num_threads is None and prefetch
        if by_default and (seconds := choice.seconds_before_workers(parts)) is not None:
            self._num_workers, self._start_seconds = default_workers(schedule.num_shards), seconds

    @property
    def forked(self) -> bool:
        """Whether the threads and workers belong to a parent process."""
        return self._process_id != os.getpid()

    @property
    def worker_pids(self) -> list[int]:
        return self._pool.pids if self._pool is not None and self._pool_serves and not self.forked else []

    def take(self, position: Position, *, cross_epochs: bool) -> Any:
        """The batch at `position`, or with a device stage, what its `send` returned."""
        if self._num_workers:
            try:
                if (pool := self._serving_pool(position, cross_epochs)) is not None:
                    return pool.take(position, cross_epochs=cross_epochs)
            except Exception as error:
                if self._asked or (isinstance(error, DeadWorkerError) and self._pool_serves):
                    raise
                # The error may be one that only a worker meets. If it is not, this process raises it too.
                self._num_workers = 0
                self._close_pool()
        batch = self._take_here(position, cross_epochs)
        if self._num_workers:
            self._batches += 1
            self._batch_bytes = max(self._batch_bytes, choice.batch_bytes(batch))
        return batch

    def keep_only_from(self, position: Position) -> None:
        for source in (self._threads, self._pool):
            if source is not None:
                source.keep_only_from(position)

    def close(self) -> None:
        try:
            self._close_pool()
        finally:
            self._close_threads()

    def _take_here(self, position: Position, cross_epochs: bool) -> Any:
        if self._loader.num_threads == 0:
            return self._turns.run(self._watch.load_alone, self._schedule.rows_at(position))
        if self._threads is None:
            self._threads = Prefetcher(self._loader, self._schedule, self._depth, self._turns)
        batch = self._watch.take_from(self._threads, self._schedule, position, cross_epochs=cross_epochs)
        return batch.finish() if isinstance(batch, Unfinished) else batch

    def _serving_pool(self, position: Position, cross_epochs: bool) -> WorkerPool | None:
        last, self._last_taken = self._last_taken, position
        new_pass = position.epoch != last.epoch or position.consumed <= last.consumed
        try:
            if self._pool is None and (self._asked or self._workers_pay(position, cross_epochs)):
                self._pool, new_pass = self._new_pool(), False
            if self._pool is not None and not self._pool_serves and self._pool.is_ready(wait=self._asked):
                self._close_threads()
                self._pool_serves, new_pass = True, not self._asked
            if self._pool is not None and self._pool_serves and new_pass:
                self._pass_on_changes(self._pool)
        except CannotStartError as error:
            self._close_pool()
            # A lock among a module's globals is no obstacle to an import. But that loses what the script has set in
            # the module, which the default must not risk.
            if self._asked and self._by_value and self._users_parts:
                self._by_value = False
                return self._serving_pool(position, cross_epochs)
            count, self._num_workers = self._num_workers, 0
            if self._asked:
                warnings.warn(
                    f"This pipeline has num_workers={count} but loads in this process, because {error}. "
                    "The batches are the same. Pass num_workers=0 if that is what you want.",
                    stacklevel=5,
                )
        return self._pool if self._pool_serves else None

    def _pass_on_changes(self, pool: WorkerPool) -> None:
        """Threads would see what the script has changed in its reader and ops, so workers must too."""
        if self._users_parts and (digest := self._pickled(state_digest, self._users_parts)) != self._digest:
            self._digest = digest
            pool.replace_recipe(self._packed())
            pool.is_ready(wait=True)

    def _workers_pay(self, position: Position, cross_epochs: bool) -> bool:
        in_a_pass, left = self._schedule.batches_left(0), float(self._schedule.batches_left(position.consumed))
        if not cross_epochs and self._threads is not None and in_a_pass < 2 * self._num_workers:
            return False  # Threads share each batch, so they finish a pass of a few batches sooner.
        # A pass that is begun again without a `close`, as in a loop over epochs, is likely to be begun many times.
        if cross_epochs or self._batches > in_a_pass:
            left = math.inf
        return choice.workers_pay(self._start_seconds, self._turns.cpu_seconds, self._batches, left)

    def _new_pool(self) -> WorkerPool:
        if reason := choice.obstacle():
            raise CannotStartError(reason)
        self._digest = self._pickled(state_digest, self._users_parts)
        recipe, count = self._packed(), self._num_workers
        if not self._asked:
            each = choice.worker_bytes(self._start_seconds, recipe.pickled_bytes, self._batch_bytes, self._depth)
            count = int(min(count, choice.MEMORY_SHARE * share_of_memory(self._schedule.num_shards) / each))
            if count < 2:
                raise CannotStartError("there is too little memory")
        pool = WorkerPool(recipe, count, self._schedule, self._depth, self.stage)
        pool.warned = self._loader.warned  # What the threads have warned of, the workers do not repeat.
        return pool

    def _packed(self) -> PackedRecipe:
        room = free_memory() if self._asked else choice.MEMORY_SHARE * share_of_memory(self._schedule.num_shards)
        return self._pickled(PackedRecipe, self._task, most_bytes=room)

    def _pickled(self, pickler: Callable[..., Any], recipe: object, **options: object) -> Any:
        try:
            return pickler(recipe, by_value=self._by_value, **options)
        except Exception as error:
            raise CannotStartError(f"its reader or ops cannot be sent ({type(error).__name__}: {error})") from error

    def _close_pool(self) -> None:
        pool, self._pool, self._pool_serves = self._pool, None, False
        if pool is not None:
            pool.close()

    def _close_threads(self) -> None:
        threads, self._threads = self._threads, None
        if threads is not None:
            threads.close()
