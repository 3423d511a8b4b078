"""The objects in an image: the formats of their boxes, and the fields that have a row for each of them."""

from collections.abc import Callable, Sequence

import numpy as np

from restrike.data.buffers import Allocate
from restrike.data.targets import KeypointSpec, specs_of
from restrike.data.types import Sample
from restrike.data.values import as_numpy

BOX_FORMATS = ("xywh", "xyxy", "normalized_xywh", "normalized_xyxy")
_PADDING = {"boxes": 0, "labels": -1, "iscrowd": 0, "masks": 0}


def to_corners(boxes: np.ndarray, box_format: str, height: int, width: int) -> np.ndarray:
    """New float64 rows of (left, top, right, bottom), in pixels."""
    corners = boxes.astype(np.float64)
    if box_format.endswith("xywh"):
        corners[:, 2:] += corners[:, :2]
    if box_format.startswith("normalized"):
        corners *= (width, height, width, height)
    return corners


def from_corners(corners: np.ndarray, box_format: str, height: int, width: int) -> np.ndarray:
    boxes = corners / ((width, height, width, height) if box_format.startswith("normalized") else 1)
    if box_format.endswith("xywh"):
        boxes[:, 2:] -= boxes[:, :2]
    return boxes.astype(np.float32)


def object_fields(sample: Sample) -> dict[str, np.ndarray]:
    """`boxes`, and those of `labels`, `iscrowd`, `masks` and keypoints per box that the sample has, all one length."""
    keypoints = [spec.field for spec in specs_of(sample) if isinstance(spec, KeypointSpec) and spec.per_box]
    fields = {field: np.asarray(as_numpy(sample[field])) for field in (*_PADDING, *keypoints) if field in sample}
    if fields["boxes"].shape == (0,):
        fields["boxes"] = fields["boxes"].reshape(0, 4)
    if fields["boxes"].shape[1:] != (4,):
        raise ValueError(f"'boxes' has shape {fields['boxes'].shape}. Give [objects, 4].")
    for field, values in fields.items():
        if values.shape[:1] != fields["boxes"].shape[:1]:
            raise ValueError(
                f"there are {len(fields['boxes'])} boxes, and {field!r} has shape {values.shape}. "
                f"An op that adds or drops an object must do so in all of {list(fields)}."
            )
    return fields


def pad_objects(
    objects: Sequence[dict[str, np.ndarray]], max_boxes: int | None, name_row: Callable[[int], str], allocate: Allocate
) -> dict[str, np.ndarray]:
    """Stacks the `object_fields` of each row, padded to one length, and adds `num_boxes`."""
    counts = allocate((len(objects),), np.dtype(np.int64))
    counts[:] = [len(fields["boxes"]) for fields in objects]
    fullest = int(counts.argmax())
    # At least one, since reductions such as `max` fail on an empty axis.
    length = max_boxes or max(int(counts[fullest]), 1)
    if counts[fullest] > length:
        raise ValueError(
            f"The ops left {counts[fullest]} boxes in {name_row(fullest)}, and max_boxes={length}. Raise max_boxes."
        )
    batch = {}
    for field, like in objects[fullest].items():
        # Unsigned labels could not hold their padding.
        dtype = {"boxes": np.dtype(np.float32), "labels": np.result_type(like.dtype, np.int8)}.get(field, like.dtype)
        batch[field] = padded = allocate((len(objects), length, *like.shape[1:]), dtype)
        for row, fields in enumerate(objects):
            values = fields[field]
            if len(values):
                if values.shape[1:] != like.shape[1:]:
                    raise ValueError(
                        f"Cannot batch the field {field!r}: it has shape {like.shape} in {name_row(fullest)} and "
                        f"{values.shape} in {name_row(row)}. Add an op that makes them alike, such as ops.Resize."
                    )
                padded[row, : len(values)] = values
            padded[row, len(values) :] = _PADDING.get(field, 0)
    return {**batch, "num_boxes": counts}
