"""Parses and checks a COCO annotation file, and turns its lists into columns."""

import array
import codecs
import itertools
import mmap
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from restrike.data.readers.image_files import abbreviate, normalize_path

_MAX_TABLE_ROWS = 1 << 23
_OUTSIDE = re.compile(r"/|[A-Za-z]:/|\.\.(/|$)")

Id = int | str
# Given as a number by COCO, and as a bool or null by some tools.
Flag = int | bool | None


class Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str
    height: float | None = None
    width: float | None = None


class Annotation(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: tuple[float, ...] | None = None
    iscrowd: Flag = 0
    # Most of the file. It stays unparsed, as a view of the file's bytes, until its mask is wanted.
    segmentation: msgspec.Raw = msgspec.Raw(b"null")


class Category(msgspec.Struct):
    id: Id
    name: object = None


class Document(msgspec.Struct):
    images: list[Image]
    annotations: list[Annotation] | None = None
    categories: list[Category] | None = None


def parse(path: Path) -> Document:
    with open(path, "rb") as file:
        # Mapping the file avoids copying hundreds of megabytes, but an empty file cannot be mapped.
        content = memoryview(
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else file.read()
        )
    if content[:3] == codecs.BOM_UTF8:
        content = content[3:]
    try:
        # Not strict, so that numbers in quotes and whole floats are accepted.
        return msgspec.json.decode(content, type=Document, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(
            f"{path} is not in COCO's format for objects: {error}. Correct that entry, or pass an instances file."
        ) from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} cannot be read: {error}. Save it whole, as JSON in UTF-8 with no NaN.") from error


def image_paths(images: Sequence[Image], root: Path, source: Path) -> list[str]:
    paths = [normalize_path(root, image.file_name) for image in images]
    if outside := [repr(image.file_name) for image, path in zip(images, paths, strict=True) if _OUTSIDE.match(path)]:
        raise ValueError(
            f"In {source}, a file_name leads outside the root {root}: {abbreviate(outside)}. "
            "Make each file_name relative to the root."
        )
    return paths


def positions_by_id(ids: Sequence[Id], kind: str, source: Path) -> dict[Id, int]:
    positions = dict(zip(ids, itertools.count()))
    if len(positions) < len(ids):
        repeated = [repr(value) for value, count in Counter(ids).items() if count > 1]
        raise ValueError(f"In {source}, more than one {kind} has the id {abbreviate(repeated)}. Give each its own id.")
    return positions


def look_up(annotations: Sequence[Annotation], field: str, known: Mapping[Id, int], source: Path) -> np.ndarray:
    """What `known` holds for each annotation's `image_id` or `category_id`."""
    values = list(map(attrgetter(field), annotations))
    try:
        if all(type(key) is int and 0 <= key < _MAX_TABLE_ROWS for key in known):
            return _from_table(values, known)
        return np.fromiter(map(known.__getitem__, values), np.int64, len(values))
    except (LookupError, OverflowError, TypeError):
        dangling = [place for place, annotation in enumerate(annotations) if getattr(annotation, field) not in known]
        kind = field.removesuffix("_id")
        wanted, cure = values[dangling[0]], f"Add the {kind}, or remove them."
        if lookalikes := [key for key in known if str(key) == str(wanted)]:
            cure = f"One has the id {lookalikes[0]!r}. Write ids alike: all in quotes, or all without."
        raise ValueError(
            f"In {source}, annotations[{dangling[0]}] has {field} {wanted!r}, and "
            f"no {kind} has that id ({len(dangling)} such annotations in all). {cure}"
        ) from None


def _from_table(values: list[Any], known: Mapping[Any, int]) -> np.ndarray:
    """Several times quicker than a large dict, which misses the CPU's cache for every value."""
    keys = np.frombuffer(array.array("q", values), np.int64)  # Unlike NumPy, it refuses the string "1".
    table = np.full(max(known, default=0) + 1, -1, np.int64)
    table[list(known)] = list(known.values())
    found = table[keys]
    if (keys < 0).any() or (found < 0).any():
        raise LookupError
    return found


def category_names(document: Document, source: Path) -> dict[Id, str]:
    """In sorted order of id. A file that lists no categories has those that its annotations use."""
    names: dict[Id, str] = {}
    for category in document.categories or ():
        name = str(category.id if category.name is None else category.name)
        if names.setdefault(category.id, name) != name:
            raise ValueError(
                f"In {source}, the categories {names[category.id]!r} and {name!r} share the id {category.id!r}. "
                "Give each its own id."
            )
    names = names or {annotation.category_id: str(annotation.category_id) for annotation in document.annotations or ()}
    return dict(sorted(names.items(), key=lambda item: (isinstance(item[0], str), item[0])))


def image_sizes(images: Sequence[Image], paths: Sequence[str], wanted: np.ndarray, root: Path) -> np.ndarray:
    """Rows of (height, width). Where the file gives none, a `wanted` image is opened to find out."""
    sizes = np.array([[image.height or 0 for image in images], [image.width or 0 for image in images]]).T
    sizes = np.ascontiguousarray(sizes, np.int64)
    for position in np.flatnonzero(wanted & (sizes <= 0).any(axis=1)).tolist():
        from restrike.data.images.decoding import open_image

        try:
            sizes[position] = open_image((root / paths[position]).read_bytes()).shape[:2]
        except ValueError as error:
            raise ValueError(f"Cannot find the size of {os.path.join(root, paths[position])}: {error}") from error
    return sizes


def read_boxes(annotations: Sequence[Annotation], sizes: np.ndarray, wanted: np.ndarray, source: Path) -> np.ndarray:
    """Rows of xywh: each `bbox`, or else the segmentation's bounds. `sizes` has each annotation's image size."""
    boxes = list(map(attrgetter("bbox"), annotations))
    if not all(boxes) or set(map(len, boxes)) != {4}:
        for place, box in enumerate(boxes):
            if box is None or len(box) != 4:
                where = f"In {source}, annotations[{place}]"
                boxes[place] = _box_of(annotations[place], sizes[place], where) if wanted[place] else (0, 0, 0, 0)
    table = np.fromiter(itertools.chain.from_iterable(boxes), np.float64, 4 * len(boxes)).reshape(-1, 4)
    if not np.isfinite(table).all():
        place = int(np.isfinite(table).all(axis=1).argmin())
        raise ValueError(f"In {source}, annotations[{place}] has the bbox {list(boxes[place])}. Give finite numbers.")
    return table


def _box_of(annotation: Annotation, size: np.ndarray, where: str) -> tuple[float, ...]:
    cure = "Give it a bbox of [x, y, width, height], or remove it."
    if annotation.bbox:
        raise ValueError(f"{where} has the bbox {list(annotation.bbox)}. {cure}")
    from restrike.data.readers.coco_masks import box_of

    try:
        box = box_of(annotation.segmentation, *size.tolist())
    except ValueError as error:
        raise ValueError(f"{where} has no bbox, and its segmentation is faulty: {error}. {cure}") from error
    if box is None:
        raise ValueError(f"{where} has neither a bbox nor a segmentation. {cure}")
    return box


def clip_boxes(boxes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Clips xywh `boxes` in place. Those within their image keep their exact values."""
    x, y, width, height = boxes.T
    outside = (x < 0) | (y < 0) | (width < 0) | (height < 0) | (x + width > sizes[:, 1]) | (y + height > sizes[:, 0])
    start = boxes[outside, :2]
    # A box that was drawn from right to left has a negative width in some tools.
    low, high = np.clip(np.sort([start, start + boxes[outside, 2:]], axis=0), 0, sizes[outside, ::-1])
    boxes[outside] = np.hstack([low, high - low])
    return boxes
