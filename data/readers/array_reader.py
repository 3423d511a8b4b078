"""Samples that are the rows of arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from restrike.data.buffers import Allocate, RowBlocks, aligned_empty
from restrike.data.fingerprint import Fingerprint, array_fingerprint
from restrike.data.types import Batch, Sample
from restrike.data.values import as_numpy, is_numeric, is_tensor


def arrays(**fields: Any) -> "ArrayReader":
    """Reads row `i` of every field as sample `i`. Arrays, memory maps and CPU tensors are not copied.

    >>> reader = arrays(x=np.zeros((5, 3)), y=np.arange(5))
    >>> len(reader), reader[4]["x"].shape
    (5, (3,))

    Args:
        **fields: An array, a CPU tensor or a list for each field, all of one length. The name `index` is taken.
    """
    return ArrayReader(fields)


class ArrayReader:
    def __init__(self, fields: Mapping[str, object]) -> None:
        if not fields:
            raise ValueError("readers.arrays got no fields. Name at least one: readers.arrays(x=..., y=...).")
        if "index" in fields:
            raise ValueError("Every batch gets a field 'index', each row's place in the reader. Rename yours.")
        self._fields = {name: _as_rows(name, value) for name, value in fields.items()}
        lengths = {name: len(array) for name, array in self._fields.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"The fields differ in length: {lengths}. Give each of them one row for every sample.")
        self._size = max(lengths.values())
        self.numeric = all(is_numeric(array) for array in self._fields.values())
        self.in_memory = not any(isinstance(value, np.memmap) for value in fields.values())
        self.row_bytes = sum(array[:1].nbytes for array in self._fields.values())

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> Sample:
        return {
            name: array[index].tolist() if array.dtype.kind in "SU" else array[index]
            for name, array in self._fields.items()
        }

    def gather(self, indices: np.ndarray, allocate: Allocate, temporary: str | None = None) -> Batch:
        """A whole batch of numeric fields, with one NumPy call for each. The `temporary` one gets ordinary memory."""
        batch = {}
        for name, array in self._fields.items():
            empty = aligned_empty if name == temporary else allocate
            batch[name] = rows = empty((len(indices), *array.shape[1:]), array.dtype.newbyteorder("="))
            if isinstance(rows, RowBlocks):
                for block, own in zip(rows.blocks, indices.reshape(len(rows.blocks), -1), strict=True):
                    _take(array, own, block)
            else:
                _take(array, indices, rows)
        return batch

    def fingerprint(self) -> Fingerprint:
        return array_fingerprint(self._fields)


def _take(array: np.ndarray, indices: np.ndarray, out: np.ndarray) -> None:
    if array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative:
        array.take(indices, axis=0, out=out, mode="clip")  # The default mode writes through a buffer.
    else:
        out[...] = array[indices]  # `take` would first copy the entire array.


def _as_rows(name: str, value: object) -> np.ndarray:
    try:
        array = np.asarray(as_numpy(value))
    except (TypeError, ValueError) as error:
        cure = (
            "Pass a dense CPU tensor of a type that NumPy has, such as tensor.float().cpu()."
            if is_tensor(value)
            else "Pad its rows to one shape, or use readers.dataset."
        )
        raise ValueError(f"The field {name!r} cannot be made an array ({error}). {cure}") from error
    if array.ndim == 0:
        raise ValueError(f"The field {name!r} is a single {type(value).__name__}. Pass an array with a row per sample.")
    # As in the samples of any other reader, Python's floats become float32.
    if isinstance(value, list | tuple) and array.dtype == np.float64 and not _holds_numpy_values(value):
        return array.astype(np.float32)
    return array


def _holds_numpy_values(value: object) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return hasattr(value, "dtype")
