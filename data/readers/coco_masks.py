"""Turns a COCO `segmentation` into a mask, through pycocotools."""

from typing import TypedDict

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


class EncodedMask(TypedDict):
    size: list[int]
    counts: str | bytes | list[int]


_DECODER = msgspec.json.Decoder(list[list[float] | float] | dict[str, object] | str | None, strict=False)
# Fewer numbers enclose nothing, and pycocotools would take four for a box.
_MIN_POLYGON_NUMBERS = 6
# pycocotools takes memory in proportion to a polygon's outline, and crashes on one that is not finite.
_MAX_COORDINATE = 1e6
_MIN_BOX_SIDE = 2


def mask_of(segmentation: bytes, height: int, width: int, box: np.ndarray) -> np.ndarray:
    """uint8 [height, width], 1 on the object and 0 elsewhere. All 0 if the JSON `segmentation` is null or empty."""
    runs = run_lengths(segmentation, height, width, box)
    return np.zeros((height, width), np.uint8) if runs is None else coco_mask.decode(runs)


def box_of(segmentation: bytes, height: int, width: int) -> tuple[float, ...] | None:
    runs = run_lengths(segmentation, height, width, None)
    return None if runs is None else tuple(coco_mask.toBbox(runs).tolist())


def run_lengths(segmentation: bytes, height: int, width: int, box: np.ndarray | None) -> EncodedMask | None:
    """In pycocotools' form, or None if there is no segmentation. `box` is the object's clipped xywh, if it has one."""
    try:
        parsed = _DECODER.decode(segmentation)
        if _is_absent(parsed):
            return None
        runs = None if isinstance(parsed, list) else msgspec.convert(parsed, _RunLengths, strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ValueError(str(error)) from error
    if runs is None:
        polygons = _polygons(parsed)
        merged = coco_mask.merge(coco_mask.frPyObjects(polygons, height, width))
        # COCO itself has objects that are too small to cover a pixel.
        if not coco_mask.area(merged) and (box is None or box[2:].min() >= _MIN_BOX_SIDE):
            _check_is_a_sliver(polygons, height, width)
        return merged
    if not runs.counts:
        raise ValueError("its run lengths do not cover the image")
    if runs.size != (height, width):
        raise ValueError(f"its size is {list(runs.size)}, and the image's height and width are {[height, width]}")
    lengths = _decompress(runs.counts) if isinstance(runs.counts, str) else runs.counts
    # pycocotools would leave the pixels after the last run uninitialised.
    if np.min(lengths) < 0 or np.max(lengths) > height * width or np.sum(lengths) != height * width:
        raise ValueError("its run lengths do not cover the image")
    encoded: EncodedMask = {"size": [height, width], "counts": runs.counts}
    return encoded if isinstance(runs.counts, str) else coco_mask.frPyObjects(encoded, height, width)


def _is_absent(parsed: object) -> bool:
    """The ways in which labelling tools write that an object has only a box."""
    if isinstance(parsed, dict):
        no_runs, no_size = parsed.get("counts") in (None, "", []), parsed.get("size") in (None, [], [0, 0])
        return no_runs and no_size and parsed.keys() <= {"counts", "size"}
    return not parsed or (isinstance(parsed, list) and all(part == [] for part in parsed))


def _polygons(parts: list[list[float] | float]) -> list[list[float]]:
    numbers = [part for part in parts if not isinstance(part, list)]
    outlines = [part for part in parts if isinstance(part, list)] or [numbers]
    # A list of points would otherwise pass for polygons that enclose nothing, and give an empty mask.
    if 0 < len(numbers) < len(parts) or (len(outlines) > 2 and all(len(outline) == 2 for outline in outlines)):
        raise ValueError("it is not a list of polygons, each written as [x1, y1, x2, y2, ...]")
    for outline in outlines:
        if len(outline) % 2:
            raise ValueError(f"a polygon has {len(outline)} numbers, which are not pairs of x and y")
        if not sum(map(abs, outline)) <= _MAX_COORDINATE and not np.abs(outline).max() <= _MAX_COORDINATE:
            raise ValueError("a polygon has a point that is not finite, or is very far outside the image")
    if not (polygons := [outline for outline in outlines if len(outline) >= _MIN_POLYGON_NUMBERS]):
        raise ValueError("none of its polygons has three points")
    return polygons


def _check_is_a_sliver(polygons: list[list[float]], height: int, width: int) -> None:
    """For polygons that cover no pixel. That is no fault if they pass between the pixels' centres."""
    outlines = [np.reshape(polygon, (-1, 2)) for polygon in polygons]
    if all(0 <= points.min() <= points.max() <= 1 for points in outlines):
        raise ValueError("its points run from 0 to 1, and COCO's are in pixels")
    inside = [points.clip(0, (width, height)) for points in outlines]
    if all(np.linalg.matrix_rank(points - points[0], 1e-6) < 2 for points in inside):
        raise ValueError("its polygons enclose no part of the image")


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
