"""Stacks samples into a batch, field by field."""

from collections.abc import Callable, Sequence

import numpy as np

from restrike.data.boxes import object_fields, pad_objects
from restrike.data.buffers import Allocate, aligned_empty
from restrike.data.targets import HIDDEN_FIELDS
from restrike.data.types import Batch, Sample
from restrike.data.values import as_numpy, is_numeric

NameRow = Callable[[int], str]


def stack(samples: Sequence[Sample], *, max_boxes: int | None = None) -> Batch:
    """What a pipeline does without a `collate`: numbers and arrays become one array, and anything else a list.

    >>> stack([{"x": 1, "name": "a"}, {"x": 2, "name": "b"}])
    {'x': array([1, 2]), 'name': ['a', 'b']}

    Args:
        samples: Dicts with the same fields, such as a `collate` is given.
        max_boxes: The length that boxes are padded to. By default, that of the fullest sample.
    """
    if not samples:
        raise ValueError("samples is empty. Pass at least one.")
    arrays = [{field: as_numpy(value) for field, value in sample.items()} for sample in samples]
    return stacked(arrays, "row {}".format, aligned_empty, max_boxes)


def stacked(
    samples: list[Sample],
    name_row: NameRow,
    allocate: Allocate,
    max_boxes: int | None,
    images: np.ndarray | None = None,
) -> Batch:
    """`images` is the field `image`, if that is stacked already."""
    fields, objects = samples[0].keys(), []
    for row, sample in enumerate(samples):
        if sample.keys() != fields:
            raise ValueError(
                f"Cannot batch {name_row(0)}, which has the fields {list(fields)}, with "
                f"{name_row(row)}, which has {list(sample)}. Give every sample the same fields."
            )
    for row, sample in enumerate(samples if "boxes" in fields and "box_format" in fields else ()):
        try:
            objects.append(object_fields(sample))
        except ValueError as error:
            raise ValueError(f"Cannot batch {name_row(row)}: {error}") from error
    batch = {
        field: images if images is not None and field == "image" else _stack_field(field, samples, name_row, allocate)
        for field in fields
        if field not in HIDDEN_FIELDS and not (objects and field in objects[0])
    }
    return {**batch, **pad_objects(objects, max_boxes, name_row, allocate)} if objects else batch


def _stack_field(field: str, samples: list[Sample], name_row: NameRow, allocate: Allocate) -> np.ndarray | list[object]:
    values = [sample[field] for sample in samples]
    shapes = [getattr(value, "shape", ()) if is_numeric(value) else None for value in values]
    for row, shape in enumerate(shapes):
        if shape != shapes[0]:
            raise ValueError(
                f"Cannot batch the field {field!r}: it is {_describe(values[0])} in {name_row(0)} and "
                f"{_describe(values[row])} in {name_row(row)}. Add an op that makes them alike, such as "
                "ops.Resize for images, or one that wraps the value in a list, which is passed on unstacked. "
                "Or pad them in Pipeline(collate=...)."
            )
    if shapes[0] is None:
        return values
    out = allocate((len(values), *shapes[0]), _common_dtype(values))
    for row, value in enumerate(values):
        try:
            out[row] = value
        except OverflowError as error:
            raise ValueError(
                f"Cannot batch the field {field!r}: {value} in {name_row(row)} does not fit {out.dtype}. "
                "Give it as a string, or as a NumPy number of a type that holds it."
            ) from error
    return out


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
