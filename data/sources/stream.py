"""Resume by fast-forward, for iterables that offer neither random access nor a state."""

from collections.abc import Iterator

import torch
from torch.utils.data import DataLoader

from restrike.data.dali.compat import ITERATOR_BASE_CLASS
from restrike.data.dali.ready_built import ReadyBuiltDALI
from restrike.data.errors import warn_resume
from restrike.data.sources import libraries
from restrike.data.sources.attributes import Attributes
from restrike.data.sources.digest import batch_digest
from restrike.data.sources.elastic import library_obstacle
from restrike.data.sources.fast_forward import warn_of_other_batches, with_progress
from restrike.data.sources.iterable import IterableSource, LoaderState
from restrike.data.sources.memory import Memory, MemoryState, warn_of_persistent_workers
from restrike.data.sources.parts import is_map_style, parts_of
from restrike.data.sources.protocol import Layout, Shard, check_layout, register_source
from restrike.data.sources.replay import Pass, Replay, ReplayState, may_draw
from restrike.data.sources.torch_compat import TorchLoader, iterates_as_torch_does, live_iterator
from restrike.data.sources.workers import Workers


class StreamState(LoaderState):
    layout: Layout
    passes: int
    earlier_batches: int
    holds_iterator: bool
    replay: ReplayState
    # Files from before 0.1.3 lack these two.
    memory: MemoryState | None  # from before the pass, or from after it if it is over
    first_batch: int | None  # its digest


class StreamSource(IterableSource):
    kind = "stream with no state"
    fast_forwards = True

    def __init__(self, loader: object, name: str, shard: Shard, *, training: bool = True) -> None:
        super().__init__(loader, name, shard, training=training)
        self._attributes = Attributes(loader)
        self._workers = Workers(self.loader, shard.rank) if iterates_as_torch_does(loader) else None
        if self._workers:
            self._workers.draw_base_seed()
        # A generator cannot start again, so all its passes are one pass.
        self._runs_once = isinstance(loader, Iterator) and not hasattr(loader, "__dict__")
        self._earlier_batches = 0
        self._passes = -1
        self._replay = Replay(self._open, self._attributes, 0)
        self._memory = Memory(loader, name, self._attributes, lambda: self._open()[0], self._iterator_of)
        self._memory_at_start: MemoryState | None = None
        self._first_batch: int | None = None
        self.resharding_obstacle = library_obstacle(loader) or (
            "it has no state, so each rank is fast-forwarded through batches of its own. Resume from the end of an "
            "epoch, or give it a state that holds for any number of ranks and the attribute supports_resharding = True"
        )

    def start(self, epoch: int, limit: int | None) -> None:
        self._passes = max(self._passes + 1, epoch)
        if self._runs_once:
            self._earlier_batches = self._replay.position
            return
        self._memory_at_start, self._first_batch = self._memory.begin_pass(), None
        self._replay = Replay(self._open, self._attributes, epoch)
        if self._workers:
            self._workers.begin_pass(epoch)

    def __next__(self) -> object:
        if self._replay.awaits_rerun:
            self._replay.rerun(self._checked)
        batch = next(self._replay)
        if self._replay.position == 1:
            self._first_batch = batch_digest(batch)
        return batch

    def state_dict(self, consumed: int, *, finished: bool = False) -> StreamState:
        return {
            **self._loader_state(),
            "layout": self._layout(),
            "passes": self._passes,
            "earlier_batches": self._earlier_batches,
            "holds_iterator": self._holds_iterator(),
            "replay": self._replay.state_dict(self._earlier_batches + consumed),
            "memory": self._memory.capture() if finished else self._memory_at_start,
            "first_batch": self._first_batch,
        }

    def load_state_dict(self, state: StreamState, *, finished: bool) -> int:
        self._load_loader_state(state)
        self._passes, self._earlier_batches = state["passes"], state["earlier_batches"]
        self._memory_at_start, self._first_batch = state.get("memory"), state.get("first_batch")
        if self._memory_at_start is not None:
            self._memory.restore(self._memory_at_start, state["attributes"], inside_pass=not finished)
        elif "memory" not in state:
            self._warn_of_old_file(self._passes + finished)
        if state["holds_iterator"]:
            warn_resume(
                f"{self.name} keeps an iterator in an attribute: if that runs on across epochs, "
                "its place is not restored."
            )
        if finished and not self._runs_once:
            return 0
        check_layout(self.name, state["layout"], self._layout(), "A stream cannot be split anew.")
        self._replay.load_state_dict(state["replay"])
        if self._replay.position:
            warn_resume(
                f"{self.name} has no state, so it resumes by fast-forward: {self._replay.position} batches are loaded "
                "again and dropped. That is exact if the stream repeats itself given the same random state. To skip "
                "the wait, give it state_dict() and load_state_dict(); with workers, also use torchdata's "
                "StatefulDataLoader."
            )
        return self._replay.position - self._earlier_batches

    def close(self) -> None:
        self._replay.close()
        super().close()

    def _open(self) -> Pass:
        if self._workers:
            # Workers draw in processes of their own.
            return self._workers.open(), is_map_style(self.loader) or not self.loader.num_workers
        self._rewind_parts(self._passes)
        iterator = iter(self.loader)
        return iterator, may_draw(iterator)

    def _checked(self, batches: Iterator[object]) -> Iterator[object]:
        """The batches of a fast-forward. The first shows whether the stream repeats itself."""
        for number, batch in enumerate(with_progress(batches, self._replay.attempts, self)):
            if number == 0 and self._first_batch not in (None, batch_digest(batch)):
                warn_of_other_batches(self.name)
            yield batch

    def _warn_of_old_file(self, earlier_passes: int) -> None:
        if self._workers and self.loader.num_workers:
            if self.loader.persistent_workers:
                warn_of_persistent_workers(self.name)
        elif earlier_passes > 0 and libraries.has_detshuffle(self.loader):
            warn_resume(
                f"{self.name} has a detshuffle, whose count of epochs was not saved before Restrike 0.1.3. It goes "
                "back to the first epoch's order, so this epoch may miss or repeat samples."
            )

    def _iterator_of(self, loader: TorchLoader) -> object:
        return self._workers.iterator if self._workers and loader is self.loader else live_iterator(loader)

    def _layout(self) -> Layout:
        if not isinstance(self.loader, DataLoader):
            return {}
        return {"batch_size": self.loader.batch_size, "num_workers": self.loader.num_workers}

    def _holds_iterator(self) -> bool:
        return any(
            isinstance(value, Iterator) and not hasattr(value, "__dict__")
            for part in parts_of(self.loader)
            if not part.opaque
            for value in vars(part.owner).values()
        )


@register_source(ITERATOR_BASE_CLASS)
class ReadyBuiltSource(StreamSource):
    """DALI's own iterators are streams too. Sharding wraps one in a loader that has a state."""

    @classmethod
    def sharded(cls, loader: object, shard: Shard, *, stage: str, device: torch.device | None) -> ReadyBuiltDALI:
        return ReadyBuiltDALI(loader, training=stage == "train", ranks=shard.count)
