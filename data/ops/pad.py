"""Brings images to one size without scaling them."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from restrike.data import checks
from restrike.data.images.view import ImageView
from restrike.data.ops.image_field import GeometricOp, moved, view_of
from restrike.data.types import Sample


@dataclasses.dataclass(frozen=True)
class Pad(GeometricOp):
    """Extends `image` to at least `size`, at the bottom and the right. A side that is long enough stays as it is.

    >>> Pad((1, 3), fill=9)({"image": np.uint8([[1]])}, np.random.default_rng(0))["image"].tolist()
    [[1, 9, 9]]

    Args:
        size: (height, width), or the side of a square.
        fill: The value of the new pixels, on the image's own scale: one number, or one per channel.
        centered: Whether the padding is shared between opposite sides.
    """

    size: int | tuple[int, int]
    _: dataclasses.KW_ONLY
    fill: float | Sequence[float] = 0
    centered: bool = False

    def __post_init__(self) -> None:
        checks.height_and_width(self.size)
        checks.flags(centered=self.centered)
        object.__setattr__(self, "fill", checks.per_channel("fill", self.fill))

    def padded(self, images: np.ndarray) -> tuple[np.ndarray, int, int]:
        """Pads a stack of images. Also returns the top and the left at which they now lie."""
        fill, (count, rows, columns, *channels) = np.array(self.fill), images.shape
        fits = images.dtype.kind == "f" or np.array_equal(fill.astype(images.dtype), fill)
        if not fits or fill.shape not in ((1,), images.shape[3:]):
            raise ValueError(
                f"fill={self.fill} does not suit a {images.dtype} image of shape {images.shape[1:]}. "
                "Pass one value that its pixels can hold, or one per channel."
            )
        height, width = map(max, checks.height_and_width(self.size), (rows, columns))
        top, left = ((height - rows) // 2, (width - columns) // 2) if self.centered else (0, 0)
        canvas = np.empty((count, height, width, *channels), images.dtype)
        # By rows, as NumPy is slow to repeat a few channels.
        canvas[...] = np.full(canvas.shape[2:], fill, images.dtype)
        canvas[:, top : top + rows, left : left + columns] = images
        return canvas, top, left

    def call_deferred(self, sample: Sample, rng: np.random.Generator) -> Sample:
        view = view_of(sample)
        (canvas,), top, left = self.padded(view.pixels()[None])
        height, width = canvas.shape[:2]
        rows, columns = slice(top, top + view.height), slice(left, left + view.width)

        def pad_masks(masks: np.ndarray, fill: int) -> np.ndarray:
            padded = np.full((*masks.shape[:-2], height, width), fill, masks.dtype)
            padded[..., rows, columns] = masks
            return padded

        return moved(
            sample,
            ImageView.of(canvas),
            lambda corners: np.add(corners, (left, top, left, top)),
            lambda points: np.add(points, (left, top)),
            pad_masks,
        )
