"""Builds one batch from its samples."""

import math
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from restrike.data.buffers import aligned_empty, blocks_of
from restrike.data.deferred import Deferred, Scaling
from restrike.data.loading import Loader
from restrike.data.schedule import BatchRows
from restrike.data.stacking import stacked
from restrike.data.threads import in_loading_thread
from restrike.data.types import Batch, Sample

# Images with up to this many values are scaled when the batch is whole, which takes fewer calls into NumPy.
_MAX_SCALED_TOGETHER = 1 << 15


class Unfinished(NamedTuple):
    """A batch that a loading thread leaves to the consumer's, because `collate` may use the global generators."""

    finish: Callable[[], Any]


class BatchBuilder:
    """Any threads may `load` its `groups` of rows, each once. Then one of them calls `finish`."""

    def __init__(self, loader: Loader, rows: BatchRows) -> None:
        self._loader, self._rows = loader, rows
        # Plain arrays have no rows to load: they are gathered a field at a time.
        self._indices = rows.indices.tolist() if loader.arrays is None else []
        self._draws = rows.draws.tolist()
        self.num_rows = len(self._indices)
        size = 1 if loader.plan is None else loader.plan.group_size(self.num_rows // max(loader.num_threads, 1))
        self.groups = [range(row, min(row + size, self.num_rows)) for row in range(0, self.num_rows, size)]
        self._samples: dict[int, Sample] = {}
        self._images: np.ndarray | None = None
        # For each row that was written straight into `_images`, the scaling that is still to be applied.
        self._scalings: dict[int, Scaling | None] = {}
        self._lock = threading.Lock()
        self._generators = loader.planned_generators(rows) if self.num_rows else []

    def load(self, group: range) -> None:
        loader, epoch = self._loader, self._rows.epoch
        samples = {row: loader.read_sample(epoch, self._indices[row], self._draws[row]) for row in group}
        if loader.plan is not None:
            for row, image in loader.plan.images(samples, self._generators):
                try:
                    samples[row]["image"] = self._place(row, image)
                except Exception:
                    continue  # The ops run below, and the error names the one that fails.
                self._samples[row] = samples.pop(row)
        for row, sample in samples.items():
            place = partial(self._place, row)
            self._samples[row] = loader.apply_ops(sample, epoch, self._indices[row], self._draws[row], place)

    def load_all(self) -> Any:
        """Loads every row in the calling thread, and finishes."""
        for group in self.groups:
            self.load(group)
        return self.finish()

    def finish(self) -> Any:
        """The batch as a dict of arrays, or with a device stage, what its `send` returns."""
        loader, rows = self._loader, self._rows
        if loader.collator is not None:
            if in_loading_thread():
                return Unfinished(self.finish)
            samples = [self._samples.pop(row) for row in range(self.num_rows)]
            batch, scaling = loader.collator(samples, rows, loader.allocate), None
        elif loader.arrays is None:
            batch, scaling = self._stack()
        elif loader.plan is None:
            batch, scaling = loader.arrays.gather(rows.indices, loader.allocate), None
        else:
            batch = loader.arrays.gather(rows.indices, loader.allocate, temporary="image")
            # The generators are made here, to keep that work out of the consumer's thread.
            images, scaling = loader.plan.on_stack(batch["image"], loader.planned_generators(rows))
            if loader.stage is None or images.dtype != np.uint8:
                batch["image"], scaling = self._written(images, scaling), None
            else:
                batch["image"] = self._written(images, None)
        batch["index"] = index = loader.allocate(rows.indices.shape, np.dtype(np.int64))
        index[:] = rows.indices
        index[rows.counted :] = -1
        self._images = None
        return batch if loader.stage is None else loader.stage.send(batch, scaling)

    def _place(self, row: int, image: Deferred) -> np.ndarray:
        """Computes the image straight into its row of the batch, if it fits there."""
        if self._loader.collator is not None:
            return image.array()
        on_host = self._loader.stage is None
        scaled_now = on_host and math.prod(image.shape) > _MAX_SCALED_TOGETHER
        written, scaling = (image, None) if scaled_now else image.for_device()
        if self._images is None:
            with self._lock:
                if self._images is None:
                    allocate = aligned_empty if on_host and scaling is not None else self._loader.allocate
                    self._images = allocate((self.num_rows, *written.shape), written.dtype)
        slot = self._images[row]
        if (slot.shape, slot.dtype) != (written.shape, written.dtype):
            return image.array()
        written.write(slot)
        self._scalings[row] = scaling
        return slot

    def _stack(self) -> tuple[Batch, Scaling | None]:
        samples = [self._samples.pop(row) for row in range(self.num_rows)]
        in_place = len(self._scalings) == self.num_rows
        if not in_place:  # The images are not all alike, so stacking either converts them or says how they differ.
            for row, scaling in self._scalings.items():
                if scaling is not None:
                    samples[row]["image"] = scaling(samples[row]["image"])
        images = self._images if in_place else None
        batch = stacked(samples, self._name_row, self._loader.allocate, self._loader.max_boxes, images)
        scaling = self._scalings[0] if in_place else None
        if scaling is not None and self._loader.stage is None:
            batch["image"], scaling = self._written(batch["image"], scaling), None
        return batch, scaling

    def _written(self, images: np.ndarray, scaling: Scaling | None) -> np.ndarray:
        """A stack of images, scaled or copied into the batch's own memory."""
        count, height, width, *channels = images.shape
        if scaling is None:
            out = self._loader.allocate(images.shape, images.dtype)
        else:
            out = self._loader.allocate((count, math.prod(channels), height, width), np.dtype(np.float32))
        blocks = blocks_of(out)
        for block, own in zip(blocks, images.reshape(len(blocks), -1, *images.shape[1:]), strict=True):
            if scaling is None:
                block[...] = own
            else:
                scaling.write(own, block)
        return out

    def _name_row(self, row: int) -> str:
        return self._loader.name_sample(self._indices[row])
