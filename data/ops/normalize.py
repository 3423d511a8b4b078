"""From pixels to a network's input."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import cv2
import numpy as np

from restrike.data import checks
from restrike.data.deferred import Deferred, DeferringOp, Scaling
from restrike.data.images.view import ImageView
from restrike.data.ops.image_field import view_of


@dataclass(frozen=True)
class Normalize(DeferringOp):
    """Makes `image` float32 of shape [channels, height, width], holding `(pixel - mean) / std`.

    `mean` and `std` are on the 0..1 scale: one number each, or one per channel. uint8 and uint16 pixels are brought
    to that scale first, and floats are taken to be on it.

    >>> Normalize(0.5, 0.5)({"image": np.array([[0, 255]], np.uint8)}, np.random.default_rng(0))["image"].tolist()
    [[[-1.0, 1.0]]]
    """

    mean: float | Sequence[float]
    std: float | Sequence[float]

    def __post_init__(self) -> None:
        mean, std = checks.per_channel("mean", self.mean), checks.per_channel("std", self.std)
        if max(mean) > 1:
            raise ValueError(f"mean={self.mean!r} is not on the 0..1 scale. Divide mean and std by 255.")
        if min(std) <= 0:
            raise ValueError(f"std={self.std!r} cannot be divided by. Pass numbers above 0.")
        if len(mean) != len(std) and 1 not in (len(mean), len(std)):
            raise ValueError(f"mean has {len(mean)} values and std has {len(std)}. Pass one of each per channel.")
        object.__setattr__(self, "mean", mean)
        object.__setattr__(self, "std", std)

    def _plan(self, sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        view = view_of(sample)
        return {**sample, "image": _Normalized(view, _scaling(self.mean, self.std, view.dtype))}


class _Scaling:
    def __init__(self, mean: Any, std: Any, white: np.float32) -> None:
        self.offset, self.divisor = (np.array(values, np.float32).reshape(-1, 1, 1) * white for values in (mean, std))
        self.channels = max(len(self.offset), len(self.divisor))

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        return _Normalized(ImageView.of(pixels), self).array()


@lru_cache(maxsize=64)
def _scaling(mean: Any, std: Any, dtype: np.dtype) -> _Scaling:
    return _Scaling(mean, std, _white(dtype))


class _Normalized(Deferred):
    def __init__(self, view: ImageView, scaling: _Scaling) -> None:
        channels = view.shape[2] if len(view.shape) == 3 else 1
        if scaling.channels not in (1, channels):
            raise ValueError(
                f"mean and std are for {scaling.channels} channels, and 'image' has {channels}. "
                "Pass one value per channel, or convert the image."
            )
        self._view, self._scaling = view, scaling
        self.shape, self.dtype = (channels, *view.shape[:2]), np.dtype(np.float32)

    def write(self, out: np.ndarray) -> None:
        pixels = self._view.pixels()
        if pixels.dtype == np.uint8 and len(out) == 3:
            # Several times quicker than NumPy's strided copy.
            planes = np.empty(self.shape, np.uint8)
            cv2.split(pixels, list(planes))
        else:
            planes = np.atleast_3d(pixels).transpose(2, 0, 1)
        out[...] = planes
        out -= self._scaling.offset
        out /= self._scaling.divisor

    def for_device(self) -> tuple[Deferred, Scaling | None]:
        return (self._view, self._scaling) if self._view.dtype == np.uint8 else (self, None)


def _white(dtype: np.dtype) -> np.float32:
    if dtype.kind in "fb":
        return np.float32(1)
    if dtype.name not in ("uint8", "uint16"):
        raise TypeError(f"'image' is {dtype}, whose scale is unknown. Convert it to uint8, or to floats from 0 to 1.")
    return np.float32(np.iinfo(dtype).max)
