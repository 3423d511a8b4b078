"""Takes the image out of a sample, and raises a clear error if it is missing or of the wrong kind."""

import numpy as np

from restrike.data.deferred import Deferred
from restrike.data.images.view import ImageView
from restrike.data.types import Sample
from restrike.data.values import as_numpy

_MAX_CHANNELS = 4


def image_of(sample: Sample) -> object:
    if "image" not in sample:
        raise ValueError(f"the sample has no field 'image', only {list(sample)}. Give the image that name.")
    return as_numpy(sample["image"])


def view_of(sample: Sample) -> ImageView:
    """The decoded image, as [height, width] or [height, width, channels]."""
    image = image_of(sample)
    if isinstance(image, ImageView):
        return image
    if isinstance(image, bytes | bytearray | memoryview):
        raise TypeError("'image' is still encoded. Put ops.Decode() before this op.")
    if not isinstance(image, np.ndarray | Deferred):
        raise TypeError(f"'image' is a {type(image).__name__}. Give an array of pixels.")
    if len(image.shape) not in (2, 3) or 0 in image.shape:
        raise ValueError(f"'image' has shape {image.shape}. Give [height, width] or [height, width, channels].")
    if len(image.shape) == 3 and image.shape[0] <= _MAX_CHANNELS < image.shape[2]:
        raise ValueError(
            f"'image' has shape {image.shape}, which looks like [channels, height, width]. Put the channels last, "
            "and use ops.Normalize after every other image op."
        )
    return ImageView.of(image.array() if isinstance(image, Deferred) else image)
