"""From the bytes of an image file to pixels."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import simplejpeg

from restrike.data.ops.exif import upright
from restrike.data.ops.image_field import image_of

_JPEG_START, _JPEG_SCAN, _JPEG_END = b"\xff\xd8", b"\xff\xda", b"\xff\xd9"
# libjpeg's words for pixels that are lost, which OpenCV would fill with grey.
_LOST_PIXELS = ("premature end", "bad huffman code", "bad arithmetic code", "instead of rst")


@dataclass(frozen=True)
class Decode:
    """Decodes `image` to uint8 RGB of shape [height, width, 3], turned as its EXIF data says.

    The format is told from the content. Grey, palette and CMYK images become RGB, alpha is dropped, and 16-bit
    values keep their high byte.
    """

    def __call__(self, sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        encoded = _encoded_bytes(image_of(sample))
        decode = _decode_jpeg if encoded.startswith(_JPEG_START) else _decode_with_opencv
        return {**sample, "image": decode(encoded)}


def _encoded_bytes(image: Any) -> bytes:
    if isinstance(image, np.ndarray):
        if image.ndim != 1 or image.dtype != np.uint8:
            raise TypeError(f"'image' is already an array of shape {image.shape}. Leave ops.Decode() out.")
    elif not isinstance(image, bytes | bytearray | memoryview):
        raise TypeError(f"'image' is a {type(image).__name__}. Give the bytes of an image file.")
    if len(image) == 0:
        raise _unreadable("it is empty")
    return bytes(image)


def _decode_jpeg(encoded: bytes) -> np.ndarray:
    try:
        pixels = simplejpeg.decode_jpeg(encoded, colorspace="RGB", strict=True)
    except ValueError as error:
        cut_short = encoded.rfind(_JPEG_END) <= encoded.rfind(_JPEG_SCAN)
        if cut_short or any(words in str(error).lower() for words in _LOST_PIXELS):
            raise _unreadable(f"it is cut short or damaged ({error})") from error
        # Real data sets hold whole JPEGs that simplejpeg refuses, for a rare subsampling or a few stray bytes.
        return _decode_with_opencv(encoded)
    return upright(pixels, encoded)


def _decode_with_opencv(encoded: bytes) -> np.ndarray:
    pixels = cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_COLOR)
    if pixels is None:
        raise _unreadable(f"it is damaged or of an unknown format, and starts with {encoded[:16]!r}")
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)


def _unreadable(cause: str) -> ValueError:
    return ValueError(f"the image cannot be decoded: {cause}. Replace or remove the file.")
