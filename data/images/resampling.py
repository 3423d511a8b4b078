"""Antialiased resizing, from OpenCV's quickest kernels.

OpenCV's bilinear filter aliases when it shrinks, and its area filter is slow. A blur and then the bilinear filter
costs half as much, and together they are as wide as the triangle filter of Pillow and torchvision.
"""

import math
from functools import lru_cache

import cv2
import numpy as np

DTYPES = tuple(map(np.dtype, ("uint8", "uint16", "int16", "float32", "float64")))

# Below this the blur brings the result no nearer to Pillow's.
_MIN_BLURRED_SHRINKAGE = 1.1
# Beyond this the blur grows so wide that the area filter is the quicker way to do most of the shrinking.
_MAX_BLURRED_SHRINKAGE = 5
# Shrinkages are rounded to this many steps per unit, so that their kernels can be cached.
_STEPS = 64


def resize(pixels: np.ndarray, height: int, width: int, out: np.ndarray | None = None) -> np.ndarray:
    rows, columns = pixels.shape[:2]
    most = _MAX_BLURRED_SHRINKAGE
    if rows > most * height or columns > most * width:
        rows, columns = min(rows, 3 * height), min(columns, 3 * width)
        pixels = _area_resize(pixels, rows, columns)
    blurred = _blur(pixels, rows / height, columns / width)
    return cv2.resize(blurred, (width, height), out, interpolation=cv2.INTER_LINEAR)


def resize_window(
    pixels: np.ndarray, window: tuple[float, ...], height: int, width: int, out: np.ndarray | None = None
) -> np.ndarray:
    """Resizes the `window` (top, left, rows, columns), whose edges lie within the outermost pixels."""
    top, left, rows, columns = window
    down, across = rows / height, columns / width
    if max(down, across) > _MAX_BLURRED_SHRINKAGE:  # The edges are then off by a fifth of a pixel at most.
        return resize(pixels, height, width, out)
    to_source = np.array([[across, 0, left + (across - 1) / 2], [0, down, top + (down - 1) / 2]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(_blur(pixels, down, across), to_source, (width, height), out, flags, cv2.BORDER_REPLICATE)


def _area_resize(pixels: np.ndarray, rows: int, columns: int) -> np.ndarray:
    if pixels.ndim == 3 and pixels.shape[2] > 4:  # OpenCV's area filter takes at most 4 channels.
        return np.dstack([_area_resize(pixels[..., :4], rows, columns), _area_resize(pixels[..., 4:], rows, columns)])
    return cv2.resize(pixels, (columns, rows), interpolation=cv2.INTER_AREA)


def _blur(pixels: np.ndarray, down: float, across: float) -> np.ndarray:
    if max(down, across) < _MIN_BLURRED_SHRINKAGE:
        return pixels
    down, across = max(down, 1), max(across, 1)
    if max(down, across) <= 2:  # Any kernel of three taps is a Gaussian, for which OpenCV has quicker code.
        return cv2.GaussianBlur(pixels, (3, 3), _sigma(across), None, _sigma(down), cv2.BORDER_REPLICATE)
    kernels = _kernel(round(across * _STEPS)), _kernel(round(down * _STEPS))
    return cv2.sepFilter2D(pixels, -1, *kernels, borderType=cv2.BORDER_REPLICATE)


def _sigma(shrinkage: float) -> float:
    """The sigma of a three-tap blur. A smaller one would alias more than Pillow does, and a larger one blur more."""
    side_tap = min(max((shrinkage - 1) / 3, 1e-9), 1 / 4)
    return (2 * math.log(1 / side_tap - 2)) ** -0.5


@lru_cache(maxsize=_MAX_BLURRED_SHRINKAGE * _STEPS)
def _kernel(steps: int) -> np.ndarray:
    """A mix of the two nearest whole triangles, with the variance that bilinear sampling lacks at this shrinkage."""
    shrinkage = steps / _STEPS
    narrow = int(shrinkage)
    share = (shrinkage**2 - narrow**2) / (2 * narrow + 1)
    distances = np.abs(np.arange(-narrow, narrow + 1))
    kernel = (1 - share) * (narrow - distances) / narrow**2 + share * (narrow + 1 - distances) / (narrow + 1) ** 2
    return kernel.astype(np.float32)
