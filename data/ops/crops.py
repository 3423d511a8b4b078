"""Cuts a window out of an image. Boxes are clipped to it, and objects outside it are dropped."""

import dataclasses
import math
from abc import abstractmethod

import numpy as np

from restrike.data import checks
from restrike.data.ops.image_field import GeometricOp, moved, view_of
from restrike.data.ops.resize import resize
from restrike.data.types import Sample

_ATTEMPTS = 10


@dataclasses.dataclass(frozen=True)
class _Crop(GeometricOp):
    size: int | tuple[int, int]
    _size: tuple[int, int] = dataclasses.field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_size", checks.height_and_width(self.size))

    @property
    def height_and_width(self) -> tuple[int, int]:
        return self._size

    @abstractmethod
    def window(self, rows: int, columns: int, rng: np.random.Generator) -> tuple[int, int, int, int]:
        """The (top, left, height, width) to keep of an image with this many rows and columns."""

    def call_deferred(self, sample: Sample, rng: np.random.Generator) -> Sample:
        view = view_of(sample)
        return _crop(sample, *self.window(view.height, view.width, rng))

    def _margins(self, rows: int, columns: int) -> tuple[int, int]:
        """The rows and columns that the crop leaves out."""
        height, width = self._size
        if rows < height or columns < width:
            raise ValueError(
                f"the image's height and width, {(rows, columns)}, are too small for a crop of {self._size}. "
                f"Put ops.Resize(shorter_side={max(self._size)}) or ops.Pad({self._size}) before this op."
            )
        return rows - height, columns - width


class CenterCrop(_Crop):
    """Keeps the middle of `image`.

    >>> CenterCrop(2)({"image": np.zeros((4, 6), np.uint8)}, np.random.default_rng(0))["image"].shape
    (2, 2)

    Args:
        size: (height, width), or the side of a square.
    """

    def window(self, rows: int, columns: int, rng: np.random.Generator) -> tuple[int, int, int, int]:
        rows, columns = self._margins(rows, columns)
        return round(rows / 2), round(columns / 2), *self._size  # torchvision's rounding


class RandomCrop(_Crop):
    """Keeps a window at a random place in `image`.

    >>> RandomCrop(2)({"image": np.zeros((4, 6), np.uint8)}, np.random.default_rng(0))["image"].shape
    (2, 2)

    Args:
        size: (height, width), or the side of a square.
    """

    def window(self, rows: int, columns: int, rng: np.random.Generator) -> tuple[int, int, int, int]:
        rows, columns = self._margins(rows, columns)
        down, across = rng.random(), rng.random()
        return int(down * (rows + 1)), int(across * (columns + 1)), *self._size


@dataclasses.dataclass(frozen=True)
class RandomResizedCrop(_Crop):
    """Scales a random window of `image` to `size`. Windows are distributed as torchvision's are.

    >>> RandomResizedCrop(4)({"image": np.zeros((9, 7, 3), np.uint8)}, np.random.default_rng(0))["image"].shape
    (4, 4, 3)

    Args:
        size: (height, width), or the side of a square.
        scale: The least and the most of the image's area that the window covers.
        ratio: The lowest and the highest ratio of the window's width to its height.
    """

    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "scale", checks.interval("scale", self.scale, least=0, most=1))
        object.__setattr__(self, "ratio", checks.interval("ratio", self.ratio, least=0.001, most=1000))

    def call_deferred(self, sample: Sample, rng: np.random.Generator) -> Sample:
        return resize(super().call_deferred(sample, rng), *self._size)

    def window(self, rows: int, columns: int, rng: np.random.Generator) -> tuple[int, int, int, int]:
        (least, most), (narrowest, widest) = self.scale, self.ratio
        for _ in range(_ATTEMPTS):
            # Drawn one at a time, because drawing an array releases the GIL, which is slow to get back.
            extent, shape, down, across = rng.random(), rng.random(), rng.random(), rng.random()
            area = rows * columns * (least + extent * (most - least))
            ratio = narrowest * (widest / narrowest) ** shape
            height, width = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < height <= rows and 0 < width <= columns:
                return int(down * (rows - height + 1)), int(across * (columns - width + 1)), height, width
        # The largest window in the middle whose ratio is allowed.
        height, width = min(rows, max(1, round(columns / narrowest))), min(columns, max(1, round(rows * widest)))
        return (rows - height) // 2, (columns - width) // 2, height, width


def _crop(sample: Sample, top: int, left: int, height: int, width: int) -> Sample:
    return moved(
        sample,
        view_of(sample).cropped(top, left, height, width),
        lambda corners: np.clip(corners - (left, top, left, top), 0, (width, height, width, height)),
        lambda points: points - (left, top),
        lambda masks, _: masks[..., top : top + height, left : left + width],
        cropped=True,
    )
