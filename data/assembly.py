"""Builds one batch from its samples."""

import threading
from typing import Any

import numpy as np

from restrike.data.boxes import object_fields, pad_objects
from restrike.data.deferred import Deferred, Scaling
from restrike.data.loading import Loader
from restrike.data.schedule import BatchRows
from restrike.data.types import Batch, Sample
from restrike.data.values import is_numeric


class BatchBuilder:
    """Any threads may `load` its rows, each row once. Then one of them calls `finish`."""

    def __init__(self, loader: Loader, rows: BatchRows) -> None:
        self._loader, self._rows = loader, rows
        # Plain arrays have no rows to load: they are gathered a field at a time.
        self._indices = rows.indices.tolist() if loader.arrays is None else []
        self.num_rows = len(self._indices)
        self._samples: dict[int, Sample] = {}
        self._objects: dict[int, dict[str, np.ndarray]] = {}
        self._images: np.ndarray | None = None
        # For each row that was written straight into `_images`, the scaling that the device still has to apply.
        self._scalings: dict[int, Scaling | None] = {}
        self._lock = threading.Lock()

    def load(self, row: int) -> None:
        index, draw = self._indices[row], int(self._rows.draws[row])
        sample = self._loader.load_sample(self._rows.epoch, index, draw, lambda image: self._place(row, image))
        if "boxes" in sample and "box_format" in sample:
            try:
                self._objects[row] = object_fields(sample)
            except ValueError as error:
                raise ValueError(f"Cannot batch {self._name_row(row)}: {error}") from error
        self._samples[row] = sample

    def load_all(self) -> Any:
        """Loads every row in the calling thread, and finishes."""
        for row in range(self.num_rows):
            self.load(row)
        return self.finish()

    def finish(self) -> Any:
        """The batch as a dict of arrays, or with a device stage, what its `send` returns."""
        loader, rows = self._loader, self._rows
        if loader.arrays is None:
            batch, scaling = self._stack()
        else:
            batch, scaling = loader.arrays.gather(rows.indices, loader.allocate), None
        batch["index"] = index = loader.allocate(rows.indices.shape, np.dtype(np.int64))
        index[:] = rows.indices
        index[rows.counted :] = -1
        self._images = None
        return batch if loader.stage is None else loader.stage.send(batch, scaling)

    def _place(self, row: int, image: Deferred) -> np.ndarray:
        """Computes the image straight into its row of the batch, if it fits there."""
        written, scaling = (image, None) if self._loader.stage is None else image.for_device()
        with self._lock:
            if self._images is None:
                self._images = self._loader.allocate((self.num_rows, *written.shape), written.dtype)
        slot = self._images[row]
        if (slot.shape, slot.dtype) != (written.shape, written.dtype):
            return image.array()
        written.write(slot)
        self._scalings[row] = scaling
        return slot

    def _stack(self) -> tuple[Batch, Scaling | None]:
        samples = [self._samples.pop(row) for row in range(self.num_rows)]
        fields = samples[0].keys()
        for row, sample in enumerate(samples):
            if sample.keys() != fields:
                raise ValueError(
                    f"Cannot batch {self._name_row(0)}, which has the fields {list(fields)}, with "
                    f"{self._name_row(row)}, which has {list(sample)}. Give every sample the same fields."
                )
        in_place = len(self._scalings) == self.num_rows
        if not in_place:  # The images are not all alike, so stacking either converts them or says how they differ.
            for row, scaling in self._scalings.items():
                if scaling is not None:
                    samples[row]["image"] = scaling(samples[row]["image"])
        batch: Batch = {
            field: self._images if in_place and field == "image" else self._stack_field(field, samples)
            for field in fields
            if field != "box_format" and field not in self._objects.get(0, ())
        }
        if self._objects:
            objects = [self._objects.pop(row) for row in range(self.num_rows)]
            batch.update(pad_objects(objects, self._loader.max_boxes, self._name_row, self._loader.allocate))
        return batch, self._scalings[0] if in_place else None

    def _stack_field(self, field: str, samples: list[Sample]) -> np.ndarray | list[object]:
        """Numbers and arrays become one array, and anything else a list."""
        values = [sample[field] for sample in samples]
        shapes = [getattr(value, "shape", ()) if is_numeric(value) else None for value in values]
        for row, shape in enumerate(shapes):
            if shape != shapes[0]:
                raise ValueError(
                    f"Cannot batch the field {field!r}: it is {_describe(values[0])} in {self._name_row(0)} and "
                    f"{_describe(values[row])} in {self._name_row(row)}. Add an op that makes them alike, such as "
                    "ops.Resize for images, or one that wraps the value in a list, which is passed on unstacked."
                )
        if shapes[0] is None:
            return values
        stacked = self._loader.allocate((len(values), *shapes[0]), _common_dtype(values))
        for row, value in enumerate(values):
            try:
                stacked[row] = value
            except OverflowError as error:
                raise ValueError(
                    f"Cannot batch the field {field!r}: {value} in {self._name_row(row)} does not fit {stacked.dtype}. "
                    "Give it as a string, or as a NumPy number of a type that holds it."
                ) from error
        return stacked

    def _name_row(self, row: int) -> str:
        return self._loader.name_sample(self._indices[row])


def _common_dtype(values: list[object]) -> np.dtype:
    dtypes = {_dtype(value) for value in values}
    # NumPy would make float64 of a field that holds both 0 and 0.5.
    inexact = {dtype for dtype in dtypes if dtype.kind in "fc"}
    return np.result_type(*(inexact or dtypes)).newbyteorder("=")


def _dtype(value: object) -> np.dtype:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype
    if isinstance(value, bool):
        return np.dtype(bool)
    return np.dtype(np.float32 if isinstance(value, float) else np.int64)


def _describe(value: object) -> str:
    if isinstance(value, np.ndarray) and is_numeric(value):
        return f"an array of shape {value.shape}"
    return f"a {type(value).__name__}"
