"""Combines a stage's sources into the batches that a loop consumes, in each of `CombinedLoader`'s modes."""

import math
import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from time import perf_counter
from typing import TypedDict

from restrike.data.errors import ResumeError, warn_resume
from restrike.data.fingerprint import describe_change
from restrike.data.sources.cursor import Cursor, ResumeData, SourceEntry
from restrike.data.sources.epoch_lengths import EpochLengths
from restrike.data.sources.protocol import Source
from restrike.data.sources.recipe import BasePipelineSource
from restrike.data.sources.worker_signals import WorkerSignalGuard

Fetched = tuple[object, int, int]  # the batch, batch_idx and dataloader_idx
_NOTHING: Fetched = (None, 0, 0)


class _FetcherPosition(TypedDict):
    epoch: int
    ranks: int
    fetched: int
    done: bool
    sources: list[SourceEntry]


class FetcherState(_FetcherPosition, total=False):
    """Files from before 0.1.3 lack these keys."""

    epoch_lengths: list[int]
    batch_sizes: list[int | None]  # under which the epochs had those lengths


def with_all_ranks(own: FetcherState, states: list[FetcherState]) -> FetcherState:
    """For a resume on another number of ranks, in which each source is shown the positions of all saved ranks."""
    sources: list[SourceEntry] = [
        {**entry, "all_ranks": [state["sources"][number]["state"] for state in states]}
        for number, entry in enumerate(own["sources"])
    ]
    return {**own, "sources": sources}


