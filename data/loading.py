"""Loads samples through a pipeline's reader and ops."""

import copy
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Protocol, TypeAlias, TypeVar

import numpy as np

from restrike.data import checks
from restrike.data.buffers import BufferPool, allocate_in_blocks
from restrike.data.collation import Collator
from restrike.data.deferred import BrokenImageError, Deferred, UnreadFile, can_defer, materialize
from restrike.data.generators import batch_generators
from restrike.data.held import comes_from
from restrike.data.order import sample_generator
from restrike.data.readers.array_reader import ArrayReader
from restrike.data.readers.image_files import ImageFileReader
from restrike.data.readers.weighted_reader import WeightedReader
from restrike.data.schedule import BatchRows, Schedule
from restrike.data.seeding import holds_seeder, reading_seed
from restrike.data.targets import HIDDEN_FIELDS, undeclared
from restrike.data.threads import default_threads
from restrike.data.types import Batch, Op, Reader, Sample
from restrike.data.values import as_numpy

if TYPE_CHECKING:
    from restrike.data.device_stage import DeviceStage, SentBatch
    from restrike.data.plan import Plan

#: A batch, or with a device stage, what its `send` returned.
Loaded: TypeAlias = "Batch | SentBatch"
Result = TypeVar("Result")

# Below this size, copying a batch costs less than waking a thread to do it.
_SMALL_BATCH_BYTES = 1 << 20
_TRANSFORM_LIBRARIES = ("torchvision", "albumentations", "kornia", "timm")
_MUTABLE = (np.ndarray, list, tuple, dict, set, bytearray)
_UNDECODED = (UnreadFile, bytes, bytearray, memoryview, np.ndarray)


class _Wrap(Protocol):
    def __call__(self, step: int | None, function: Callable[..., Result], /) -> Callable[..., Result]: ...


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
        collate: Callable[..., object] | None = None,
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
        self.collator = None if collate is None else Collator(collate, schedule.seed)
        is_plain = collate is None and type(reader).__getitem__ is ArrayReader.__getitem__
        if isinstance(reader, ArrayReader) and is_plain and reader.numeric:
            first = {field: np.zeros_like(value) for field, value in reader[0].items()}
            self.arrays = reader if not ops or (self.plan is not None and self.plan.serves_stacks(first)) else None
        self._seeds_reader = holds_seeder(reader)
        self.uses_global_generators = self._seeds_reader or (self.plan is None and any(map(holds_seeder, ops)))
        if self.uses_global_generators:
            num_threads = 0
        self.num_threads = self._default_threads(schedule) if num_threads is None else num_threads

    @property
    def steps(self) -> dict[int | None, object]:
        """The ops by their places, and the reader under None."""
        return {None: self._reader, **dict(enumerate(self._ops))}

    def wrapped(self, wrap: _Wrap) -> "Loader":
        """A copy that calls `wrap(step, function)`'s result in place of each step's function."""
        other = copy.copy(self)
        other._read, other._ops = wrap(None, self._read), [wrap(step, op) for step, op in enumerate(self._ops)]
        return other

    def planned_generators(self, rows: BatchRows) -> list[np.random.Generator]:
        return [] if self.plan is None else batch_generators(self._seed, rows.epoch, rows.draws)

    def read_sample(self, epoch: int, index: int, draw: int) -> Sample:
        try:
            read = self._read_seeded(epoch, index, draw) if self._seeds_reader else self._read(index)
            sample = checks.sample(read, "Wrap a dataset of tuples in readers.dataset(...).")
            if isinstance(sample.get("image"), UnreadFile):  # File readers return new arrays.
                return sample
            # Ops may edit in place, and what a reader returns is often a view of the user's data.
            return {
                field: _private_copy(as_numpy(value)) if self._ops else as_numpy(value)
                for field, value in sample.items()
            }
        except Exception as error:
            raise self._failure(None, index, error) from error

    def apply_ops(
        self, sample: Sample, epoch: int, index: int, draw: int, place: Callable[[Deferred], np.ndarray]
    ) -> Sample:
        """`place` computes the image if the last ops deferred it."""
        op_position = decode_position = None
        try:
            if self._ops:
                rng = sample_generator(self._seed, epoch, draw)
                for op_position, op in enumerate(self._ops):
                    if isinstance(sample.get("image"), _UNDECODED):
                        decode_position = op_position
                    for text in undeclared(sample) if getattr(op, "moves_targets", False) else ():
                        self.warn_once(text)
                    hidden = {field: sample[field] for field in HIDDEN_FIELDS if field in sample}
                    returned = op.call_deferred(sample, rng) if can_defer(op) else op(materialize(sample), rng)
                    sample = checks.sample(returned, "End the op with `return sample`.")
                    sample = {**hidden, **sample}  # An op that builds a new dict need not know about them.
                if isinstance(image := sample.get("image"), Deferred):
                    sample["image"] = place(image)
                sample = {field: as_numpy(value) for field, value in sample.items()}
        except Exception as error:
            # Decoding is deferred, so its error may surface in a later op.
            if isinstance(error, BrokenImageError) and decode_position is not None:
                op_position = decode_position
            raise self._failure(op_position, index, error) from error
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

    def _read_seeded(self, epoch: int, index: int, draw: int) -> object:
        # A child of the ops' generator, whose own numbers then stay what they are with any other reader.
        key = np.random.SeedSequence(self._seed, spawn_key=(epoch, draw, 0))
        token = reading_seed.set(int(key.generate_state(1, np.uint64)[0]))
        try:
            return self._read(index)
        finally:
            reading_seed.reset(token)

    def _default_threads(self, schedule: Schedule) -> int:
        arrays = self.arrays
        if arrays is None:
            return default_threads(schedule.num_shards)
        if self.plan is not None:  # Each thread takes a whole batch, and holds the GIL for about half of that time.
            return min(2, default_threads(schedule.num_shards))
        return 0 if arrays.in_memory and arrays.row_bytes * schedule.batch_size < _SMALL_BATCH_BYTES else 1

    def _failure(self, op_position: int | None, index: int, error: Exception) -> RuntimeError:
        step, sample = self.name_step(op_position), self.name_sample(index)
        is_bare = op_position is not None and comes_from(self._ops[op_position], *_TRANSFORM_LIBRARIES)
        cure = ". Wrap it in ops.Transform(...)." if is_bare else ""
        return RuntimeError(f"{step} failed on {sample}: {type(error).__name__}: {error}{cure}")

    def name_step(self, op_position: int | None) -> str:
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


def _private_copy(value: object) -> object:
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return np.array(value)
    return copy.deepcopy(value) if isinstance(value, _MUTABLE) else value
