"""Resume through a loader's, or its data set's, own `state_dict` and `load_state_dict`."""

import copy
import warnings
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader

from restrike.data.errors import ResumeError, ResumeWarning
from restrike.data.sources import random_state
from restrike.data.sources.attributes import Attributes
from restrike.data.sources.frozen import Frozen, TorchdataFreezer, freeze
from restrike.data.sources.parts import has_state, is_map_style
from restrike.data.sources.protocol import Shard, Source
from restrike.data.sources.sharding import sharding_of
from restrike.data.sources.shield import start_workers
from restrike.data.sources.unlabelled import is_torchdata_without_workers, unlabelled
from restrike.data.sources.workers import is_torchdata, stop_iterator
from restrike.data.sources.wrapped import close_inner_loaders

_END = object()
_Snapshot = tuple[Frozen, random_state.Stream | None]  # the loader's own state, and where its stream stood


class StatefulSource(Source):
    kind = "loader with its own state"
    splits_anew = False

    def __init__(self, loader: Any, name: str, shard: Shard) -> None:
        self.name = name
        self._loader = loader
        self._sharding = sharding_of(loader)
        self._order = Attributes(self._sharding, order_only=True)  # our sharding hides the sampler from the loader
        self._order_at_start: dict[str, Any] = {}
        self._ranks = shard.count
        self._holder = loader if has_state(loader) else loader.dataset
        self._is_torchdata_stream = is_torchdata(loader) and not is_map_style(loader)
        self._iterator: Iterator[Any] | None = None
        self._freezer: TorchdataFreezer | None = None
        # Filling a short last batch runs a data set to its end, and its state may then be the next epoch's.
        self._fetcher: Any = None
        self._ran_out = False
        self._saw_end = False  # whether the pass was asked for a batch that it did not have
        self._follows_whole_pass = False
        self._origin: random_state.RandomState | None = None
        self._stream: random_state.Stream | None = None  # keeps a batch read ahead off the global generators
        self._epoch = self._position = 0
        self._limit: int | None = None
        self._snapshots: dict[int, _Snapshot] = {}
        self._to_redo = 0
        self._restored = False

    def start(self, epoch: int, limit: int | None) -> None:
        if self._restored:
            self._redo_finished_pass()
        self._follows_whole_pass = self._position > 0 and not self._is_inside_pass()
        self._epoch, self._limit, self._position = epoch, limit, 0
        self._stream, self._snapshots, self._ran_out, self._saw_end = None, {}, False, False
        self._origin, self._order_at_start = random_state.capture(), self._order.capture()
        self._iterator = self._open()

    def __next__(self) -> Any:
        try:
            batch = self._fetch()
        except StopIteration:
            self._saw_end = True
            self._ran_out |= self._position not in self._snapshots  # from a snapshot, a resume finds the end again
            raise
        self._position += 1
        self._ran_out = self._fetcher is not None and self._fetcher.ended
        return batch

    def share(self, number: int) -> float:
        return self._sharding.share(number) if self._sharding is not None else 1.0

    def state_dict(self, consumed: int, *, finished: bool = False) -> dict[str, Any]:
        # After a pass that was cut short, some loaders go on and others start again. Doing its last fetch over is the
        # one way to leave each kind as the unbroken run left it.
        cut = finished and self._is_inside_pass()
        redo = int(cut and self._position - 1 in self._snapshots)
        consumed = self._position if cut else consumed
        own, stream = self._snapshots.get(consumed - redo) or self._snapshot()
        return {
            "own": own(),
            "stream": stream and stream.state,
            "redo": redo,
            "cut": cut,
            "follows_whole_pass": self._follows_whole_pass,
            "ran_out": self._ran_out and consumed == self._position,
            "consumed": consumed,
            "epoch": self._epoch,
            "limit": self._limit,
            "origin": self._origin,
            "order": self._order_at_start,
            "layout": self._layout(),
        }

    def load_state_dict(self, state: dict[str, Any], *, finished: bool) -> int:
        if state["layout"] != self._layout():
            raise ResumeError(
                f"{self.name} had {state['layout']} and now has {self._layout()}. Its own state cannot be split anew."
            )
        if isinstance(self._loader, DataLoader) and self._loader.num_workers:
            self._warn(
                "resumes from its own state, which leaves out its workers' global generators. If its data set draws "
                "from those, keep a generator in the data set's state instead"
            )
        self._order_at_start = state["order"]
        self._order.restore(self._order_at_start)
        self._holder.load_state_dict(copy.deepcopy(state["own"]))
        self._epoch, self._limit, self._origin = state["epoch"], state["limit"], state["origin"]
        self._stream = state["stream"] and random_state.Stream(state["stream"])
        self._position, self._to_redo, self._restored = state["consumed"], state["redo"], True
        # The earliest files of format 1 lack these keys.
        self._ran_out, cut = state.get("ran_out", False), state.get("cut", bool(self._to_redo))
        self._follows_whole_pass, self._saw_end = state.get("follows_whole_pass", True), finished and not cut
        # The state before a first fetch may still be that of the pass before, which a loader would then go on with.
        can_redo = self._to_redo and (self._position > 1 or self._follows_whole_pass)
        if cut and not (can_redo or self._ran_out):
            self._warn(
                "had batches left when the saved epoch ended. The resume is exact if its passes always go on from "
                "where the last one stopped; if each starts anew, the next epoch may differ from the saved run's"
            )
        self._snapshots = {self._position - self._to_redo: (freeze(state["own"]), self._stream and self._stream.copy())}
        return self._position

    def close(self) -> None:
        if self._iterator is not None and self._position not in self._snapshots:
            self._snapshots[self._position] = self._snapshot()
        stop_iterator(self._iterator)
        self._iterator = self._freezer = self._fetcher = None
        if isinstance(self._loader, DataLoader):
            self._loader._iterator = None
        close_inner_loaders(self._loader)

    def _fetch(self) -> Any:
        if self._ran_out:
            raise StopIteration
        if self._restored:
            self._reopen()
        assert self._iterator is not None and self._origin is not None
        if self._stream is None:
            with random_state.fork_rng():
                self._snapshot_if_needed()
            batch = next(self._iterator)
            self._stream = random_state.Stream.branched(self._origin, self._epoch)
            return batch
        if self._is_torchdata_stream and self._loader.num_workers:  # none of the user's code runs here
            self._snapshot_if_needed()
            return next(self._iterator)
        with random_state.fork_rng():
            self._snapshot_if_needed()
            return self._stream.next_of(self._iterator)

    def _open(self) -> Iterator[Any]:
        iterator = start_workers(self._loader)
        if self._holder is not self._loader and not is_map_style(self._loader):
            self._fetcher = getattr(iterator, "_dataset_fetcher", None)
        is_slow_to_ask = self._is_torchdata_stream and is_torchdata_without_workers(iterator)
        self._freezer = TorchdataFreezer(iterator) if is_slow_to_ask else None
        return unlabelled(iterator)

    def _reopen(self) -> None:
        with random_state.Stream(self._origin or random_state.capture()):
            self._iterator = self._open()
            if self._to_redo:
                with self._stream or random_state.fork_rng():
                    if next(self._iterator, _END) is _END and self._position == 1:  # that was the pass before
                        self._iterator = self._open()
                        next(self._iterator, None)
        self._restored = False

    def _redo_finished_pass(self) -> None:
        passes = self._sharding.shard_passes if self._sharding is not None else 0
        self._reopen()
        # torchdata skips lazily, so nothing has run the sampler yet, and the next epoch would repeat this order.
        if self._sharding is not None and self._sharding.shard_passes == passes:
            deque(islice(self._sharding, self._position), maxlen=0)

    def _snapshot_if_needed(self) -> None:
        """The batch about to be fetched may be one that is read ahead, or the last before a limit."""
        position = self._position
        needed = self._limit is None or (self._limit == position + 1 and self._has_batches_after(self._limit))
        if needed and position not in self._snapshots:
            own = self._freezer.freeze() if self._freezer else freeze(self._holder.state_dict())
            self._snapshots[position] = own, self._stream and self._stream.copy()
            self._snapshots.pop(position - 2, None)

    def _snapshot(self) -> _Snapshot:
        with random_state.fork_rng():  # torchdata draws a seed if it has no iterator yet
            return freeze(self._holder.state_dict()), self._stream and self._stream.copy()

    def _is_inside_pass(self) -> bool:
        return self._position > 0 and not self._saw_end and self._has_batches_after(self._position)

    def _has_batches_after(self, position: int) -> bool:
        try:
            return position < len(self._loader)
        except (TypeError, NotImplementedError):
            return True

    def _layout(self) -> dict[str, Any]:
        sizes = {"batch_size": self._loader.batch_size} if isinstance(self._loader, DataLoader) else {}
        return {**sizes, "ranks": self._ranks}

    def _warn(self, what: str) -> None:
        warnings.warn(f"{self.name} {what}.", ResumeWarning, stacklevel=3)
