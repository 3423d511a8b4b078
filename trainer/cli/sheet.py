"""Draws a batch, as a model would get it, as a PNG of pictures with their captions, boxes, masks and keypoints."""

import colorsys
import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from restrike.cli.errors import InputError
from restrike.cli.text import printable
from restrike.data.boxes import to_corners
from restrike.data.ops import Normalize
from restrike.data.targets import KeypointSpec, MaskSpec
from restrike.data.types import Batch
from restrike.data.values import is_tensor

_MOST_TILES = 64
_CHANNELS = (1, 3, 4)
_LEAST_SIDE, _MOST_SIDE = 160, 512  # of a tile's longer side
_GAP, _CAPTION_HEIGHT, _BACKGROUND = 6, 20, 32
_FONT, _FONT_SCALE = cv2.FONT_HERSHEY_SIMPLEX, 0.42
_MASK_OPACITY = 0.45
_POINT_RADIUS = 3
_LEFT, _RIGHT, _UNPAIRED, _IGNORED = (0, 255, 0), (255, 0, 0), (255, 255, 0), (255, 255, 255)
# A PNG text chunk, right after the header, that distinguishes a preview from the user's own images.
_HEADER_END = 33
_TEXT = b"tEXtSoftware\0restrike preview"
_STAMP = (len(_TEXT) - 4).to_bytes(4, "big") + _TEXT + zlib.crc32(_TEXT).to_bytes(4, "big")

Point = tuple[float, float, tuple[int, ...]]  # x, y and the colour


@dataclass(frozen=True, kw_only=True)
class Mark:
    """One annotated object: its box, name and mask."""

    corners: np.ndarray  # left, top, right and bottom, in pixels
    colour: tuple[int, ...]
    name: str
    mask: np.ndarray | None


