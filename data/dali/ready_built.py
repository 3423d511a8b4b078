"""Gives one of DALI's own iterators whole epochs of a fixed length, and a position."""

import math
import sys
import warnings
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from restrike.data.errors import ResumeError, ResumeWarning

# Kept with the user's iterator, since a hook may return the same one each time that loaders are set up.
_TALLIES: "weakref.WeakKeyDictionary[Any, Counter[str]]" = weakref.WeakKeyDictionary()


def is_ready_built(loader: Any) -> bool:
    module = sys.modules.get("nvidia.dali.plugin.base_iterator")
    return module is not None and isinstance(loader, module._DaliBaseIterator)


class ReadyBuiltDALI:
    """Yields what the iterator does. DALI restores only into a new pipeline, so this resumes by fast-forward."""

    def __init__(self, iterator: Any, *, training: bool, ranks: int) -> None:
        self._held = _Held(iterator)
        self._training = training
        self._policy = iterator._last_batch_policy.name
        self._sharded = bool(iterator._reader_name) and iterator._num_gpus == 1
        self.batch_size = iterator.batch_size
        if iterator._reader_name and iterator._shards_num < ranks:
            raise ValueError(
                f"This {type(iterator).__name__} reads {iterator._shards_num} shard(s) under {ranks} ranks, which "
                "would repeat samples. Pass shard_id=trainer.global_rank and num_shards=trainer.world_size to its "
                "reader, or use restrike.data.dali.DALIPipeline."
            )
        self._length = self._fixed_length(iterator)
        if self._sharded and not training and self._held.straddles_epochs:
            warnings.warn(
                f"This {type(iterator).__name__} runs on into its next epoch inside a batch, so each evaluation sees "
                "other samples. Pass pad_last_batch=True to its reader, or use restrike.data.dali.DALIPipeline.",
                stacklevel=2,
            )

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("A DALI iterator with neither reader_name nor size has no length.")
        return self._length

    def __iter__(self) -> Iterator[Any]:
        held = self._held
        if not held.resumes:
            # Under FILL with no padding the data is one stream, and DALI's epochs differ in length.
            streams = self._training and self._policy == "FILL" and held.straddles_epochs
            if self._length is not None and not streams:
                held.finish_epoch()
            held.in_pass = 0
        held.resumes = False
        return self._batches()

    def state_dict(self) -> dict[str, Any]:
        return {"drawn": self._held.tally["drawn"], "in_pass": self._held.in_pass, "layout": self._layout()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        held, name = self._held, type(self._held.iterator).__name__
        if state["layout"] != self._layout():
            raise ResumeError(f"The {name} had {state['layout']} and now has {self._layout()}.")
        if held.tally["drawn"] > state["drawn"]:
            raise ResumeError(f"This {name} is already past the saved position. Build a new one.")
        warnings.warn(
            f"A ready-built {name} resumes by fast-forward: {state['drawn']} batches are loaded again and dropped. "
            "That is exact if its pipeline has a seed; a ready-built validation iterator starts afresh. "
            "restrike.data.dali.DALIPipeline resumes at once.",
            ResumeWarning,
            stacklevel=2,
        )
        while held.tally["drawn"] < state["drawn"]:
            held.draw_across_epochs()
        held.in_pass = state["in_pass"]
        held.resumes = held.in_pass != self._length and held.in_pass > 0

    def _batches(self) -> Iterator[Any]:
        held = self._held
        while held.in_pass != self._length:
            batch = held.draw() if self._length is None else held.draw_across_epochs()
            if batch is None:
                held.in_pass = 0
                return
            held.in_pass += 1
            if self._sharded and not self._training and held.in_pass == self._length:
                batch = _first_rows(batch, held.shard_size - (held.in_pass - 1) * self.batch_size)
            yield batch

    def _fixed_length(self, iterator: Any) -> int | None:
        if iterator.size < 0:
            return None
        if not self._sharded or self._policy == "DROP":
            return len(iterator)
        lengths = {math.ceil(size / self.batch_size) for size in iterator._shard_sizes_per_gpu_initial}
        if self._training:
            return min(lengths) if self._policy == "PARTIAL" else max(lengths)  # PARTIAL can end in an empty batch
        if len(lengths) > 1 and not iterator._is_stick_to_shard:
            raise ValueError(
                f"This {type(iterator).__name__} would evaluate {sorted(lengths)} batches by turns, as its reader "
                "moves from shard to shard. Pass it stick_to_shard=True, or use restrike.data.dali.DALIPipeline."
            )
        return math.ceil(self._held.shard_size / self.batch_size)

    def _layout(self) -> dict[str, Any]:
        iterator = self._held.iterator
        samples, shards = getattr(iterator, "_size_no_pad", None), getattr(iterator, "_shards_num", 1)
        return {"batch_size": self.batch_size, "num_shards": shards, "samples": samples, "last_batch": self._policy}


class _Held:
    """The iterator and its progress, out of sight of the code that saves a loader's plain attributes."""

    def __init__(self, iterator: Any) -> None:
        self.iterator = iterator
        self.tally = _TALLIES.setdefault(iterator, Counter())
        self.in_pass = 0
        self.resumes = False

    @property
    def shard_size(self) -> int:
        return int(self.iterator._shard_sizes_per_gpu_initial[self.iterator._shards_id[0]])

    @property
    def straddles_epochs(self) -> bool:
        iterator = self.iterator
        if not iterator._reader_name or iterator._last_batch_padded:
            return False
        return bool(iterator._size_no_pad % (iterator._shards_num * iterator.batch_size))

    def draw(self) -> Any:
        """The next batch; or None at the end of DALI's epoch, with the iterator ready for its next."""
        batch = next(self.iterator, None)
        if batch is not None:
            self.tally.update(("drawn", "in_epoch"))
            return batch
        self.tally["in_epoch"] = 0
        if self.iterator._auto_reset != "yes":
            self.iterator.reset()
        return None

    def draw_across_epochs(self) -> Any:
        for _ in range(2):
            if (batch := self.draw()) is not None:
                return batch
        raise ValueError(f"This {type(self.iterator).__name__} has an empty epoch. Check its source and its size=.")

    def finish_epoch(self) -> None:
        """DALI ignores `reset()` inside an epoch, so the rest of a pass that was cut short is loaded and dropped."""
        while self.tally["in_epoch"]:
            self.draw()


def _first_rows(batch: Any, rows: int) -> Any:
    if isinstance(batch, Mapping):
        return {name: _first_rows(value, rows) for name, value in batch.items()}
    if isinstance(batch, list | tuple):
        return type(batch)(_first_rows(value, rows) for value in batch)
    return batch[:rows] if getattr(batch, "ndim", 0) else batch
