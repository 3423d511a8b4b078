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


_DECODER = msgspec.json.Decoder(list[list[float] | float] | dict[str, object] | str | None, strict=False)
# Fewer numbers enclose nothing, and pycocotools would take four for a box.
_MIN_POLYGON_NUMBERS = 6


def mask_of(segmentation: bytes | msgspec.Raw, height: int, width: int) -> np.ndarray:
    """uint8 [height, width], 1 on the object and 0 elsewhere. All 0 if the JSON `segmentation` is null or empty."""
    runs = _run_lengths(segmentation, height, width)
    return np.zeros((height, width), np.uint8) if runs is None else coco_mask.decode(runs)


def box_of(segmentation: bytes | msgspec.Raw, height: int, width: int) -> tuple[float, ...] | None:
    runs = _run_lengths(segmentation, height, width)
    return None if runs is None else tuple(coco_mask.toBbox(runs).tolist())


def _run_lengths(segmentation: bytes | msgspec.Raw, height: int, width: int) -> Any:
    try:
        parsed = _DECODER.decode(segmentation)
        if not parsed or (isinstance(parsed, dict) and not parsed.get("counts", True)):
            return None
        runs = None if isinstance(parsed, list) else msgspec.convert(parsed, _RunLengths, strict=False)
    except msgspec.DecodeError as error:
        raise ValueError(str(error)) from error
    if runs is None:
        polygons = _polygons(parsed)
        return coco_mask.merge(coco_mask.frPyObjects(polygons, height, width)) if polygons else None
    if runs.size != (height, width):
        raise ValueError(f"its size is {list(runs.size)}, and the image's height and width are {[height, width]}")
    lengths = _decompress(runs.counts) if isinstance(runs.counts, str) else runs.counts
    # pycocotools would leave the pixels after the last run uninitialised.
    if np.min(lengths) < 0 or np.sum(lengths) != height * width:
        raise ValueError("its run lengths do not cover the image")
    encoded: Any = {"size": [height, width], "counts": runs.counts}
    return encoded if isinstance(runs.counts, str) else coco_mask.frPyObjects(encoded, height, width)


def _polygons(parts: list[Any]) -> list[list[float]]:
    nested = {isinstance(part, list) for part in parts}
    outlines = parts if True in nested else [parts]
    # A list of points would otherwise pass for polygons that enclose nothing, and give an empty mask.
    if len(nested) > 1 or (len(outlines) > 2 and all(len(outline) == 2 for outline in outlines)):
        raise ValueError("it is not a list of polygons, each written as [x1, y1, x2, y2, ...]")
    return [outline for outline in outlines if len(outline) >= _MIN_POLYGON_NUMBERS]


def _decompress(counts: str) -> np.ndarray:
    """The run lengths in a compressed `counts`, which pycocotools does not expose.

    A number is a series of 5-bit digits, lowest first. A sixth bit says that more follow, and the last is signed.
    """
    characters = np.frombuffer(counts.encode(), np.uint8).astype(np.int64) - ord("0")
    last = characters < 32
    if not last[-1] or characters.min() < 0 or characters.max() > 63:
        raise ValueError("its run lengths do not cover the image")
    starts = np.flatnonzero(np.roll(last, 1))
    places = np.arange(len(last)) - starts[last.cumsum() - last]
    digits = characters % 32 - 32 * (last & (characters >= 16))
    lengths = np.add.reduceat(digits << 5 * places, starts)
    for first in (1, 2):  # From the fourth on, a number is the change from the one two before it.
        lengths[first::2] = lengths[first::2].cumsum()
    return lengths
