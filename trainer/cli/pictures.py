"""Turns a batch, as a model would get it, back into pictures that a person can look at."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from restrike.cli.errors import InputError
from restrike.data.boxes import to_corners
from restrike.data.ops import Normalize
from restrike.data.types import Batch
from restrike.data.values import is_tensor

_CHANNELS = (1, 3, 4)


@dataclass(frozen=True, kw_only=True)
class Mark:
    """One annotated object: its box, label and mask."""

    corners: np.ndarray  # left, top, right and bottom, in pixels
    label: int
    name: str
    mask: np.ndarray | None


@dataclass(frozen=True, kw_only=True)
class Picture:
    pixels: np.ndarray  # uint8 RGB, [height, width, 3]
    caption: str
    marks: list[Mark]


class ImageBatch:
    """`classes` gives a name for each label, and `normalize` is the op to undo."""

    def __init__(
        self, fields: Batch, classes: Iterable[object], box_format: str | None, normalize: Normalize | None
    ) -> None:
        self._fields = {name: _on_the_host(value) for name, value in fields.items()}
        self._classes = classes if isinstance(classes, Mapping) else dict(enumerate(classes))
        self._box_format, self._normalize = box_format, normalize
        self._images = _images_of(self._fields, channels_first=normalize is not None)
        self.is_stretched = False  # whether the brightness of the pictures had to be guessed

    def __len__(self) -> int:
        return len(self._images)

    def pictures(self, most: int, box_format: str | None = None) -> list[Picture]:
        box_format = box_format or self._box_format
        if "boxes" in self._fields and box_format is None:
            raise InputError("The batch has `boxes`, but its reader does not say how to read them. Pass --box-format.")
        return [
            Picture(pixels=pixels, caption=self._caption(row), marks=self._marks(row, box_format))
            for row, pixels in enumerate(self._pixels(self._images[:most]))
        ]

    def _pixels(self, images: np.ndarray) -> np.ndarray:
        if images.dtype != np.uint8:
            images = images.astype(np.float32) / (65535 if images.dtype == np.uint16 else 1)
            if self._normalize is not None:
                images = images * np.array(self._normalize.std, np.float32) + np.array(self._normalize.mean, np.float32)
            elif (finite := images[np.isfinite(images)]).size and not 0 <= finite.min() <= finite.max() <= 1:
                images, self.is_stretched = (images - finite.min()) / (np.ptp(finite) or 1), True
            images = np.rint(np.nan_to_num(images).clip(0, 1) * 255).astype(np.uint8)
        return images.repeat(3, axis=3) if images.shape[3] == 1 else images[..., :3]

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
                label=number if labels is None else int(labels[number]),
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


def _on_the_host(value: Any) -> Any:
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
