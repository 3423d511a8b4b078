"""What a decorated function returns. They wrap any iterator that behaves as a `PipelineIterator` does."""

import atexit
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import numpy as np

from restrike.data.pipeline import PipelineIterator
from restrike.data.seeding import holds_seeder
from restrike.data.threads import GRACE_SECONDS
from restrike.data.types import Batch

Self = TypeVar("Self", bound="DataIterator")


@dataclass(frozen=True)
class ArraySpec:
    """The type and global shape of one field, as in CLU. A peekable iterator's `element_spec` holds them.

    For example:

        ArraySpec(np.dtype("uint8"), (256, 224, 224, 3))

    Args:
        dtype: The type of the elements.
        shape: The shape of the whole batch, over all devices.
    """

    dtype: np.dtype
    shape: tuple[int, ...]


class DataIterator:
    """Yields dicts of JAX arrays. Each `for` runs one epoch, or what is left of it. Made by `data_iterator`.

    For example:

        @data_iterator
        def numbers():
            return Pipeline(readers.arrays(x=range(8)), batch_size=4)

        with numbers() as iterator:
            next(iterator)
            saved = iterator.checkpoints()
        assert next(numbers(checkpoints=saved))["x"].tolist() == [4, 5, 6, 7]

    Args:
        source: The pipeline's iterator.
        output_map: The fields to yield, or None for all.
        checkpoints: What an earlier iterator's `checkpoints()` returned, or None.
    """

    def __init__(self, source: PipelineIterator, output_map: Sequence[str] | None, checkpoints: object) -> None:
        self.source, self._output_map = source, output_map
        self._index: jax.Array | None = None
        if checkpoints is not None:
            source.load_state_dict(_single_state(checkpoints))
            iter(source)  # A state saved after an epoch's last batch goes on with the next epoch.

    @property
    def epoch(self) -> int:
        return self.source.epoch

    @property
    def is_nonpadding(self) -> jax.Array:
        """For each row of the batch that `next` returned last, whether it is a real one: `index != -1`."""
        if self._index is None:
            raise RuntimeError("is_nonpadding describes the latest batch, and there is none yet. Call next() first.")
        return self._index >= 0

    def __len__(self) -> int:
        """Batches in a whole epoch."""
        return len(self.source)

    def __iter__(self: Self) -> Self:
        iter(self.source)
        return self

    def __next__(self) -> Batch:
        batch = next(self.source)
        self._index = batch["index"]
        return self._select_fields(batch)

    def checkpoints(self) -> list[dict[str, Any]]:
        """The position, as plain values that JSON can hold. It is the same in every process."""
        return [self.source.state_dict()]

    def close(self) -> None:
        """Stops the threads. The position is kept, and the next batch starts them again."""
        self.source.close()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _select_fields(self, batch: Batch) -> Batch:
        return {field: batch[field] for field in self._output_map or batch}


class PeekableDataIterator(DataIterator):
    """Can also look at its next batch, which does not count as consumed. Made by `peekable_data_iterator`.

    For example:

        @peekable_data_iterator
        def numbers():
            return Pipeline(readers.arrays(x=range(8)), batch_size=4)

        with numbers() as iterator:
            assert iterator.peek()["x"].tolist() == next(iterator)["x"].tolist()

    Args:
        source: The pipeline's iterator.
        output_map: The fields to yield, or None for all.
        checkpoints: What an earlier iterator's `checkpoints()` returned, or None.
    """

    def __init__(self, source: PipelineIterator, output_map: Sequence[str] | None, checkpoints: object) -> None:
        super().__init__(source, output_map, checkpoints)
        self._lock = threading.RLock()
        recipe = source.pipeline
        self._seeds_generators = getattr(recipe, "collate", None) is not None or holds_seeder(recipe)
        # While this is set, the source has moved past the peeked batch, or another thread is moving it.
        self._peeked: Future[Batch] | None = None
        self._index_peeked: jax.Array | None = None
        self._before_peek: list[dict[str, Any]] = []
        self._latest_spec: dict[str, ArraySpec] = {}

    @property
    def element_spec(self) -> dict[str, ArraySpec]:
        """The arrays of the next batch, or at the end of an epoch, those of the last."""
        try:
            return _spec(self.peek())
        except StopIteration:
            return self._latest_spec

    def peek(self) -> Batch:
        """The batch that `next` will return. At the end of an epoch it raises `StopIteration`, and stays there."""
        with self._lock:
            peeked = self.peek_async()
            if peeked.exception() is not None:
                self._peeked = None  # so that the batch is tried again
            return peeked.result()

    def peek_async(self) -> "Future[Batch]":
        """`peek` in another thread. The future holds the batch that is next now, whenever it is read."""
        with self._lock:
            if self._peeked is not None:
                return self._peeked
            peeked: Future[Batch] = Future()
            peeked.set_running_or_notify_cancel()  # a cancelled peek would lose its batch
            if not self.source.remaining:
                peeked.set_exception(StopIteration())
                return peeked
            self._before_peek, self._peeked = super().checkpoints(), peeked
            thread = threading.Thread(target=self._load_next, args=(peeked,), name="restrike-peek", daemon=True)
            thread.start()
            if self._seeds_generators:  # The caller must not draw from the global generators meanwhile.
                thread.join()
            return peeked

    def __iter__(self) -> "PeekableDataIterator":
        with self._lock:
            return self if self._peeked is not None else super().__iter__()

    def __next__(self) -> Batch:
        with self._lock:
            if self._peeked is None:
                batch = super().__next__()
            else:
                batch = self._select_fields({**self.peek(), "index": self._index_peeked})
                self._index, self._peeked = self._index_peeked, None
            if not self.source.remaining:
                self._latest_spec = _spec(batch)
            return batch

    def checkpoints(self) -> list[dict[str, Any]]:
        with self._lock:
            return super().checkpoints() if self._peeked is None else list(self._before_peek)

    def close(self) -> None:
        with self._lock:
            if self._peeked is not None:
                wait([self._peeked])
            super().close()

    def _load_next(self, peeked: "Future[Batch]") -> None:
        join = threading.current_thread().join
        atexit.register(join, GRACE_SECONDS)
        try:
            batch = next(self.source)
            self._index_peeked = batch["index"]
            peeked.set_result(self._select_fields(batch))
        except BaseException as error:
            peeked.set_exception(error)
        finally:
            atexit.unregister(join)


def _spec(batch: Batch) -> dict[str, ArraySpec]:
    return {
        field: ArraySpec(value.dtype, value.shape) for field, value in batch.items() if isinstance(value, jax.Array)
    }


def _single_state(checkpoints: object) -> Mapping[str, object]:
    cure = "Pass the list that an iterator's checkpoints() returned, or None to start afresh."
    if not isinstance(checkpoints, list | tuple):
        raise TypeError(f"checkpoints is a {type(checkpoints).__name__}, not a list. {cure}")
    if not checkpoints or not all(isinstance(state, Mapping) for state in checkpoints):
        raise ValueError(f"checkpoints={checkpoints!r:.80} holds no position of a pipeline. {cure}")
    if any(state != checkpoints[0] for state in checkpoints):
        raise ValueError(f"checkpoints holds {len(checkpoints)} positions that differ. {cure}")
    return checkpoints[0]