class ImageBatch:
    """`classes` gives a name for each label, and `normalize` is the op to undo.

    Without `specs`, fields named `mask` and `keypoints` are drawn.
    """

    def __init__(
        self,
        fields: Batch,
        classes: Iterable[object],
        box_format: str | None,
        normalize: Normalize | None,
        specs: Sequence[MaskSpec | KeypointSpec] = (),
    ) -> None:
        self._fields = {name: _on_the_host(value) for name, value in fields.items()}
        self._classes = classes if isinstance(classes, Mapping) else dict(enumerate(classes))
        self._box_format, self._normalize = box_format, normalize
        self._images = _images_of(self._fields, channels_first=normalize is not None)
        self._specs = [spec for spec in specs or (MaskSpec(), KeypointSpec()) if spec.field in fields]
        self.is_stretched = False  # whether the brightness of the pictures had to be guessed

    def __len__(self) -> int:
        return len(self._images)

    def tiles(self, box_format: str | None) -> list[np.ndarray]:
        box_format = box_format or self._box_format
        if "boxes" in self._fields and box_format is None:
            raise InputError("The batch has `boxes`, but its reader does not say how to read them. Pass --box-format.")
        pictures = enumerate(self._pixels(self._images[:_MOST_TILES]))
        return [
            _tile(self._with_masks(pixels, row), self._caption(row), self._marks(row, box_format), self._points(row))
            for row, pixels in pictures
        ]

    def _pixels(self, images: np.ndarray) -> np.ndarray:
        """As uint8 RGB."""
        if images.dtype != np.uint8:
            images = images.astype(np.float32) / (65535 if images.dtype == np.uint16 else 1)
            if self._normalize is not None:
                images = images * np.array(self._normalize.std, np.float32) + np.array(self._normalize.mean, np.float32)
            elif (finite := images[np.isfinite(images)]).size and not 0 <= finite.min() <= finite.max() <= 1:
                images, self.is_stretched = (images - finite.min()) / (np.ptp(finite) or 1), True
            images = np.rint(np.nan_to_num(images).clip(0, 1) * 255).astype(np.uint8)
        return images.repeat(3, axis=3) if images.shape[3] == 1 else images[..., :3]

    def _with_masks(self, pixels: np.ndarray, row: int) -> np.ndarray:
        """Each class but 0 is tinted, and ignored pixels are pale."""
        pixels = pixels.copy()
        for spec in self._specs:
            mask = np.asarray(_on_the_host(self._fields[spec.field][row]))
            if isinstance(spec, MaskSpec) and mask.squeeze().shape == pixels[..., 0].squeeze().shape:
                mask = mask.reshape(pixels.shape[:2])
                classes, places = np.unique(np.nan_to_num(mask).astype(np.int64), return_inverse=True)
                colours = np.array([_IGNORED if each == spec.ignore else _colour(each) for each in classes.tolist()])
                tinted = pixels * (1 - _MASK_OPACITY) + colours[places.reshape(mask.shape)] * _MASK_OPACITY
                pixels[mask != 0] = tinted[mask != 0]
        return pixels

    def _points(self, row: int) -> list[Point]:
        """The first of each pair is green and the second red, so that a wrong flip shows."""
        drawn: list[Point] = []
        for spec in self._specs:
            points = np.asarray(_on_the_host(self._fields[spec.field][row]))
            if isinstance(spec, KeypointSpec) and points.ndim >= 2 and points.shape[-1] in (2, 3):
                if spec.per_box and "num_boxes" in self._fields:
                    points = points[: self._fields["num_boxes"][row]]
                sides = {pair[end]: (_LEFT, _RIGHT)[end] for pair in spec.flip_pairs or () for end in (0, 1)}
                for place in np.ndindex(points.shape[:-1]):
                    x, y, *visibility = points[place].tolist()
                    if math.isfinite(x + y) and all(value > 0 for value in visibility):
                        drawn.append((x, y, sides.get(place[-1], _UNPAIRED)))
        return drawn

    def _caption(self, row: int) -> str:
        words = []
        if "index" in self._fields:
            index = self._fields["index"][row]
            words.append("filler" if np.array_equal(index, -1) else f"#{index}")
        if "label" in self._fields:
            words.append(self._name(self._fields["label"][row]))
        elif "image_id" in self._fields:
            words.append(f"id {self._fields['image_id'][row]}")
        return "  ".join(words)

    def _marks(self, row: int, box_format: str | None) -> list[Mark]:
        fields = self._fields
        if "boxes" not in fields or box_format is None:
            return []
        boxes = np.asarray(_on_the_host(fields["boxes"][row])).reshape(-1, 4)
        labels = fields["labels"][row] if "labels" in fields else None
        count = fields["num_boxes"][row] if "num_boxes" in fields else len(boxes)
        return [
            Mark(
                corners=corners,
                colour=_colour(number if labels is None else int(labels[number])),
                name="" if labels is None else self._name(int(labels[number])),
                mask=np.asarray(fields["masks"][row][number]) if "masks" in fields else None,
            )
            for number, corners in enumerate(to_corners(boxes[:count], box_format, *self._images.shape[1:3]))
            if np.isfinite(corners).all() and (labels is None or labels[number] >= 0) and boxes[number].any()
        ]

    def _name(self, label: object) -> str:
        values = np.asarray(label)
        if values.size != 1:
            return np.array2string(values.reshape(-1), precision=2, threshold=6) if values.ndim == 1 else ""
        value = values.item()
        return f"{value:.3g}" if isinstance(value, float) else str(self._classes.get(value, value))


def _on_the_host(value: object) -> Any:
    if is_tensor(value):
        return (value.float() if value.is_floating_point() else value).detach().cpu().numpy()
    return value


def _images_of(fields: Batch, *, channels_first: bool) -> np.ndarray:
    """As [rows, height, width, channels]."""
    if "image" not in fields:
        raise InputError(f"The batch has the fields {list(fields)}. Name the one to draw `image`.")
    images = fields["image"]
    if not isinstance(images, np.ndarray):
        raise InputError(
            f"`image` is a {type(images).__name__}, not one array of pixels. Add ops.Decode and a resize, or have the "
            "DataLoader stack images of one size."
        )
    if images.ndim == 3:
        return images[..., None]
    if images.ndim == 4 and images.shape[1] in _CHANNELS and (channels_first or images.shape[3] not in _CHANNELS):
        return images.transpose(0, 2, 3, 1)
    if images.ndim != 4 or images.shape[3] not in _CHANNELS:
        raise InputError(
            f"`image` has the shape {images.shape}. Only a batch of grey, RGB or RGBA images can be drawn."
        )
    return images


