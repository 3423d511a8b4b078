"""Loads samples through a pipeline's reader and ops."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from restrike.data.buffers import BufferPool, allocate_in_blocks
from restrike.data.deferred import BrokenImageError, Deferred, UnreadFile, can_defer, materialize
from restrike.data.generators import batch_generators
from restrike.data.order import sample_generator
from restrike.data.readers.array_reader import ArrayReader
from restrike.data.readers.image_files import ImageFileReader
from restrike.data.readers.weighted_reader import WeightedReader
from restrike.data.schedule import BatchRows, Schedule
from restrike.data.targets import HIDDEN_FIELDS, undeclared
from restrike.data.threads import default_threads
from restrike.data.types import Op, Reader, Sample
from restrike.data.values import as_numpy

if TYPE_CHECKING:
    from restrike.data.device_stage import DeviceStage
    from restrike.data.plan import Plan

# Below this size, copying a batch costs less than waking a thread to do it.
_SMALL_BATCH_BYTES = 1 << 20
_MUTABLE = (np.ndarray, list, tuple, dict, set, bytearray)
_UNDECODED = (UnreadFile, bytes, bytearray, memoryview, np.ndarray)


class Loader:
    """Holds no position, so any number of threads may share it. A batch has `blocks` aligned blocks of rows."""

    def __init__(
        self,
        reader: Reader,
        ops: Sequence[Op],
        schedule: Schedule,
        num_threads: int | None,
        stage: "DeviceStage | None",
        blocks: int,
    ) -> None:
        if type(reader) is WeightedReader:  # It changes only the order, so its reader can be read in the quickest way.
            reader = reader.readers[0]
        self._reader, self._ops, self._seed = reader, ops, schedule.seed
        self._read = _read_function(reader, ops)
        self.stage = stage
        self.warned: dict[str, object] = {}
        allocate = BufferPool().allocate if stage is None else stage.allocate
        self.allocate = allocate if blocks == 1 else partial(allocate_in_blocks, allocate, blocks)
        self.max_boxes: int | None = getattr(reader, "max_boxes", None)
        self.plan = _plan_of(ops)
        # Numeric arrays are read a whole batch at a time, if they have no ops or the plan can take a stack of them.
        self.arrays: ArrayReader | None = None
        if isinstance(reader, ArrayReader) and type(reader).__getitem__ is ArrayReader.__getitem__ and reader.numeric:
            first = {field: np.zeros_like(value) for field, value in reader[0].items()}
            self.arrays = reader if not ops or (self.plan is not None and self.plan.serves_stacks(first)) else None
        self.num_threads = self._default_threads(schedule) if num_threads is None else num_threads

    def planned_generators(self, rows: BatchRows) -> list[np.random.Generator] | None:
        return None if self.plan is None else batch_generators(self._seed, rows.epoch, rows.draws)

    def load_sample(
        self,
        epoch: int,
        index: int,
        draw: int,
        place: Callable[[Deferred], np.ndarray],
        planned: np.random.Generator | None = None,
    ) -> Sample:
        """`place` computes the image if the last ops deferred it. `planned` is one of the `planned_generators`."""
        op_position = decode_position = None
        try:
            sample = _as_sample(self._read(index), "Wrap a dataset of tuples in readers.dataset(...).")
            sample = {field: as_numpy(value) for field, value in sample.items()}
            if planned is not None and self.plan is not None and self.plan.serves(sample):
                try:
                    sample["image"] = place(self.plan.on_image(sample, planned))
                    return sample
                except Exception:
                    pass  # The ops run below, and the error names the one that fails.
            if self._ops:
                # Ops may edit in place, and what a reader returns is often a view of the user's data.
                if not isinstance(sample.get("image"), UnreadFile):  # File readers return new arrays.
                    sample = {field: _private_copy(value) for field, value in sample.items()}
                rng = sample_generator(self._seed, epoch, draw)
                for op_position, op in enumerate(self._ops):
                    if isinstance(sample.get("image"), _UNDECODED):
                        decode_position = op_position
                    for text in undeclared(sample) if getattr(op, "moves_targets", False) else ():
                        self.warn_once(text)
                    hidden = {field: sample[field] for field in HIDDEN_FIELDS if field in sample}
                    returned = op.call_deferred(sample, rng) if can_defer(op) else op(materialize(sample), rng)
                    sample = _as_sample(returned, "End the op with `return sample`.")
                    sample = {**hidden, **sample}  # An op that builds a new dict need not know about them.
                if isinstance(image := sample.get("image"), Deferred):
                    sample["image"] = place(image)
                sample = {field: as_numpy(value) for field, value in sample.items()}
        except Exception as error:
            # Decoding is deferred, so its error may surface in a later op.
            if isinstance(error, BrokenImageError) and decode_position is not None:
                op_position = decode_position
            raise RuntimeError(
                f"{self._name_step(op_position)} failed on {self.name_sample(index)}: {type(error).__name__}: {error}"
            ) from error
        if "index" in sample and not np.array_equal(sample.pop("index"), index):
            raise ValueError(
                f"The field 'index' of {self.name_sample(index)} clashes with the one that every batch gets, "
                "which is each row's place in the reader. Give yours another name."
            )
        return sample

    def warn_once(self, text: str, category: type[Warning] = UserWarning) -> None:
        mine = object()
        if self.warned.setdefault(text, mine) is mine:  # One step, so that of several threads only one warns.
            warnings.warn(text, category, stacklevel=2)

    def name_sample(self, index: int) -> str:
        name = getattr(self._reader, "sample_name", None)
        return f"sample {index} ({name(index)})" if callable(name) else f"sample {index}"

    def _default_threads(self, schedule: Schedule) -> int:
        arrays = self.arrays
        if arrays is not None:
            small = arrays.in_memory and arrays.row_bytes * schedule.batch_size < _SMALL_BATCH_BYTES
            return 0 if small and self.plan is None else 1
        return default_threads(schedule.num_shards)

    def _name_step(self, op_position: int | None) -> str:
        if op_position is None:
            return f"The reader ({type(self._reader).__name__})"
        op = self._ops[op_position]
        return f"ops[{op_position}] ({getattr(op, '__name__', type(op).__name__)})"


def _plan_of(ops: Sequence[Op]) -> "Plan | None":
    if not ops or not all(map(can_defer, ops)):
        return None
    from restrike.data.plan import Plan  # Here, because it imports OpenCV.

    return Plan.of(ops)


def _read_function(reader: Reader, ops: Sequence[Op]) -> Callable[[int], object]:
    """Leaves reading the file to a first `ops.Decode`, unless a subclass of the reader overrides `__getitem__`."""
    decodes = ops and can_defer(ops[0]) and ops[0].accepts_unread_files
    if decodes and isinstance(reader, ImageFileReader) and type(reader).__getitem__ is ImageFileReader.__getitem__:
        return reader.unread_sample
    return reader.__getitem__


def _as_sample(returned: object, cure: str) -> Sample:
    if not isinstance(returned, (dict, Mapping)):
        raise TypeError(f"it returned {type(returned).__name__}, not a dict. {cure}")
    return dict(returned)


def _private_copy(value: object) -> object:
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return np.array(value)
    return copy.deepcopy(value) if isinstance(value, _MUTABLE) else value