class BatchFetcher:
    """Yields `(batch, batch_idx, dataloader_idx)`. It is also the `dataloader_iter` of steps that ask for one."""

    def __init__(
        self,
        sources: Sequence[Source[object]],
        limits: list[int | float],
        mode: str,
        assemble: Callable[[list[object]], object],
        *,
        training: bool,
        profiled: Callable[[], AbstractContextManager[object]] | None,
        signal_guard: WorkerSignalGuard,
        ranks: int,
    ) -> None:
        self._cursors = [Cursor(source) for source in sources]
        self._mode = mode
        self._assemble = assemble
        self._training = training
        self._profiled = profiled
        self._signal_guard = signal_guard
        self._ranks = ranks
        self._in_batch: list[Cursor] = []
        self._lengths = EpochLengths(sources[0].name if sources else "")
        self._is_in_pass = False
        self.any_rank: Callable[..., list[bool]] | None = None  # given if the ranks' data may end at different steps
        self.after_source: Callable[[], None] | None = None  # called between two sources that are read in turn
        self.looks_ahead = False  # set if the loop must know that a batch is the last, even with no length
        self.limit_to(limits)
        self.fetched = self._epoch = self._current = 0
        self.seconds_fetching = 0.0
        self.done = False
        self._pass_ended = False  # by the loop, perhaps before the data did
        self.latest = _NOTHING

    @property
    def sources(self) -> list[Source[object]]:
        return [cursor.source for cursor in self._cursors]

    def limit_to(self, limits: list[int | float]) -> None:
        self._limits = limits
        combine = sum if self._mode == "sequential" else min if self._mode == "min_size" else max
        self.total: int | float = combine(limits) if limits else 0
        self.length = None if math.isinf(self.total) else int(self.total)

    def start(self, epoch: int) -> None:
        self._signal_guard.enable()
        self._epoch, self._current, self.fetched, self._is_in_pass = epoch, 0, 0, True
        self.done, self._pass_ended, self.latest = self.total == 0, False, _NOTHING
        for cursor in self._cursors[:1] if self._mode == "sequential" else self._cursors:
            cursor.cycled = False
            cursor.start(epoch, self.length)

    def __iter__(self) -> "BatchFetcher":
        return self

    def __next__(self) -> Fetched:
        if self.done:
            raise StopIteration
        began = perf_counter()
        if self._profiled is None:
            item = self._fetch()
        else:
            with self._profiled():
                item = self._fetch()
        self.seconds_fetching += perf_counter() - began
        if self.any_rank is not None:
            ran_out, self.done = self.any_rank(item is None, self.done)
            item = None if ran_out else item
        if item is None:
            raise StopIteration
        self.latest = item
        return item

    def sample_indices(self, batch: object, dataloader_idx: int) -> list[int] | None:
        return self._cursors[dataloader_idx].source.sample_indices(batch)

    def loss_weight(self) -> float:
        """This rank's weight in the latest step; for combined loaders, the mean of theirs."""
        weights = [cursor.source.loss_weight(cursor.taken - 1) for cursor in self._in_batch]
        return sum(weights) / len(weights) if weights else 1.0

    def count_from(self, fetched: int) -> None:
        """Treat the pass that has just started as if `fetched` batches of it were done."""
        self.fetched, self.done = fetched, fetched >= self.total

    def end_pass(self) -> None:
        if self._is_in_pass and self._training:
            # A pass that a limit or another loader cuts short says nothing of the data, and may shorten the next.
            ran_out = self.done and self.length is None and len(self._cursors) == 1
            self._lengths.record(self.fetched if ran_out else None)
        self._pass_ended, self._is_in_pass, self.latest = True, False, _NOTHING

    def state_dict(self, held_back: int = 0) -> FetcherState:
        """The position after all batches that the loop has received, but for the last `held_back`."""
        sources, finished = [], (self.done or self._pass_ended) and not held_back
        for cursor in self._cursors:
            taken = max(cursor.taken - held_back, 0) if self._training else 0
            sources.append(cursor.state_dict(taken, self._epoch, finished=finished))
        return {
            "epoch": self._epoch,
            "ranks": self._ranks,
            "fetched": self.fetched - held_back,
            "done": self.done and not held_back,
            "sources": sources,
            "epoch_lengths": self._lengths.lengths,
            "batch_sizes": self._batch_sizes(),
        }

    def load_state_dict(
        self, state: FetcherState, *, finished: bool, how: ResumeData = True, ends_pass: bool = False
    ) -> None:
        """Return to a saved position. Under another batch size, `fetched` is counted in the new batches.

        With `ends_pass`, the loop has yet to call `end_pass` for the saved pass.
        """
        if len(state["sources"]) != len(self._cursors):
            raise ResumeError(
                f"The saved run had {len(state['sources'])} loader(s), and this one has {len(self._cursors)}."
            )
        self._signal_guard.enable()
        self._epoch, self.fetched = state["epoch"], state["fetched"]
        same_ranks, self._is_in_pass = state["ranks"] == self._ranks, ends_pass
        is_comparable = same_ranks and state.get("batch_sizes") == self._batch_sizes()
        self._lengths.resume(state.get("epoch_lengths", []) if is_comparable else [])
        sizes = self._batch_sizes()
        same_sizes = map(operator.eq, state.get("batch_sizes", sizes), sizes)
        for cursor, saved, same_size in zip(self._cursors, state["sources"], same_sizes, strict=True):
            source = cursor.source
            if saved["kind"] != source.kind:
                raise ResumeError(f"{source.name} was a {saved['kind']} and is now a {source.kind}.")
            if not same_ranks:
                saved = cursor.resharded(saved, state["ranks"], finished=finished)
            before, now = saved["fingerprint"], source.fingerprint()
            # A pipeline's iterator compares the data itself, and has more to say about a change.
            if (
                before
                and now
                and not isinstance(source, BasePipelineSource)
                and (change := describe_change(before, now))
            ):
                message = f"The data of {source.name} has changed: {change}."
                if self._training:
                    raise ResumeError(message)
                warn_resume(f"{message} Its results will differ from the saved run's.")
                continue
            cursor.load_state_dict(saved, finished=finished, how=how, same_ranks=same_ranks, same_batch_size=same_size)
        is_renumbered = [cursor.taken for cursor in self._cursors] != [saved["taken"] for saved in state["sources"]]
        if not finished and (is_renumbered or (not is_comparable and "batch_sizes" in state)):
            self.fetched = self._steps_done()
        self.latest = (None, max(self.fetched - 1, 0), 0)  # a step that takes the iterator goes by this index
        self.done = finished or self.fetched >= self.total or (state["done"] and self.length is None)

    def close(self) -> None:
        self.latest = _NOTHING
        self._signal_guard.disable()
        for cursor in self._cursors:
            cursor.close()

    def _steps_done(self) -> int:
        """Under another layout. It is counted back from the end, so that the epoch ends when its data does."""
        running = [(one, limit) for one, limit in zip(self._cursors, self._limits, strict=True) if not one.cycled]
        if self.length is None:
            return max(cursor.taken for cursor, _ in running)
        left = (min if self._mode == "min_size" else max)(limit - cursor.taken for cursor, limit in running)
        return max(self.length - int(left), 0)

    def _batch_sizes(self) -> list[int | None]:
        sizes = (getattr(cursor.source.loader, "batch_size", None) for cursor in self._cursors)
        return [size if isinstance(size, int) else None for size in sizes]

    def _fetch(self) -> Fetched | None:
        item = self._next_in_turn() if self._mode == "sequential" else self._next_together()
        self.fetched += item is not None
        self.done = item is None or self.fetched >= self.total
        if self.looks_ahead and self.length is None and not self.done:
            self.done = not self._has_next_together(Cursor.will_have_next)
        return item

    def _next_in_turn(self) -> Fetched | None:
        cursor = self._cursors[self._current]
        while cursor.taken >= self._limits[self._current] or not cursor.has_next():
            if self._current + 1 == len(self._cursors):
                return None
            if self.after_source is not None:
                self.after_source()
            self._current += 1
            cursor = self._cursors[self._current]
            cursor.start(self._epoch, self.length)
        self._in_batch = [cursor]
        return cursor.take(), cursor.taken - 1, self._current

    def _has_next_together(self, has_next: Callable[[Cursor], bool] = Cursor.has_next) -> bool:
        if self._mode == "min_size":
            return all(map(has_next, self._cursors))
        return any(not cursor.cycled and has_next(cursor) for cursor in self._cursors)

    def _next_together(self) -> Fetched | None:
        if len(self._cursors) == 1:  # the usual case, in which the mode makes no difference
            cursor, self._in_batch = self._cursors[0], self._cursors
            return (self._assemble([cursor.take()]), self.fetched, 0) if cursor.has_next() else None
        if not self._has_next_together():
            return None
        batches, self._in_batch = [], []
        for cursor in self._cursors:
            if self._mode == "max_size_cycle" and not cursor.has_next():
                cursor.cycled = True
                cursor.start(self._epoch, self.length and self.length - self.fetched)
                if not cursor.has_next():
                    return None
            if has_batch := cursor.has_next():
                self._in_batch.append(cursor)
            batches.append(cursor.take() if has_batch else None)
        return self._assemble(batches), self.fetched, 0
