"""From pixels to a network's input."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from restrike.data import checks
from restrike.data.deferred import Deferred, DeferringOp, Scaling
from restrike.data.images.view import ImageView
from restrike.data.ops.image_field import view_of
from restrike.data.types import Sample

_BYTE, _FLOAT = np.dtype(np.uint8), np.dtype(np.float32)


@dataclass(frozen=True)
class Normalize(DeferringOp):
    """Makes `image` float32 of shape [channels, height, width], holding `(pixel - mean) / std`.

    uint8 and uint16 pixels are first brought to a scale from 0 to 1, and floats are taken to be on it.

    >>> Normalize(0.5, 0.5)({"image": np.array([[0, 255]], np.uint8)}, np.random.default_rng(0))["image"].tolist()
    [[[-1.0, 1.0]]]

    Args:
        mean: What is subtracted, on the scale from 0 to 1: one number, or one per channel.
        std: What the difference is divided by, given in the same way.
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

    def call_deferred(self, sample: Sample, rng: np.random.Generator) -> Sample:
        return {**sample, "image": self.of(view_of(sample))}

    def of(self, view: ImageView) -> Deferred:
        return _Normalized(view, _scaling(self.mean, self.std, view.dtype))

    def scaling(self, dtype: np.dtype) -> Scaling:
        return _scaling(self.mean, self.std, dtype)


@lru_cache(maxsize=64)
def _scaling(mean: tuple[float, ...], std: tuple[float, ...], dtype: np.dtype) -> Scaling:
    """Cached, so that a device stage sees one object for all batches and copies its values only once."""
    if dtype.kind not in "fb" and dtype.name not in ("uint8", "uint16"):
        raise TypeError(f"'image' is {dtype}, whose scale is unknown. Convert it to uint8, or to floats from 0 to 1.")
    white = np.float32(1 if dtype.kind in "fb" else np.iinfo(dtype).max)
    return Scaling(*(np.array(values, np.float32).reshape(-1, 1, 1) * white for values in (mean, std)))


class _Normalized(Deferred):
    def __init__(self, view: ImageView, scaling: Scaling) -> None:
        channels = view.shape[2] if len(view.shape) == 3 else 1
        if (given := max(len(scaling.offset), len(scaling.divisor))) not in (1, channels):
            raise ValueError(
                f"mean and std are for {given} channels, and 'image' has {channels}. "
                "Pass one value per channel, or convert the image."
            )
        self._view, self._scaling = view, scaling
        self.shape, self.dtype = (channels, view.height, view.width), _FLOAT

    def write(self, out: np.ndarray) -> None:
        self._scaling.write(self._view.pixels()[None], out[None])

    def for_device(self) -> tuple[Deferred, Scaling | None]:
        return (self._view, self._scaling) if self._view.dtype == _BYTE else (self, None)
