"""Stacks samples into the arrays of a batch."""

from collections.abc import Callable, Sequence

import numpy as np

from restrike.data.buffers import Allocate
from restrike.data.types import Sample
from restrike.data.values import is_numeric

# Describes a row of the batch for an error message.
NameRow = Callable[[int], str]


def check_same_fields(samples: Sequence[Sample], name_row: NameRow) -> None:
    fields = samples[0].keys()
    for row, sample in enumerate(samples):
        if sample.keys() != fields:
            raise ValueError(
                f"Cannot batch {name_row(0)}, which has the fields {list(fields)}, with {name_row(row)}, which has "
                f"{list(sample)}. Give every sample the same fields."
            )


def stack_field(field: str, values: list[object], name_row: NameRow, allocate: Allocate) -> np.ndarray | list[object]:
    """Numbers and arrays become one array, and anything else a list."""
    shapes = [getattr(value, "shape", ()) if is_numeric(value) else None for value in values]
    for row, shape in enumerate(shapes):
        if shape != shapes[0]:
            raise ValueError(
                f"Cannot batch the field {field!r}: it is {_describe(values[0])} in {name_row(0)} and "
                f"{_describe(values[row])} in {name_row(row)}. Add an op that makes them alike, such as ops.Resize "
                "for images, or one that wraps the value in a list, which is passed on unstacked."
            )
    if shapes[0] is None:
        return values
    stacked = allocate((len(values), *shapes[0]), _common_dtype(values))
    for row, value in enumerate(values):
        try:
            stacked[row] = value
        except OverflowError as error:
            raise ValueError(
                f"Cannot batch the field {field!r}: {value} in {name_row(row)} does not fit {stacked.dtype}. "
                "Give it as a string, or as a NumPy number of a type that holds it."
            ) from error
    return stacked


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
