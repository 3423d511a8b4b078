"""Gets an iterator's batches from the caller's thread, from threads or from worker processes."""

import math
import os
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from restrike.data.loading import Loaded, Loader
from restrike.data.parts import parts_of
from restrike.data.prefetch import Prefetcher
from restrike.data.schedule import Position, Schedule
from restrike.data.threads import default_workers, free_memory, share_of_memory
from restrike.data.turns import Turns
from restrike.data.types import Batch
from restrike.data.unseeded import DrawWatch
from restrike.data.workers import choice
from restrike.data.workers.changes import Changes, sending
from restrike.data.workers.pool import CannotStartError, DeadWorkerError, WorkerPool
from restrike.data.workers.process import Task
from restrike.data.workers.recipe import PackedRecipe

if TYPE_CHECKING:
    from restrike.data.device_stage import DeviceStage


class Feed:
    """All that runs between an iterator's first batch and its `close`.

    By default it begins with threads, and moves to workers once loading has cost enough to pay for their start, and
    they have shown that they give the same batch.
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
        self._stage, self._schedule, self._depth = stage, schedule, prefetch
        self.has_stage = stage is not None
        self._loader = make_loader(num_threads=num_threads, stage=stage, blocks=blocks)
        self._loader.warned = warned
        self._watch = DrawWatch(self._loader)
        self._task = Task(make_loader, num_threads or 1, self.has_stage, blocks)
        self._threads: Prefetcher | None = None
        self._pool: WorkerPool | None = None
        self._pool_serves = False
        self._process_id = os.getpid()
        parts = list(parts_of(parts))
        self._users_parts = choice.users_parts(parts)
        self._changes, self._last_taken = Changes(self._users_parts), Position(-1, 0)
        self._turns = Turns(adaptive=num_threads is None and self._loader.num_threads > 1)
        self._batches = self._batch_bytes = 0
        self._first_seconds = 0.0
        self._asked = self._num_workers = num_workers or 0
        self._start_seconds = 0.0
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

    def take(self, position: Position, *, cross_epochs: bool) -> Batch:
        """The batch at `position`. With a device stage it is on the device."""
        obstacle = None
        if self._num_workers and (self._asked or self._pool_serves):
            try:
                loaded = self._updated_pool(position).take(position, cross_epochs=cross_epochs)
            except Exception as error:
                if not self._threads_may_do_better(error):
                    raise
                obstacle = self._give_up_workers(error)
            else:
                return self._received(loaded)
        loaded = self._take_here(position, cross_epochs)
        batch = self._received(loaded)
        if self._num_workers:
            try:
                self._batch_bytes = max(self._batch_bytes, choice.batch_bytes(loaded))
                self._move_towards_workers(batch, position, cross_epochs)
            except Exception as error:
                obstacle = self._give_up_workers(error)
        if obstacle and (self._asked or self._users_parts):  # Built-in parts lose little in threads.
            self._warn_of(obstacle)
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

    def _take_here(self, position: Position, cross_epochs: bool) -> Loaded:
        if self._loader.num_threads == 0:
            return self._turns.run(self._watch.load_alone, self._schedule.rows_at(position))
        if self._threads is None:
            self._threads = Prefetcher(self._loader, self._schedule, self._depth, self._turns)
        return self._watch.take_from(self._threads, self._schedule, position, cross_epochs=cross_epochs)

    def _received(self, loaded: Loaded) -> Batch:
        if isinstance(loaded, dict):
            return loaded
        assert self._stage is not None
        return self._stage.receive(loaded)

    def _updated_pool(self, position: Position) -> WorkerPool:
        """This process would see what the script has changed in its reader and ops, so workers must too."""
        last, self._last_taken = self._last_taken, position
        if self._pool is None:
            return self._start_now()
        new_pass = position.epoch != last.epoch or position.consumed <= last.consumed
        # The default must not let results depend on the moment at which the workers took over.
        if self._changes.in_any_part() if new_pass else not self._asked and self._changes.in_small_parts():
            self._pool.replace_recipe(self._packed())
            self._pool.is_ready(wait=True)
        return self._pool

    def _start_now(self) -> WorkerPool:
        try:
            self._pool = self._new_pool()
            self._pool_serves = self._pool.is_ready(wait=True)
        except CannotStartError:
            if not (self._changes.by_value and self._users_parts):
                raise
            # A lock among a module's globals is no obstacle to an import. But that loses what the script has set in
            # the module, which the default must not risk.
            self._close_pool()
            self._changes.by_value = False
            return self._start_now()
        return self._pool

    def _move_towards_workers(self, batch: Batch, position: Position, cross_epochs: bool) -> None:
        self._batches += 1
        if self._pool is None:
            if self._workers_pay(position, cross_epochs):
                self._pool = self._new_pool()
        elif self._pool.is_ready(wait=False):
            self._close_threads()
            theirs = self._updated_pool(position).take(position, cross_epochs=cross_epochs)
            if not choice.same_values(batch, self._received(theirs)):
                raise CannotStartError(
                    "a worker gave another batch than this process did. Perhaps an op is not repeatable, or the "
                    "script has changed a library that it uses"
                )
            self._pool_serves = True

    def _workers_pay(self, position: Position, cross_epochs: bool) -> bool:
        in_a_pass, left = self._schedule.batches_left(0), float(self._schedule.batches_left(position.consumed))
        if not cross_epochs and self._threads is not None and in_a_pass < 2 * self._num_workers:
            return False  # Threads share each batch, so they finish a pass of a few batches sooner.
        spent = self._turns.cpu_seconds
        if self._batches == 1:
            self._first_seconds = spent  # It includes imports, and so says little of the other batches.
        if self._threads is None and choice.workers_pay_early(
            self._start_seconds, spent - self._first_seconds, self._batches - 1, left
        ):
            return True
        # A pass that is begun again without a `close`, as in a loop over epochs, is likely to be begun many times.
        if cross_epochs or self._batches > in_a_pass:
            left = math.inf
        return choice.workers_pay(self._start_seconds, spent, self._batches, left)

    def _new_pool(self) -> WorkerPool:
        if reason := choice.obstacle():
            raise CannotStartError(reason)
        self._changes.in_any_part()
        recipe, count = self._packed(), self._num_workers
        if not self._asked:
            each = choice.worker_bytes(self._start_seconds, recipe.pickled_bytes, self._batch_bytes, self._depth)
            count = int(min(count, choice.MEMORY_SHARE * share_of_memory(self._schedule.num_shards) / each))
            if count < 2:
                raise CannotStartError("there is too little free memory for workers")
            if not choice.has_spare_descriptors(count):
                raise CannotStartError("it is too near its limit of open files, which `ulimit -n` raises")
        pool = WorkerPool(recipe, count, self._schedule, self._depth, self._stage)
        pool.warned = self._loader.warned  # What the threads have warned of, the workers do not repeat.
        return pool

    def _packed(self) -> PackedRecipe:
        room = free_memory() if self._asked else choice.MEMORY_SHARE * share_of_memory(self._schedule.num_shards)
        with sending("reader or ops"):
            return PackedRecipe(self._task, by_value=self._changes.by_value, most_bytes=room)

    def _threads_may_do_better(self, error: Exception) -> bool:
        if isinstance(error, CannotStartError):
            return True
        # Perhaps only a worker meets it. But an error that a signal handler raises during the wait is the script's.
        is_workers = self._pool is not None and error is self._pool.failure
        return is_workers and not self._asked and not isinstance(error, DeadWorkerError)

    def _give_up_workers(self, error: Exception) -> str:
        """Returns the reason."""
        self._close_pool()
        self._num_workers = 0
        return str(error) if isinstance(error, CannotStartError) else f"a worker failed ({error})"

    def _warn_of(self, obstacle: str) -> None:
        if self._asked:
            wish, cure = f"has num_workers={self._asked}", "The batches are the same. Pass"
        else:
            wish, cure = "would be faster in workers", "Mend that, try num_workers=N, or pass"
        warnings.warn(
            f"This pipeline {wish} but loads in this process, because {obstacle}. "
            f"{cure} num_workers=0 if that is what you want.",
            stacklevel=5,
        )

    def _close_pool(self) -> None:
        pool, self._pool, self._pool_serves = self._pool, None, False
        if pool is not None:
            pool.close()

    def _close_threads(self) -> None:
        threads, self._threads = self._threads, None
        if threads is not None:
            threads.close()
