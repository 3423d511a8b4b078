"""Scales images."""

import dataclasses

import numpy as np

from restrike.data import checks
from restrike.data.images.masks import resized_masks
from restrike.data.ops.image_field import GeometricOp, moved, view_of
from restrike.data.types import Sample


@dataclasses.dataclass(frozen=True)
class Resize(GeometricOp):
    """Scales `image`, with an antialiased bilinear filter.

    >>> Resize((2, 3))({"image": np.zeros((8, 8, 3), np.uint8)}, np.random.default_rng(0))["image"].shape
    (2, 3, 3)

    Args:
        size: The new (height, width).
        shorter_side: In place of `size`, the new length of the shorter side. The aspect ratio is kept.
        longer_side: The same for the longer side. With both given, the one that makes the smaller image holds.
    """

    size: tuple[int, int] | None = None
    _: dataclasses.KW_ONLY
    shorter_side: int | None = None
    longer_side: int | None = None

    def __post_init__(self) -> None:
        sides = [name for name in ("shorter_side", "longer_side") if getattr(self, name) is not None]
        if (self.size is None) != bool(sides):
            raise TypeError("ops.Resize takes either (height, width), or shorter_side= or longer_side=. Pass one kind.")
        for name in sides:
            object.__setattr__(self, name, checks.whole_number(name, getattr(self, name), least=1))
        if self.size is not None:
            # A lone number is refused because it means the shorter side in some libraries and a square in others.
            if not isinstance(self.size, tuple | list):
                raise TypeError(
                    f"size={self.size!r} is not a pair. Pass (height, width), or to keep the aspect ratio, "
                    f"ops.Resize(shorter_side={self.size!r})."
                )
            object.__setattr__(self, "size", checks.height_and_width(self.size))

    def call_deferred(self, sample: Sample, rng: np.random.Generator) -> Sample:
        return resize(sample, *self.new_size(*view_of(sample).shape[:2]))

    def new_size(self, height: int, width: int) -> tuple[int, int]:
        """The (height, width) that an image of this size is scaled to."""
        if self.size is not None:
            return self.size
        wanted = ((self.shorter_side, min(height, width)), (self.longer_side, max(height, width)))
        scale = min(new / old for new, old in wanted if new is not None)
        return max(1, round(height * scale)), max(1, round(width * scale))


def resize(sample: Sample, height: int, width: int) -> Sample:
    view = view_of(sample)
    return moved(
        sample,
        view.resized(height, width),
        lambda corners: corners * (width, height, width, height) / ((view.width, view.height) * 2),
        lambda points: points.astype(np.float64) * (width, height) / (view.width, view.height),
        lambda masks, _: resized_masks(masks, height, width),
    )
