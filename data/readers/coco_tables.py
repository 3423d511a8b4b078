"""Parses and checks a COCO annotation file, and turns its lists into columns."""

import array
import codecs
import contextlib
import itertools
import mmap
import os
import re
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from operator import attrgetter
from pathlib import Path

import msgspec
import numpy as np

from restrike.data.readers.image_files import abbreviate, normalize_path

_MAX_TABLE_ROWS = 1 << 23
_NON_NUMBER = re.compile(rb"-Infinity|Infinity|NaN")
_OUTSIDE = re.compile(r"/|[A-Za-z]:/|\.\.(/|$)")
# Label Studio writes an image's place on its server, where it made the name unique, and exports it to images/.
_UPLOADED = re.compile(r".*/upload/(?:\d+/)?([^/]+)")

Id = int | str
# Given as a number by COCO, and as a bool or null by some tools.
Flag = int | bool | None


class Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str | None = None
    coco_url: object = None
    height: float | None = None
    width: float | None = None


class Annotation(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    id: object = None
    # JavaScript writes null for a number that is not finite.
    bbox: tuple[float | None, ...] | None = None
    iscrowd: Flag = 0
    # Most of the file. It stays unparsed, as a view of the file's bytes, until its mask is wanted.
    segmentation: msgspec.Raw = msgspec.Raw(b"null")


class AnnotationWithKeypoints(Annotation, gc=False):
    keypoints: tuple[float | None, ...] | None = None


class Category(msgspec.Struct):
    id: Id | None
    name: object = None
    keypoints: object = None


class Document(msgspec.Struct):
    images: list[Image]
    annotations: list[Annotation] | None = None
    categories: list[Category] | None = None


class DocumentWithKeypoints(Document):
    annotations: list[AnnotationWithKeypoints] | None = None  # type: ignore[assignment]


class _UnparsedDocument(msgspec.Struct):
    images: list[Image]
    annotations: list[msgspec.Raw] | None = None
    categories: list[Category] | None = None


def parse(path: Path, keypoints: bool) -> tuple[Document, dict[int, str]]:
    """Also says, by their places, why some annotations cannot be read. Each of those keeps only its id."""
    with open(path, "rb") as file:
        # Mapping the file avoids copying hundreds of megabytes, but an empty file cannot be mapped.
        content = memoryview(
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else file.read()
        )
    if content[:3] == codecs.BOM_UTF8:
        content = content[3:]
    try:
        try:
            # Not strict, so that numbers in quotes and whole floats are accepted.
            return msgspec.json.decode(content, type=DocumentWithKeypoints if keypoints else Document, strict=False), {}
        except msgspec.DecodeError:
            return _parse_one_by_one(_with_non_numbers_quoted(bytes(content)), keypoints)
    except msgspec.ValidationError as error:
        raise ValueError(
            f"{path} is not in COCO's format for objects: {error}. Correct that entry, or pass an instances file."
        ) from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} cannot be read: {error}. Save it whole, as JSON in UTF-8.") from error


def _parse_one_by_one(content: bytes, keypoints: bool) -> tuple[Document, dict[int, str]]:
    unparsed = msgspec.json.decode(content, type=_UnparsedDocument, strict=False)
    decoder = msgspec.json.Decoder(AnnotationWithKeypoints if keypoints else Annotation, strict=False)
    annotations: list[Annotation] = []
    faults, without_category = {}, 0
    for place, text in enumerate(unparsed.annotations or ()):
        try:
            annotations.append(decoder.decode(text))
        except msgspec.ValidationError as error:
            fields = loose if isinstance(loose := msgspec.json.decode(text), dict) else {}
            annotations.append(Annotation(image_id="", category_id="", id=fields.get("id")))
            faults[place] = f"cannot be read: {error}".replace("`$", f"`$.annotations[{place}]")
            without_category += "category_id" not in fields
    if annotations and without_category == len(annotations):  # Captions, or panoptic segments.
        raise msgspec.ValidationError("no annotation has the field `category_id`")
    return Document(unparsed.images, annotations, unparsed.categories), faults


def _with_non_numbers_quoted(content: bytes) -> bytes:
    """Python's json module writes NaN and Infinity, which are not JSON. In quotes, msgspec reads them."""
    unescaped = content.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    parts, copied, counted, quotes = [], 0, 0, 0
    for word in _NON_NUMBER.finditer(content):
        quotes, counted = quotes + unescaped.count(b'"', counted, word.start()), word.start()
        if quotes % 2 == 0:  # Otherwise it is part of a string.
            parts += [content[copied : word.start()], b'"%s"' % word[0]]
            copied = word.end()
    return b"".join([*parts, content[copied:]])


