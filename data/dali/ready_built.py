"""Gives one of DALI's own iterators whole epochs of a fixed length, and a position."""

import math
import warnings
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, TypedDict

from restrike.data.dali.compat import BuiltIterator
from restrike.data.errors import ResumeError, warn_resume

# How many batches each iterator has given. A hook may return the same iterator each time that loaders are set up.
_COUNTS: "weakref.WeakKeyDictionary[object, Counter[str]]" = weakref.WeakKeyDictionary()


class ReadyBuiltState(TypedDict):
    drawn: int
    in_pass: int
    layout: dict[str, object]


class ReadyBuiltDALI:
    """Yields what the iterator does. DALI restores only into a new pipeline, so this resumes by fast-forward."""

    def __init__(self, iterator: object, *, training: bool, ranks: int) -> None:
        cursor = self._cursor = _Cursor(iterator)
        self._training = training
        self._sharded = cursor.has_reader and cursor.num_pipelines == 1
        self.batch_size = cursor.iterator.batch_size
        if cursor.has_reader and cursor.num_shards < ranks:
            raise ValueError(
                f"This {type(iterator).__name__} reads {cursor.num_shards} shard(s) under {ranks} ranks, which "
                "would repeat samples. Pass shard_id=trainer.global_rank and num_shards=trainer.world_size to its "
                "reader, or use restrike.data.dali.DALIPipeline."
            )
        self._length = self._fixed_length()
        if self._sharded and not training and cursor.straddles_epochs:
            warnings.warn(
                f"This {type(iterator).__name__} runs on into its next epoch inside a batch, so each evaluation sees "
                "other samples. Pass pad_last_batch=True to its reader, or use restrike.data.dali.DALIPipeline.",
                stacklevel=2,
            )

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("A DALI iterator with neither reader_name nor size has no length.")
        return self._length

    def __iter__(self) -> Iterator[object]:
        cursor = self._cursor
        if not cursor.resumes:
            # Under FILL with no padding the data is one stream, and DALI's epochs differ in length.
            streams = self._training and cursor.last_batch_policy == "FILL" and cursor.straddles_epochs
            if self._length is not None and not streams:
                cursor.finish_epoch()
            cursor.in_pass = 0
        cursor.resumes = False
        return self._batches()

    def state_dict(self) -> ReadyBuiltState:
        return {"drawn": self._cursor.counts["drawn"], "in_pass": self._cursor.in_pass, "layout": self._layout()}

    def load_state_dict(self, state: ReadyBuiltState) -> None:
        cursor, name = self._cursor, type(self._cursor.iterator).__name__
        if state["layout"] != self._layout():
            raise ResumeError(f"The {name} had {state['layout']} and now has {self._layout()}.")
        if cursor.counts["drawn"] > state["drawn"]:
            raise ResumeError(f"This {name} is already past the saved position. Build a new one.")
        warn_resume(
            f"A ready-built {name} resumes by fast-forward: {state['drawn']} batches are loaded again and dropped. "
            "That is exact if its pipeline has a seed; a ready-built validation iterator starts afresh. "
            "restrike.data.dali.DALIPipeline resumes at once."
        )
        while cursor.counts["drawn"] < state["drawn"]:
            cursor.draw_across_epochs()
        cursor.in_pass = state["in_pass"]
        cursor.resumes = cursor.in_pass != self._length and cursor.in_pass > 0

    def _batches(self) -> Iterator[object]:
        cursor = self._cursor
        while cursor.in_pass != self._length:
            batch = cursor.draw() if self._length is None else cursor.draw_across_epochs()
            if batch is None:
                cursor.in_pass = 0
                return
            cursor.in_pass += 1
            if self._sharded and not self._training and cursor.in_pass == self._length:
                batch = _first_rows(batch, cursor.shard_size - (cursor.in_pass - 1) * self.batch_size)
            yield batch

    def _fixed_length(self) -> int | None:
        iterator, policy = self._cursor.iterator, self._cursor.last_batch_policy
        if iterator.size < 0:
            return None
        if not self._sharded or policy == "DROP":
            return len(iterator)
        lengths = {math.ceil(size / self.batch_size) for size in self._cursor.shard_sizes}
        if self._training:
            return min(lengths) if policy == "PARTIAL" else max(lengths)  # PARTIAL can end in an empty batch
        if len(lengths) > 1 and not self._cursor.sticks_to_shard:
            raise ValueError(
                f"This {type(iterator).__name__} would evaluate {sorted(lengths)} batches by turns, as its reader "
                "moves from shard to shard. Pass it stick_to_shard=True, or use restrike.data.dali.DALIPipeline."
            )
        return math.ceil(self._cursor.shard_size / self.batch_size)

    def _layout(self) -> dict[str, object]:
        shards, policy = self._cursor.num_shards, self._cursor.last_batch_policy
        samples = self._cursor.samples if self._cursor.has_reader else None
        return {"batch_size": self.batch_size, "num_shards": shards, "samples": samples, "last_batch": policy}


class _Cursor(BuiltIterator):
    """The iterator and its progress. It is not iterable, so the code that saves a loader's attributes skips it."""

    def __init__(self, iterator: object) -> None:
        super().__init__(iterator)
        self.counts = _COUNTS.setdefault(iterator, Counter())
        self.in_pass = 0
        self.resumes = False

    @property
    def straddles_epochs(self) -> bool:
        return not self.pads_last_batch and bool(self.samples % (self.num_shards * self.iterator.batch_size))

    def draw(self) -> object:
        """The next batch; or None at the end of DALI's epoch, with the iterator ready for its next."""
        batch = next(self.iterator, None)
        if batch is not None:
            self.counts.update(("drawn", "in_epoch"))
            return batch
        self.counts["in_epoch"] = 0
        if not self.resets_itself:
            self.iterator.reset()
        return None

    def draw_across_epochs(self) -> object:
        for _ in range(2):
            if (batch := self.draw()) is not None:
                return batch
        raise ValueError(f"This {type(self.iterator).__name__} has an empty epoch. Check its source and its size=.")

    def finish_epoch(self) -> None:
        """DALI ignores `reset()` inside an epoch, so the rest of a pass that ended early is loaded and dropped."""
        while self.counts["in_epoch"]:
            self.draw()


def _first_rows(batch: Any, rows: int) -> object:
    if isinstance(batch, Mapping):
        return {name: _first_rows(value, rows) for name, value in batch.items()}
    if isinstance(batch, list | tuple):
        return type(batch)(_first_rows(value, rows) for value in batch)
    return batch[:rows] if getattr(batch, "ndim", 0) else batch
