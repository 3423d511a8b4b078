"""Parses a COCO annotation file into the few typed fields that the reader uses."""

import codecs
import mmap
from pathlib import Path

import msgspec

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
