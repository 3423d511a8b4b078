"""Turns a COCO `segmentation` into a mask, through pycocotools."""

from typing import Any

import msgspec
import numpy as np

try:
    from pycocotools import mask as coco_mask
except ImportError as error:
    raise ImportError(
        "COCO masks, and boxes that must be worked out from them, need pycocotools. Install Restrike's `coco` extra."
    ) from error


class _RunLengths(msgspec.Struct):
    size: tuple[int, int]
    counts: str | list[int]


_DECODER = msgspec.json.Decoder(list[list[float] | float] | dict[str, Any] | str | None, strict=False)
# Fewer numbers enclose nothing, and pycocotools would take four for a box.
_LEAST_POLYGON_NUMBERS = 6


def mask_of(segmentation: Any, height: int, width: int) -> np.ndarray:
    """uint8 [height, width], 1 on the object and 0 elsewhere. All 0 if the JSON `segmentation` is null or empty."""
    runs = _run_lengths(segmentation, height, width)
    if runs is None:
        return np.zeros((height, width), np.uint8)
    mask = coco_mask.decode(runs)
    # pycocotools leaves the memory after the last run as it found it.
    if np.count_nonzero(mask) != coco_mask.area(runs):
        raise ValueError("its run lengths do not cover the image")
    return mask


def box_of(segmentation: Any, height: int, width: int) -> tuple[float, ...] | None:
    runs = _run_lengths(segmentation, height, width)
    return None if runs is None else tuple(coco_mask.toBbox(runs).tolist())


def _run_lengths(segmentation: Any, height: int, width: int) -> Any:
    try:
        parsed = _DECODER.decode(segmentation)
        if not parsed:
            return None
        runs = None if isinstance(parsed, list) else msgspec.convert(parsed, _RunLengths, strict=False)
    except msgspec.DecodeError as error:
        raise ValueError(str(error)) from error
    if runs is None:
        outlines = parsed if all(isinstance(part, list) for part in parsed) else [parsed]
        polygons = [outline for outline in outlines if len(outline) >= _LEAST_POLYGON_NUMBERS]
        return coco_mask.merge(coco_mask.frPyObjects(polygons, height, width)) if polygons else None
    if runs.size != (height, width):
        raise ValueError(f"its size is {list(runs.size)}, and the image's height and width are {[height, width]}")
    if not runs.counts:
        return None
    encoded: Any = {"size": [height, width], "counts": runs.counts}
    if isinstance(runs.counts, str):
        return encoded
    if min(runs.counts) < 0 or sum(runs.counts) != height * width:
        raise ValueError("its run lengths do not cover the image")
    return coco_mask.frPyObjects(encoded, height, width)
