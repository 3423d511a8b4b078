"""From the bytes of an image file to pixels."""

from dataclasses import dataclass, field

import numpy as np

from restrike.data import checks
from restrike.data.deferred import Deferred, DeferringOp, UnreadFile
from restrike.data.images.cache import PixelCache
from restrike.data.images.decoding import MAX_PIXELS, open_image
from restrike.data.images.view import ImageView
from restrike.data.ops.image_field import decoded_masks, image_of
from restrike.data.types import Sample


@dataclass(frozen=True, kw_only=True)
class Decode(DeferringOp):
    """Decodes `image` to uint8 RGB of shape [height, width, 3].

    The format is detected from the content. Grey, palette and CMYK images become RGB, alpha is dropped, and 16-bit
    values keep their high byte. Masks that are declared by now are decoded too.

    >>> import cv2
    >>> png = cv2.imencode(".png", np.zeros((2, 4), np.uint8))[1].tobytes()
    >>> Decode()({"image": png}, np.random.default_rng(0))["image"].shape
    (2, 4, 3)

    Args:
        cache_bytes: How much memory may hold decoded images for later epochs. It changes no result.
        max_pixels: An image with more pixels than this is refused before it is decoded.
        exif_rotation: Whether an image is turned as its EXIF data says.
    """

    accepts_unread_files = True

    cache_bytes: int = 0
    max_pixels: int = MAX_PIXELS
    exif_rotation: bool = True
    _cache: PixelCache | None = field(default=None, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        checks.whole_number("max_pixels", self.max_pixels, least=1)
        checks.flags(exif_rotation=self.exif_rotation)
        if capacity := checks.whole_number("cache_bytes", self.cache_bytes, least=0):
            object.__setattr__(self, "_cache", PixelCache(capacity))

    def call_deferred(self, sample: Sample, rng: np.random.Generator) -> Sample:
        image = self.view(image_of(sample))
        if "box_format" in sample and "image_size" in sample:
            self._check_annotated_size(image.shape[:2], tuple(map(int, sample["image_size"])))
        return {**sample, "image": image, **decoded_masks(sample, image, self.exif_rotation)}

    def view(self, file: object) -> ImageView:
        """The image in `file`. A JPEG is not decoded until its pixels are wanted."""
        encoded, cache = _file_content(file), self._cache
        image = open_image(encoded, max_pixels=self.max_pixels, exif_rotation=self.exif_rotation, cache=cache)
        return ImageView.of(image)

    def _check_annotated_size(self, actual: tuple[int, ...], annotated: tuple[int, ...]) -> None:
        if actual == annotated:
            return
        cure = "Correct its width and height in the annotations, and its boxes if the image was resized."
        if actual == annotated[::-1]:
            cure += (
                f" If the labelling tool {'ignored' if self.exif_rotation else 'applied'} EXIF rotation, "
                f"use ops.Decode(exif_rotation={not self.exif_rotation})."
            )
        raise ValueError(
            f"the image is {actual[1]} x {actual[0]} pixels and was annotated as {annotated[1]} x {annotated[0]}, "
            f"so its boxes would be misplaced. {cure}"
        )


def _file_content(image: object) -> bytes | UnreadFile:
    if isinstance(image, UnreadFile):
        return image
    if isinstance(image, np.ndarray | Deferred) and (len(image.shape) != 1 or image.dtype != np.uint8):
        raise TypeError(f"'image' is already an array of shape {image.shape}. Leave ops.Decode() out.")
    if not isinstance(image, bytes | bytearray | memoryview | np.ndarray):
        raise TypeError(f"'image' is a {type(image).__name__}. Give the bytes of an image file.")
    return bytes(image)
