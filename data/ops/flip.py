"""Mirrors images at random."""

import dataclasses

import numpy as np

from restrike.data import checks
from restrike.data.ops.image_field import GeometricOp, moved, view_of
from restrike.data.types import Sample


@dataclasses.dataclass(frozen=True)
class RandomFlip(GeometricOp):
    """With probability `p`, swaps left and right in `image`, or with `vertical`, top and bottom.

    >>> RandomFlip(1)({"image": np.uint8([[1, 2]])}, np.random.default_rng(0))["image"].tolist()
    [[2, 1]]

    Args:
        p: The probability of a flip.
        vertical: Whether top and bottom are swapped, in place of left and right.
    """

    p: float = 0.5
    vertical: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        checks.real_number("p", self.p, least=0, most=1)
        checks.flags(vertical=self.vertical)

    def flips(self, rng: np.random.Generator) -> bool:
        """Draws whether one image is flipped."""
        return rng.random() < self.p

    def call_deferred(self, sample: Sample, rng: np.random.Generator) -> Sample:
        if not self.flips(rng):
            return {**sample, "image": view_of(sample)}
        view, axis = view_of(sample), 0 if self.vertical else 1

        def mirror(corners: np.ndarray) -> np.ndarray:
            edges = [1, 3] if self.vertical else [0, 2]
            corners[:, edges] = view.shape[axis] - corners[:, edges[::-1]]
            return corners

        def mirror_points(points: np.ndarray) -> np.ndarray:
            # A point is the place of a pixel, where a corner lies between pixels.
            return np.where([not self.vertical, self.vertical], view.shape[axis] - 1 - points, points)

        return moved(
            sample, view.flipped(axis), mirror, mirror_points, lambda masks, _: np.flip(masks, axis - 2), mirrored=True
        )
