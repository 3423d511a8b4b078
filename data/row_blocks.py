"""A batch's field in several pieces of memory, so that each device's rows start at an aligned address."""

import math
from typing import Any

import numpy as np

from restrike.data.buffers import ALIGNMENT, Allocate


class RowBlocks:
    """Equal blocks of rows, which stand in for one array while a batch is written a row at a time."""

    def __init__(self, blocks: list[np.ndarray]) -> None:
        self._blocks, self._rows = blocks, len(blocks[0])
        self.shape = (self._rows * len(blocks), *blocks[0].shape[1:])
        self.dtype = blocks[0].dtype

    def __getitem__(self, rows: int | slice) -> np.ndarray:
        """One row or a run of rows: a view, unless the run crosses blocks."""
        if not isinstance(rows, slice):
            return self._blocks[rows // self._rows][rows % self._rows]
        start, stop, _ = rows.indices(self.shape[0])
        if start % self._rows == 0 and stop - start == self._rows:
            return self._blocks[start // self._rows]
        return np.concatenate(self._blocks)[rows]

    def __setitem__(self, where: int | tuple[Any, ...], value: Any) -> None:
        row, *within = where if isinstance(where, tuple) else (where,)
        self._blocks[row // self._rows][(row % self._rows, *within)] = value


def needs_blocks(shape: tuple[int, ...], dtype: np.dtype, count: int) -> bool:
    """Whether cutting one array into `count` equal runs of rows would leave some of them unaligned."""
    if count == 1 or shape[0] % count:
        return False
    # Indices and counts are not written a row at a time. JAX narrows them to int32, which is a copy anyway.
    if len(shape) == 1 and dtype == np.int64:
        return False
    return math.prod(shape) * dtype.itemsize // count % ALIGNMENT != 0


def allocate_in_blocks(allocate: Allocate, count: int, shape: tuple[int, ...], dtype: np.dtype) -> Any:
    if not needs_blocks(shape, dtype, count):
        return allocate(shape, dtype)
    return RowBlocks([allocate((shape[0] // count, *shape[1:]), dtype) for _ in range(count)])
