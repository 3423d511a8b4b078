"""Changes an image's colours at random."""

from dataclasses import dataclass

import cv2
import numpy as np

from restrike.data import checks
from restrike.data.deferred import DeferringOp
from restrike.data.images.view import ImageView
from restrike.data.ops.image_field import view_of
from restrike.data.types import Sample

_LUMA = np.array([0.299, 0.587, 0.114])


@dataclass(frozen=True)
class ColorJitter(DeferringOp):
    """Changes four properties of a uint8 RGB `image`, in random order, as torchvision's transform of this name does.

    A number `x` draws a factor from `1 - x` to `1 + x`, or for `hue`, a turn of the colour wheel from `-x` to `x`,
    where 0.5 is half way round. A pair gives the lowest and the highest value itself.

    >>> jitter = ColorJitter(brightness=(2, 2))
    >>> jitter({"image": np.uint8([[[10, 20, 30]]])}, np.random.default_rng(0))["image"].tolist()
    [[[20, 40, 60]]]

    Args:
        brightness: The factor on every pixel. A factor of 0 gives black.
        contrast: The factor on each pixel's distance from the image's mean grey.
        saturation: The factor on each pixel's distance from its own grey.
        hue: The turn of the colour wheel, between -0.5 and 0.5.
    """

    brightness: float | tuple[float, float] = 0
    contrast: float | tuple[float, float] = 0
    saturation: float | tuple[float, float] = 0
    hue: float | tuple[float, float] = 0

    def __post_init__(self) -> None:
        for name in _CHANGES:
            value = getattr(self, name)
            neutral, least, most = (0, -0.5, 0.5) if name == "hue" else (1, 0, np.inf)
            if not isinstance(value, tuple | list):
                spread = checks.real_number(name, value, least=0, most=most)
                value = max(neutral - spread, least), neutral + spread
            object.__setattr__(self, name, checks.interval(name, value, least=least, most=most))

    def call_deferred(self, sample: Sample, rng: np.random.Generator) -> Sample:
        return {**sample, "image": self.jittered(view_of(sample), rng)}

    def jittered(self, view: ImageView, rng: np.random.Generator) -> np.ndarray:
        if view.dtype != np.uint8 or view.shape[2:] != (3,):
            raise TypeError(
                f"'image' is {view.dtype} of shape {view.shape}. Give uint8 RGB, as ops.Decode() does, "
                "and put ops.Normalize after this op."
            )
        pixels = view.array()
        for _, draw, name in sorted(zip(*rng.random((2, len(_CHANGES))).tolist(), _CHANGES, strict=True)):
            low, high = getattr(self, name)
            amount = low + draw * (high - low)
            if amount != (0 if name == "hue" else 1):
                pixels = _CHANGES[name](pixels, amount)
        return pixels


def _brightness(pixels: np.ndarray, factor: float) -> np.ndarray:
    return cv2.addWeighted(pixels, factor, pixels, 0, 0)


def _contrast(pixels: np.ndarray, factor: float) -> np.ndarray:
    grey = float((_LUMA * cv2.mean(pixels)[:3]).sum())
    return cv2.addWeighted(pixels, factor, pixels, 0, (1 - factor) * grey)


def _saturation(pixels: np.ndarray, factor: float) -> np.ndarray:
    grey = cv2.cvtColor(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    return cv2.addWeighted(pixels, factor, grey, 1 - factor, 0)


def _hue(pixels: np.ndarray, turn: float) -> np.ndarray:
    # In floats, because 8 bits of hue would shift colours by several levels even with no turn.
    hsv = cv2.cvtColor(pixels.astype(np.float32), cv2.COLOR_RGB2HSV)
    degrees = hsv[..., 0] + np.float32(turn % 1 * 360)
    hsv[..., 0] = degrees - np.float32(360) * (degrees >= 360)
    return cv2.convertScaleAbs(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB))


_CHANGES = {"brightness": _brightness, "contrast": _contrast, "saturation": _saturation, "hue": _hue}
