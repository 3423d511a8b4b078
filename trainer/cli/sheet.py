"""Draws pictures side by side, with their captions, boxes and masks, and saves them as a PNG."""

import colorsys
import math
import zlib
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from restrike.cli.errors import InputError
from restrike.cli.pictures import Picture
from restrike.cli.text import printable

MOST_TILES = 64
_LEAST_SIDE, _MOST_SIDE = 160, 512  # of a tile's longer side
_GAP, _CAPTION_HEIGHT, _BACKGROUND = 6, 20, 32
_FONT, _FONT_SCALE = cv2.FONT_HERSHEY_SIMPLEX, 0.42
_MASK_OPACITY = 0.45
# A PNG text chunk, right after the header, that distinguishes a preview from the user's own images.
_HEADER_END = 33
_TEXT = b"tEXtSoftware\0restrike preview"
_STAMP = (len(_TEXT) - 4).to_bytes(4, "big") + _TEXT + zlib.crc32(_TEXT).to_bytes(4, "big")


def check_target(path: Path) -> None:
    if path.suffix.lower() != ".png":
        raise InputError(f"--output {path} would hold a PNG. Give it a name that ends in .png.")
    if path.exists():
        with path.open("rb") as file:
            if not file.read(_HEADER_END + len(_STAMP)).endswith(_STAMP):
                raise InputError(f"{path} exists, and is not an earlier preview. Choose another --output.")


def write(pictures: Sequence[Picture], path: Path) -> None:
    tiles = [_tile(picture) for picture in pictures]
    height, width = tiles[0].shape[0] + _GAP, tiles[0].shape[1] + _GAP
    columns = math.ceil(math.sqrt(len(tiles)))
    sheet = np.full((math.ceil(len(tiles) / columns) * height + _GAP, columns * width + _GAP, 3), _BACKGROUND, np.uint8)
    for number, tile in enumerate(tiles):
        row, column = divmod(number, columns)
        sheet[row * height + _GAP : (row + 1) * height, column * width + _GAP : (column + 1) * width] = tile
    png = cv2.imencode(".png", cv2.cvtColor(sheet, cv2.COLOR_RGB2BGR))[1].tobytes()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(png[:_HEADER_END] + _STAMP + png[_HEADER_END:])


def _tile(picture: Picture) -> np.ndarray:
    height, width = picture.pixels.shape[:2]
    longer = max(height, width)
    # Small images grow by a whole factor, so that their pixels stay sharp and square.
    scale = _MOST_SIDE / longer if longer > _MOST_SIDE else math.ceil(_LEAST_SIDE / longer)
    size = (max(round(width * scale), 1), max(round(height * scale), 1))
    image = cv2.resize(picture.pixels, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_NEAREST)
    for mark in picture.marks:
        if mark.mask is not None:
            covered = cv2.resize((mark.mask != 0).astype(np.uint8), size, interpolation=cv2.INTER_NEAREST) > 0
            image[covered] = image[covered] * (1 - _MASK_OPACITY) + np.array(_colour(mark.label)) * _MASK_OPACITY
    boxes = [np.rint(mark.corners * scale).clip(-1, max(size) + 1).astype(int).tolist() for mark in picture.marks]
    for mark, (left, top, right, bottom) in zip(picture.marks, boxes, strict=True):
        cv2.rectangle(image, (left, top), (max(right - 1, left), max(bottom - 1, top)), _colour(mark.label))
    _name_boxes(image, picture, boxes)
    caption = np.full((_CAPTION_HEIGHT, size[0], 3), _BACKGROUND, np.uint8)
    cv2.putText(caption, printable(picture.caption, 200), (1, 14), _FONT, _FONT_SCALE, (255,) * 3, 1, cv2.LINE_AA)
    return np.vstack([image, caption])


def _name_boxes(image: np.ndarray, picture: Picture, boxes: list[list[int]]) -> None:
    """A name that would cover another is left out, or a crowd would vanish under its names."""
    taken = np.zeros(image.shape[:2], bool)
    for mark, (left, top, _, _) in zip(picture.marks, boxes, strict=True):
        name = printable(mark.name, 40)
        (width, height), descent = cv2.getTextSize(name, _FONT, _FONT_SCALE, 1)
        left, top = max(min(left, image.shape[1] - width - 2), 0), max(top - height - descent, 0)
        tag = np.s_[top : top + height + descent, left : left + width + 2]
        if name and not taken[tag].any():
            taken[tag], image[tag] = True, _colour(mark.label)
            cv2.putText(image, name, (left + 1, top + height), _FONT, _FONT_SCALE, (0, 0, 0), 1, cv2.LINE_AA)


def _colour(label: int) -> tuple[int, ...]:
    """Steps of the golden ratio keep the hues of neighbouring labels far apart."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(label * 0.618034 % 1, 0.6, 1))
