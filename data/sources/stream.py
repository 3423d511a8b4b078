"""Resume by fast-forward, for iterables that offer neither random access nor a state."""

import warnings
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from restrike.data.errors import ResumeError, ResumeWarning
from restrike.data.iterator import PipelineIterator
from restrike.data.sources.attributes import Attributes
from restrike.data.sources.parts import is_map_style, parts_of
from restrike.data.sources.protocol import Shard, Source
from restrike.data.sources.replay import Pass, Replay
from restrike.data.sources.sharding import sharding_of
from restrike.data.sources.workers import Workers, iterates_as_torch_does
from restrike.data.sources.wrapped import close_inner_loaders, rewind_inner_loaders


class StreamSource(Source):
    kind = "stream with no state"
    splits_anew = False

    def __init__(self, loader: Any, name: str, shard: Shard) -> None:
        self.name = name
        self._loader = loader
        self._sharding = sharding_of(loader)
        self._attributes = Attributes(loader)
        self._workers = Workers(loader, shard.rank) if iterates_as_torch_does(loader) else None
        if self._workers:
            self._workers.draw_base_seed()
        # A generator cannot start again, so all its passes are one pass.
        self._runs_once = isinstance(loader, Iterator) and not hasattr(loader, "__dict__")
        self._earlier_batches = 0
        self._passes = -1
        self._replay = Replay(self._open, self._attributes, 0)

    def start(self, epoch: int, limit: int | None) -> None:
        self._passes = max(self._passes + 1, epoch)
        if self._runs_once:
            self._earlier_batches = self._replay.position
            return
        self._replay = Replay(self._open, self._attributes, epoch)
        if self._workers:
            self._workers.begin_pass(epoch)

    def __next__(self) -> Any:
        return next(self._replay)

    def share(self, number: int) -> float:
        return self._sharding.share(number) if self._sharding is not None else 1.0

    def state_dict(self, consumed: int, *, finished: bool = False) -> dict[str, Any]:
        return {
            "layout": self._layout(),
            "attributes": self._attributes.capture(),
            "workers": self._workers and self._workers.state_dict(),
            "passes": self._passes,
            "earlier_batches": self._earlier_batches,
            "holds_iterator": self._holds_iterator(),
            "replay": self._replay.state_dict(self._earlier_batches + consumed),
        }

    def load_state_dict(self, state: dict[str, Any], *, finished: bool) -> int:
        self._attributes.restore(state["attributes"])
        self._passes, self._earlier_batches = state["passes"], state["earlier_batches"]
        if self._workers and state["workers"]:
            self._workers.load_state_dict(state["workers"])
            if self._loader.persistent_workers:
                self._warn("has persistent workers: what their copies of the data set remember is not restored")
        if state["holds_iterator"]:
            self._warn("keeps an iterator in an attribute: if that runs on across epochs, its place is not restored")
        if finished and not self._runs_once:
            return 0
        if state["layout"] != self._layout():
            raise ResumeError(
                f"{self.name} had {state['layout']} and now has {self._layout()}. A stream cannot be split anew."
            )
        self._replay.load_state_dict(state["replay"])
        if self._replay.position:
            self._warn(
                f"has no state, so it resumes by fast-forward: {self._replay.position} batches are loaded again and "
                "dropped. That is exact if the stream repeats itself given the same random state. To skip the wait, "
                "give it state_dict() and load_state_dict(); with workers, also use torchdata's StatefulDataLoader"
            )
        return self._replay.position - self._earlier_batches

    def close(self) -> None:
        self._replay.close()
        if self._workers:
            self._workers.close()
        close_inner_loaders(self._loader)

    def _open(self) -> Pass:
        if self._workers:
            # Workers draw in processes of their own.
            return Pass(self._workers.open(), draws_later=is_map_style(self._loader) or not self._loader.num_workers)
        rewind_inner_loaders(self._loader, self._passes)
        return Pass.over(iter(self._loader))

    def _layout(self) -> dict[str, Any]:
        if not isinstance(self._loader, DataLoader):
            return {}
        return {"batch_size": self._loader.batch_size, "num_workers": self._loader.num_workers}

    def _holds_iterator(self) -> bool:
        return any(
            isinstance(value, Iterator) and not hasattr(value, "__dict__")
            for part in parts_of(self._loader)
            if not isinstance(part.owner, PipelineIterator)
            for value in vars(part.owner).values()
        )

    def _warn(self, what: str) -> None:
        warnings.warn(f"{self.name} {what}.", ResumeWarning, stacklevel=3)
