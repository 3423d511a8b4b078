"""From pixels to a network's input."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from restrike.data.ops.image_field import pixels_of


@dataclass(frozen=True)
class Normalize:
    """Makes `image` float32 of shape [channels, height, width], holding `(pixel - mean) / std`.

    `mean` and `std` are on the 0..1 scale: one number each, or one per channel. uint8 and uint16 pixels are brought
    to that scale first, and floats are taken to be on it.

    >>> Normalize(0.5, 0.5)({"image": np.array([[0, 255]], np.uint8)}, np.random.default_rng(0))["image"].tolist()
    [[[-1.0, 1.0]]]
    """

    mean: float | Sequence[float]
    std: float | Sequence[float]

    def __post_init__(self) -> None:
        mean, std = _per_channel("mean", self.mean), _per_channel("std", self.std)
        if max(mean) > 1:
            raise ValueError(f"mean={self.mean!r} is not on the 0..1 scale. Divide mean and std by 255.")
        if min(std) <= 0:
            raise ValueError(f"std={self.std!r} cannot be divided by. Pass numbers above 0.")
        if len(mean) != len(std) and 1 not in (len(mean), len(std)):
            raise ValueError(f"mean has {len(mean)} values and std has {len(std)}. Pass one of each per channel.")
        object.__setattr__(self, "mean", mean)
        object.__setattr__(self, "std", std)

    def __call__(self, sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        pixels = np.atleast_3d(pixels_of(sample))
        mean, std = (np.array(values, np.float32).reshape(-1, 1, 1) for values in (self.mean, self.std))
        if (given := max(len(mean), len(std))) not in (1, pixels.shape[2]):
            raise ValueError(
                f"mean and std are for {given} channels, and 'image' has {pixels.shape[2]}. "
                "Pass one value per channel, or convert the image."
            )
        white = _white(pixels.dtype)
        image = pixels.transpose(2, 0, 1).astype(np.float32, order="C")
        image -= mean * white
        image /= std * white
        return {**sample, "image": image}


def _per_channel(name: str, values: Any) -> tuple[float, ...]:
    array = np.atleast_1d(values)
    if array.dtype.kind not in "iuf" or array.ndim != 1 or array.size == 0 or not np.isfinite(array).all():
        raise ValueError(f"{name}={values!r} cannot be used. Pass a finite number, or a list with one per channel.")
    return tuple(map(float, array))


def _white(dtype: np.dtype) -> np.float32:
    if dtype.kind in "fb":
        return np.float32(1)
    if dtype.name not in ("uint8", "uint16"):
        raise TypeError(f"'image' is {dtype}, whose scale is unknown. Convert it to uint8, or to floats from 0 to 1.")
    return np.float32(np.iinfo(dtype).max)