def file_names(images: Sequence[Image], source: Path) -> list[str]:
    """LVIS has none, and the end of each `coco_url` is the folder and the file, as in val2017/1.jpg."""
    names = []
    for place, image in enumerate(images):
        if image.file_name is not None:
            names.append(image.file_name)
        elif isinstance(image.coco_url, str):
            names.append("/".join(image.coco_url.partition("?")[0].split("/")[-2:]))
        else:
            raise ValueError(f"In {source}, images[{place}] has neither a file_name nor a coco_url. Give it one.")
    return names


def image_paths(names: list[str], named_by_url: list[int], root: Path, source: Path) -> list[str]:
    """`root` may hold the folders that URLs name, or hold their files itself."""
    folders = {names[position].rpartition("/")[0] for position in named_by_url}
    if not any(os.path.isdir(root / folder) for folder in folders):
        flat = {position: names[position].rpartition("/")[2] for position in named_by_url}
        if flat and (len(folders) == 1 or len(set(flat.values())) == len(flat)):
            names = [flat.get(position, name) for position, name in enumerate(names)]
    paths = [normalize_path(root, name) for name in names]
    places = [place for place, path in enumerate(paths) if _OUTSIDE.match(path)]
    for place in places:
        if uploaded := _UPLOADED.fullmatch(paths[place]):
            paths[place] = f"images/{uploaded[1]}" if (root / "images").is_dir() else uploaded[1]
    if outside := [repr(names[place]) for place in places if _OUTSIDE.match(paths[place])]:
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


def look_up(
    annotations: Sequence[Annotation], field: str, known: Mapping[Id, int]
) -> tuple[np.ndarray, dict[int, str]]:
    """What `known` holds for each annotation's `image_id` or `category_id`, or else -1 and, by its place, the fault."""
    values = list(map(attrgetter(field), annotations))
    rows = {key: row for key, row in known.items() if type(key) is int and 0 <= key < _MAX_TABLE_ROWS}
    with contextlib.suppress(LookupError, OverflowError, TypeError):
        if len(rows) == len(known):
            return _from_table(values, rows), {}
    found = np.fromiter(map(known.get, values, itertools.repeat(-1)), np.int64, len(values))
    kind, dangling = field.removesuffix("_id"), np.flatnonzero(found < 0).tolist()
    faults, by_text = {}, {str(key): key for key in known} if dangling else {}
    for place in dangling:
        faults[place] = f"has {field} {values[place]!r}, and no {kind} has that id"
        if (lookalike := by_text.get(str(values[place]))) is not None:
            faults[place] += f". One has the id {lookalike!r}. Write ids alike: all in quotes, or all without"
    return found, faults


def _from_table(values: list[int], known: Mapping[int, int]) -> np.ndarray:
    """Several times quicker than a large dict, which misses the CPU's cache for every value."""
    keys = np.frombuffer(array.array("q", values), np.int64)  # Unlike NumPy, it refuses the string "1".
    table = np.full(max(known, default=0) + 1, -1, np.int64)
    table[list(known)] = list(known.values())
    found = table[keys]
    if (keys < 0).any() or (found < 0).any():
        raise LookupError
    return found


def category_names(document: Document, unread: Container[int], source: Path) -> dict[Id, str]:
    """In sorted order of id. A file that lists no categories has those that its annotations use."""
    names: dict[Id, str] = {}
    for category in document.categories or ():
        if category.id is None:
            continue
        name = str(category.id if category.name is None else category.name)
        if names.setdefault(category.id, name) != name:
            raise ValueError(
                f"In {source}, the categories {names[category.id]!r} and {name!r} share the id {category.id!r}. "
                "Give each its own id."
            )
    used = (one.category_id for place, one in enumerate(document.annotations or ()) if place not in unread)
    names = names or {category: str(category) for category in used}
    return dict(sorted(names.items(), key=lambda item: (isinstance(item[0], str), item[0])))


def image_sizes(stated: np.ndarray, paths: Sequence[str], wanted: np.ndarray, root: Path) -> np.ndarray:
    """Rows of (height, width). Where the file gives none, a `wanted` image is opened to find out."""
    sizes = stated.copy()
    for position in np.flatnonzero(wanted & (sizes <= 0).any(axis=1)).tolist():
        from restrike.data.images.decoding import open_image

        try:
            sizes[position] = open_image((root / paths[position]).read_bytes()).shape[:2]
        except ValueError as error:
            raise ValueError(f"Cannot find the size of {os.path.join(root, paths[position])}: {error}") from error
    return sizes


def clip_boxes(boxes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Clips xywh `boxes` in place. Those within their image keep their exact values."""
    x, y, width, height = boxes.T
    outside = (x < 0) | (y < 0) | (width < 0) | (height < 0) | (x + width > sizes[:, 1]) | (y + height > sizes[:, 0])
    start = boxes[outside, :2]
    # A box that was drawn from right to left has a negative width in some tools.
    low, high = np.clip(np.sort([start, start + boxes[outside, 2:]], axis=0), 0, sizes[outside, ::-1])
    boxes[outside] = np.hstack([low, high - low])
    return boxes