def check_target(path: Path) -> None:
    if path.suffix.lower() != ".png":
        raise InputError(f"--output {path} would hold a PNG. Give it a name that ends in .png.")
    if path.exists():
        with path.open("rb") as file:
            if not file.read(_HEADER_END + len(_STAMP)).endswith(_STAMP):
                raise InputError(f"{path} exists, and is not an earlier preview. Choose another --output.")


def write_sheet(tiles: list[np.ndarray], path: Path) -> None:
    height, width = tiles[0].shape[0] + _GAP, tiles[0].shape[1] + _GAP
    columns = math.ceil(math.sqrt(len(tiles)))
    sheet = np.full((math.ceil(len(tiles) / columns) * height + _GAP, columns * width + _GAP, 3), _BACKGROUND, np.uint8)
    for number, tile in enumerate(tiles):
        row, column = divmod(number, columns)
        sheet[row * height + _GAP : (row + 1) * height, column * width + _GAP : (column + 1) * width] = tile
    png = cv2.imencode(".png", cv2.cvtColor(sheet, cv2.COLOR_RGB2BGR))[1].tobytes()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(png[:_HEADER_END] + _STAMP + png[_HEADER_END:])


def _tile(pixels: np.ndarray, text: str, marks: list[Mark], points: list[Point]) -> np.ndarray:
    height, width = pixels.shape[:2]
    longer = max(height, width)
    # Small images grow by a whole factor, so that their pixels stay sharp and square.
    scale = _MOST_SIDE / longer if longer > _MOST_SIDE else math.ceil(_LEAST_SIDE / longer)
    size = (max(round(width * scale), 1), max(round(height * scale), 1))
    image = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_NEAREST)
    for mark in marks:
        if mark.mask is not None:
            covered = cv2.resize((mark.mask != 0).astype(np.uint8), size, interpolation=cv2.INTER_NEAREST) > 0
            image[covered] = image[covered] * (1 - _MASK_OPACITY) + np.array(mark.colour) * _MASK_OPACITY
    boxes = [np.rint(mark.corners * scale).clip(-1, max(size) + 1).astype(int).tolist() for mark in marks]
    for mark, (left, top, right, bottom) in zip(marks, boxes, strict=True):
        cv2.rectangle(image, (left, top), (max(right - 1, left), max(bottom - 1, top)), mark.colour)
    _name_boxes(image, marks, boxes)
    for x, y, colour in points:
        if -1 <= x <= width and -1 <= y <= height:
            cv2.circle(image, (int((x + 0.5) * scale), int((y + 0.5) * scale)), _POINT_RADIUS, colour, cv2.FILLED)
    caption = np.full((_CAPTION_HEIGHT, size[0], 3), _BACKGROUND, np.uint8)
    cv2.putText(caption, printable(text, 200), (1, 14), _FONT, _FONT_SCALE, (255,) * 3, 1, cv2.LINE_AA)
    return np.vstack([image, caption])


def _name_boxes(image: np.ndarray, marks: list[Mark], boxes: list[list[int]]) -> None:
    """A name that would cover another is left out, or a crowd would vanish under its names."""
    taken = np.zeros(image.shape[:2], bool)
    for mark, (left, top, _, _) in zip(marks, boxes, strict=True):
        name = printable(mark.name, 40)
        (width, height), descent = cv2.getTextSize(name, _FONT, _FONT_SCALE, 1)
        left, top = max(min(left, image.shape[1] - width - 2), 0), max(top - height - descent, 0)
        tag = np.s_[top : top + height + descent, left : left + width + 2]
        if name and not taken[tag].any():
            taken[tag], image[tag] = True, mark.colour
            cv2.putText(image, name, (left + 1, top + height), _FONT, _FONT_SCALE, (0, 0, 0), 1, cv2.LINE_AA)


def _colour(label: int) -> tuple[int, ...]:
    """Steps of the golden ratio keep the hues of neighbouring labels far apart."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(label * 0.618034 % 1, 0.6, 1))
