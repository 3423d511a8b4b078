"""Scales images to one size."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from restrike.data import checks
from restrike.data.ops.image_field import pixels_of

_DTYPES = ("uint8", "uint16", "int16", "float32", "float64")


@dataclass(frozen=True)
class Resize:
    """Scales `image` to `size`, which is (height, width). It averages areas when shrinking, so nothing aliases.

    >>> Resize((2, 3))({"image": np.zeros((8, 8, 3), np.uint8)}, np.random.default_rng(0))["image"].shape
    (2, 3, 3)
    """

    size: tuple[int, int]

    def __post_init__(self) -> None:
        # A lone number is refused because it means the shorter side in some libraries and a square in others.
        if not isinstance(self.size, tuple | list) or len(self.size) != 2:
            raise TypeError(f"size={self.size!r} is not a pair. Pass (height, width), as in ops.Resize((224, 224)).")
        height = checks.whole_number("height", self.size[0], least=1)
        width = checks.whole_number("width", self.size[1], least=1)
        object.__setattr__(self, "size", (height, width))

    def __call__(self, sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        image = pixels_of(sample)
        if image.dtype not in _DTYPES:
            raise TypeError(f"'image' is {image.dtype}. Convert it to one of {', '.join(_DTYPES)}.")
        channels = image.shape[2:]
        # OpenCV averages areas only if neither side grows, so shrinking and growing are separate passes.
        shrunk = (min(self.size[0], image.shape[0]), min(self.size[1], image.shape[1]))
        for size, interpolation in ((shrunk, cv2.INTER_AREA), (self.size, cv2.INTER_LINEAR)):
            if size != image.shape[:2]:
                image = cv2.resize(image, size[::-1], interpolation=interpolation)
        return {**sample, "image": image.reshape(*self.size, *channels)}  # OpenCV drops a lone channel.
