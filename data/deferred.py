"""Lets neighbouring ops describe an image instead of computing it, so that their work is done in one pass.

Only the built-in ops ever see such a description. Any other op, and whoever calls an op directly, gets an array.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, TypeGuard

import numpy as np

from restrike.data.images.extensions import write_planes
from restrike.data.types import Sample

# This many floats stay in a core's cache from one pass over them to the next.
_CACHED_VALUES = 1 << 16


class BrokenImageError(ValueError):
    """Raised by decoding, which may run several ops after `ops.Decode`."""

    def __init__(self, reason: str, cure: str) -> None:
        super().__init__(reason, cure)
        self.reason = reason

    def __str__(self) -> str:
        return ". ".join(self.args)


@dataclass(frozen=True)
class UnreadFile:
    """A path that takes the place of a file's bytes, so that `ops.Decode` can skip the read if the image is cached."""

    path: str

    def read(self) -> bytes:
        with open(self.path, "rb", buffering=0) as file:
            return file.read()


@dataclass(frozen=True, eq=False)
class Scaling:
    """Turns pixels into float32 [channels, height, width], as `(pixel - offset) / divisor`."""

    offset: np.ndarray
    divisor: np.ndarray

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        return (np.atleast_3d(pixels).transpose(2, 0, 1).astype(np.float32) - self.offset) / self.divisor

    @cached_property
    def _table(self) -> np.ndarray:
        """The result for each of three channels and each byte."""
        return np.ascontiguousarray(self(np.arange(256, dtype=np.uint8).repeat(3).reshape(1, 256, 3)))

    def write(self, images: np.ndarray, out: np.ndarray) -> None:
        """Scales a stack of images into `out`."""
        count, channels, height, width = out.shape
        is_rgb = images.dtype == np.uint8 and channels == 3
        if is_rgb and write_planes(images, self._table, out):
            return
        step = max(1, _CACHED_VALUES // out[0].size)
        for start in range(0, count, step):
            pixels, scaled = images[start : start + step], out[start : start + step]
            if is_rgb:
                import cv2  # The op that made this scaling has imported it.

                # Several times quicker than NumPy's strided copy.
                planes = np.empty((3, len(pixels) * height, width), np.uint8)
                cv2.split(pixels.reshape(-1, width, 3), list(planes))
                scaled[...] = planes.reshape(3, -1, height, width).swapaxes(0, 1)
            else:
                scaled[...] = pixels.reshape(-1, height, width, channels).transpose(0, 3, 1, 2)
            scaled -= self.offset
            scaled /= self.divisor


class Deferred(ABC):
    """An array that is not computed yet."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @abstractmethod
    def write(self, out: np.ndarray) -> None:
        """Computes the values into `out`, which is contiguous."""

    def array(self) -> np.ndarray:
        out = np.empty(self.shape, self.dtype)
        self.write(out)
        return out

    def for_device(self) -> "tuple[Deferred, Scaling | None]":
        """The image to copy to a device, and the scaling to apply there afterwards, if any."""
        return self, None


class DeferringOp(ABC):
    """The base of the built-in ops."""

    accepts_unread_files: ClassVar[bool] = False

    @abstractmethod
    def call_deferred(self, sample: Sample, rng: np.random.Generator) -> Sample:
        """Like calling the op, except that `image` may be `Deferred`, both in `sample` and in the result."""

    def __call__(self, sample: Sample, rng: np.random.Generator) -> Sample:
        return materialize(self.call_deferred(sample, rng))


def can_defer(op: object) -> TypeGuard[DeferringOp]:
    # A subclass that overrides `__call__` expects it to be called.
    return type(op).__call__ is DeferringOp.__call__


def materialize(sample: Sample) -> Sample:
    image = sample.get("image")
    return {**sample, "image": image.array()} if isinstance(image, Deferred) else sample
