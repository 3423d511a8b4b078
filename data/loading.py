"""Loads samples through a pipeline's reader and ops, and makes a batch of them."""

import copy
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from restrike.data.order import sample_generator
from restrike.data.readers.array_reader import ArrayReader
from restrike.data.schedule import BatchRows
from restrike.data.stacking import aligned_empty, stack_samples
from restrike.data.values import as_numpy

if TYPE_CHECKING:
    from restrike.data.pipeline import Pipeline

_MOST_DEFAULT_THREADS = 8
# Below this size, copying a batch costs less than waking a thread to do it.
_SMALL_BATCH_BYTES = 1 << 20


class Loader:
    """Holds no position and changes nothing, so any number of threads may share it."""

    def __init__(self, pipeline: "Pipeline", batch_size: int) -> None:
        self._reader, self._ops, self._seed = pipeline.reader, pipeline.ops, pipeline.seed
        self._arrays = None
        if isinstance(self._reader, ArrayReader) and self._reader.numeric and not self._ops:
            self._arrays = self._reader
        self.num_threads = self._default_threads(batch_size) if pipeline.num_threads is None else pipeline.num_threads

    def indices_to_load(self, rows: BatchRows) -> list[int]:
        """The samples that `assemble` needs. Plain arrays need none: they are gathered a field at a time."""
        return rows.indices.tolist() if self._arrays is None else []

    def load_sample(self, epoch: int, index: int) -> dict[str, Any]:
        op_position = None
        try:
            sample = _as_sample(self._reader[index], "Wrap a dataset of tuples in readers.dataset(...).")
            sample = {field: as_numpy(value) for field, value in sample.items()}
            if self._ops:
                # Ops may edit in place, and what a reader returns is often a view of the user's data.
                sample = {field: _private_copy(value) for field, value in sample.items()}
                rng = sample_generator(self._seed, epoch, index)
                for op_position, op in enumerate(self._ops):  # noqa: B007 (the handler below reads it)
                    sample = _as_sample(op(sample, rng), "End the op with `return sample`.")
                sample = {field: as_numpy(value) for field, value in sample.items()}
        except Exception as error:
            raise RuntimeError(
                f"{self._name_stage(op_position)} failed on {self._name_sample(index)}: {type(error).__name__}: {error}"
            ) from error
        if "index" in sample and not np.array_equal(sample.pop("index"), index):
            raise ValueError(
                f"The field 'index' of {self._name_sample(index)} clashes with the one that every batch gets, "
                "which is each row's place in the reader. Give yours another name."
            )
        return sample

    def assemble(self, rows: BatchRows, samples: Sequence[dict[str, Any]]) -> dict[str, Any]:
        if self._arrays is None:
            batch = stack_samples(samples, lambda row: self._name_sample(int(rows.indices[row])))
        else:
            batch = self._arrays.gather(rows.indices)
        batch["index"] = index = aligned_empty(rows.indices.shape, np.dtype(np.int64))
        index[:] = rows.indices
        index[rows.counted :] = -1
        return batch

    def load_batch(self, rows: BatchRows) -> dict[str, Any]:
        return self.assemble(rows, [self.load_sample(rows.epoch, index) for index in self.indices_to_load(rows)])

    def _default_threads(self, batch_size: int) -> int:
        arrays = self._arrays
        if arrays is not None:
            return 0 if arrays.in_memory and arrays.row_bytes * batch_size < _SMALL_BATCH_BYTES else 1
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return min(cores, _MOST_DEFAULT_THREADS)

    def _name_sample(self, index: int) -> str:
        name = getattr(self._reader, "sample_name", None)
        return f"sample {index} ({name(index)})" if callable(name) else f"sample {index}"

    def _name_stage(self, op_position: int | None) -> str:
        if op_position is None:
            return f"The reader ({type(self._reader).__name__})"
        op = self._ops[op_position]
        return f"ops[{op_position}] ({getattr(op, '__name__', type(op).__name__)})"


def _as_sample(returned: Any, cure: str) -> dict[str, Any]:
    if not isinstance(returned, Mapping):
        raise TypeError(f"it returned {type(returned).__name__}, not a dict. {cure}")
    return dict(returned)


def _private_copy(value: Any) -> Any:
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return np.array(value)
    return copy.deepcopy(value) if isinstance(value, np.ndarray | list | tuple | dict | set | bytearray) else value
