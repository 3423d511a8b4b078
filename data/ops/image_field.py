"""Takes the image out of a sample, with a word on what is wrong if it is not there or not ready."""

from typing import Any

import numpy as np

from restrike.data.values import as_numpy

_MOST_CHANNELS = 4


def image_of(sample: dict[str, Any]) -> Any:
    if "image" not in sample:
        raise ValueError(f"the sample has no field 'image', only {list(sample)}. Give the image that name.")
    return as_numpy(sample["image"])


def pixels_of(sample: dict[str, Any]) -> np.ndarray:
    """The decoded image, as [height, width] or [height, width, channels]."""
    image = image_of(sample)
    if isinstance(image, bytes | bytearray | memoryview):
        raise TypeError("'image' is still encoded. Put ops.Decode() before this op.")
    if not isinstance(image, np.ndarray):
        raise TypeError(f"'image' is a {type(image).__name__}. Give an array of pixels.")
    if image.ndim not in (2, 3) or image.size == 0:
        raise ValueError(f"'image' has shape {image.shape}. Give [height, width] or [height, width, channels].")
    if image.ndim == 3 and image.shape[0] <= _MOST_CHANNELS < image.shape[2]:
        raise ValueError(
            f"'image' has shape {image.shape}, which looks like [channels, height, width]. Put the channels last, "
            "and use ops.Normalize after every other image op."
        )
    return image
