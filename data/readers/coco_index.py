"""A COCO file as columns that depend on nothing but the file, so that they can be saved for the next opening."""

import itertools
import os
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path

import msgspec
import numpy as np

from restrike.data.readers import coco_keypoints, coco_tables
from restrike.data.saved_index import Arrays, file_stamp, pack_json, saved_index
from restrike.data.types import PathLike

# Raise it with any change to what `_columns` returns.
_VERSION = 1
# A smaller file is parsed in a few hundredths of a second.
_MIN_SAVED_BYTES = 8 << 20


def open_index(source: Path, *, masks: bool, keypoints: bool, index_dir: PathLike | None) -> Arrays:
    if index_dir is None and source.stat().st_size < _MIN_SAVED_BYTES:
        return _columns(source, masks, keypoints)
    kind = f"coco{_VERSION}{'-masks' * masks}{'-keypoints' * keypoints}"
    stamp = file_stamp(source)
    return saved_index(kind, os.path.realpath(source), stamp, lambda: _columns(source, masks, keypoints), index_dir)


def _columns(source: Path, masks: bool, keypoints: bool) -> Arrays:
    """Objects are ordered by image, and within an image as in the file. `places` has their places in the file.

    One that has no image or no category is faulty, and has the category -1. Without an image it is put with the first.
    """
    document, unread = coco_tables.parse(source, keypoints)
    images, annotations = document.images, document.annotations or []
    if not images:
        raise ValueError(f"{source} lists no images. Pass a file that has at least one.")
    names, ids = coco_tables.category_names(document, unread, source), [image.id for image in images]
    owners, no_image = coco_tables.look_up(annotations, "image_id", coco_tables.positions_by_id(ids, "image", source))
    categories, no_category = coco_tables.look_up(annotations, "category_id", dict(zip(names, itertools.count())))
    strays = {**no_category, **no_image, **unread}
    owners[list(no_image)], categories[list(strays)] = 0, -1
    # The keys are unique, so the quicker unstable sort will do.
    places = np.sort(owners * len(owners) + np.arange(len(owners))) % max(len(owners), 1)
    boxes, boxless, faults = _boxes(annotations)
    sizes = np.array([[image.height or 0 for image in images], [image.width or 0 for image in images]]).T
    # Segmentations are most of a file, so without masks only those that stand in for a box are kept.
    wanted = np.ones(len(places), bool) if masks else boxless[places]
    texts = [annotations[place].segmentation for place in places[wanted].tolist()]
    lengths = np.zeros(len(places) + 1 if texts else 1, np.int64)
    lengths[1:][wanted[: len(lengths) - 1]] = list(map(len, texts))
    columns = {
        "image_ids": pack_json(ids),
        "file_names": pack_json(coco_tables.file_names(images, source)),
        "named_by_url": np.flatnonzero([image.file_name is None for image in images]),
        "sizes": np.ascontiguousarray(np.where(np.isfinite(sizes), sizes, 0), np.int64),
        "counts": np.bincount(owners, minlength=len(images)),
        "category_names": pack_json(list(names.items())),
        "annotation_ids": np.frombuffer(msgspec.json.encode(list(map(attrgetter("id"), annotations))), np.uint8),
        "places": places.astype(np.int32),
        "categories": categories.astype(np.int32)[places],
        "crowds": np.array([annotation.iscrowd for annotation in annotations], bool)[places],
        "boxes": boxes.take(places, axis=0),
        "boxless": np.flatnonzero(boxless[places]),
        "segmentation_starts": lengths.cumsum(),
        "segmentations": np.frombuffer(b"".join(texts), np.uint8),
    }
    if keypoints:
        point_names, points, point_faults = coco_keypoints.table(document, strays, source)
        columns.update(keypoint_names=pack_json(point_names), keypoints=points[places])
        faults = {**point_faults, **faults}
    faults.update(strays)
    rows = np.flatnonzero(np.isin(places, list(faults))).tolist() if faults else []
    return {**columns, "faults": pack_json([(row, faults[places[row]]) for row in rows])}


def _boxes(annotations: Sequence[coco_tables.Annotation]) -> tuple[np.ndarray, np.ndarray, dict[int, str]]:
    """Rows of xywh, which of them are missing, and what is wrong with each faulty one. Both of those are 0."""
    boxes = list(map(attrgetter("bbox"), annotations))
    boxless = np.zeros(len(boxes), bool)
    if not all(boxes) or set(map(len, boxes)) != {4}:
        boxless[:] = [not box for box in boxes]
        boxes = [(0,) * 4 if not box else box if len(box) == 4 else (np.nan,) * 4 for box in boxes]
    table = np.fromiter(itertools.chain.from_iterable(boxes), np.float64, 4 * len(boxes)).reshape(-1, 4)
    faulty = [] if np.isfinite(table).all() else np.flatnonzero(~np.isfinite(table).all(axis=1)).tolist()
    table[faulty] = 0
    fault = "has the bbox {}, which is not four finite numbers"
    return table, boxless, {place: fault.format(list(annotations[place].bbox or ())) for place in faulty}
