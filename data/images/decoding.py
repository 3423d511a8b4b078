"""From the bytes of an image file to uint8 RGB pixels."""

import hashlib
import re
from collections.abc import Hashable

import cv2
import numpy as np
import simplejpeg

from restrike.data.deferred import BrokenImageError, UnreadFile
from restrike.data.images.cache import PixelCache
from restrike.data.images.extensions import Window, decode_window
from restrike.data.images.headers import JpegHeader, jpeg_header, stored_size

MAX_PIXELS = 2**27

_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
# Any marker but a restart ends the data of a scan.
_END_OF_SCAN = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
# libjpeg's messages that mean pixels are missing. OpenCV would silently fill those with grey.
_LOST_PIXELS = ("premature end", "bad huffman code", "bad arithmetic code", "instead of rst")
# libjpeg's message when it has written every row and finds more data, as it does after we lower the height. It reports
# only its first warning, so this one also says that no row was damaged.
_DATA_LEFT_OVER = "extraneous bytes before marker 0xd9"
# Put where the last pixel goes. Rows are written from the top, so if it is overwritten then all of them were.
_UNWRITTEN = b"\x01\xfe\x03"
# The colour of a row is interpolated from the rows around it.
_CONTEXT_ROWS = 4
# simplejpeg is asked for a size, not a scale, and below this many pixels a side two scales can give the same size.
_MIN_REDUCED_SIDE = 8
_OPENCV_REDUCTIONS = {
    1: cv2.IMREAD_COLOR,
    2: cv2.IMREAD_REDUCED_COLOR_2,
    4: cv2.IMREAD_REDUCED_COLOR_4,
    8: cv2.IMREAD_REDUCED_COLOR_8,
}
# EXIF orientations whose pixels are to be transposed, and then reversed along an axis.
_TRANSPOSED, _ROWS_REVERSED, _COLUMNS_REVERSED = (5, 6, 7, 8), (3, 4, 7, 8), (2, 3, 6, 7)


def open_image(
    file: bytes | UnreadFile,
    *,
    max_pixels: int = MAX_PIXELS,
    exif_rotation: bool = True,
    cache: PixelCache | None = None,
) -> "Jpeg | np.ndarray":
    """A JPEG that is still to be decoded, or the pixels of any other format. Cached pixels must not be written to."""
    key: Hashable = None
    if cache is not None:
        # Bytes are keyed by a hash and not by the sample's index, since they may differ from epoch to epoch.
        key = file.path if isinstance(file, UnreadFile) else hashlib.sha256(file).digest()
        if (cached := cache.get(key)) is not None:
            return Jpeg(file, cached, cache, key) if isinstance(cached, JpegHeader) else cached
    encoded = _read(file)
    header = jpeg_header(encoded, exif_rotation) if encoded.startswith(_JPEG_START) else None
    size = stored_size(encoded) if header is None else header[:2]
    if size is None or 0 in size:
        raise _format_error(encoded)
    if size[0] * size[1] > max_pixels:
        raise BrokenImageError(
            f"the image has {size[1]} x {size[0]} pixels, more than the limit of {max_pixels:,}",
            "Shrink the file, or pass a higher ops.Decode(max_pixels=...).",
        )
    if header is not None:
        if cache is not None:
            cache.add(key, header, 0)
        return Jpeg(encoded, header, cache, key)
    pixels = _decode_with_opencv(encoded, cv2.IMREAD_COLOR | (0 if exif_rotation else cv2.IMREAD_IGNORE_ORIENTATION))
    if cache is not None:
        cache.add(key, pixels, pixels.nbytes)
    return pixels


def check_decodes(encoded: bytes) -> None:
    """Raises what decoding the whole image would."""
    if isinstance(image := open_image(encoded), Jpeg):
        image.decode(image.max_reduction(8))  # This reads all of the data, at less cost.


class Jpeg:
    """Decodes no more rows, and at no larger a scale, than it is asked for."""

    dtype = np.dtype(np.uint8)

    def __init__(self, file: bytes | UnreadFile, header: JpegHeader, cache: PixelCache | None, key: Hashable) -> None:
        self._file, self._header, self._cache, self._key = file, header, cache, key
        height, width, self.orientation = header.height, header.width, header.orientation
        self.shape = (width, height, 3) if header.orientation in _TRANSPOSED else (height, width, 3)

    def max_reduction(self, shrinkage: float) -> int:
        """The largest factor that libjpeg may divide each side by, if the image is to shrink by `shrinkage` anyway."""
        if self._header.is_lossless:  # libjpeg would ignore the factor, and write past the end of the array.
            return 1
        most = min(shrinkage, min(self.shape[:2]) / _MIN_REDUCED_SIDE)
        return 8 if most >= 8 else 4 if most >= 4 else 2 if most >= 2 else 1

    def margins(self, reduction: int) -> tuple[int, int]:
        """The full-scale rows and columns of padding that rounding up adds, where an EXIF flip puts them first."""
        orientation = self._header.orientation
        return (
            -self.shape[0] % reduction if orientation in _ROWS_REVERSED else 0,
            -self.shape[1] % reduction if orientation in _COLUMNS_REVERSED else 0,
        )

    def decode(self, reduction: int = 1, window: Window | None = None) -> np.ndarray:
        """The upright image with each side divided by `reduction`, or the `window` of that."""
        header, cache, key = self._header, self._cache, (self._key, reduction)
        if cache is not None:
            if isinstance(cached := cache.get(key), np.ndarray):
                return cropped(cached, window)
            if not cache.has_room(_ceil_div(header.height, reduction) * _ceil_div(header.width, reduction) * 3):
                cache = None
        if window is not None and cache is None and header.orientation == 1 and header.height_offset is not None:
            return self._decode_window(window, reduction)
        pixels = _upright(self._decode_stored(_read(self._file), header.height, reduction), header.orientation)
        if cache is not None:
            cache.add(key, pixels, pixels.nbytes)
        return cropped(pixels, window)

    def _decode_window(self, window: Window, reduction: int) -> np.ndarray:
        top, left, rows, columns = window
        bottom = top + rows + (0 if self._header.full_rows else _CONTEXT_ROWS)
        height = min(self._header.height, max(bottom, _MIN_REDUCED_SIDE) * reduction)
        encoded = _read(self._file)
        # Both ways read down to `height`, so that they notice the same damage.
        if reduction == 1 and (pixels := decode_window(encoded, (top, left, height - top, columns))) is not None:
            return pixels[:rows]
        return cropped(self._decode_stored(encoded, height, reduction), window)

    def _decode_stored(self, whole: bytes, height: int, reduction: int) -> np.ndarray:
        encoded, offset = whole, self._header.height_offset
        if offset is not None and height < self._header.height:
            # libjpeg stops where the header says that the image ends, which simplejpeg has no other way to ask for.
            encoded = b"".join((encoded[:offset], height.to_bytes(2, "big"), memoryview(encoded)[offset + 2 :]))
        rows, columns = _ceil_div(height, reduction), _ceil_div(self._header.width, reduction)
        pixels = np.empty((rows, columns, 3), np.uint8)
        last_pixel = pixels.data.cast("B")[-3:]
        last_pixel[:] = _UNWRITTEN
        scale = {"min_height": rows, "min_width": columns} if reduction > 1 else {}
        try:
            if offset is None:
                return simplejpeg.decode_jpeg(encoded, "RGB", strict=True, **scale)
            simplejpeg.decode_jpeg(encoded, "RGB", buffer=pixels, strict=True, **scale)
        except ValueError as error:
            if offset is None or _DATA_LEFT_OVER not in str(error) or last_pixel == _UNWRITTEN:
                _refuse_lost_pixels(encoded, self._header, error)
                # Real data sets hold whole JPEGs that simplejpeg refuses, for a rare subsampling or a few stray bytes.
                return _decode_with_opencv(whole, _OPENCV_REDUCTIONS[reduction] | cv2.IMREAD_IGNORE_ORIENTATION)
        return pixels


def cropped(pixels: np.ndarray, window: Window | None) -> np.ndarray:
    if window is None:
        return pixels
    top, left, rows, columns = window
    return pixels[top : top + rows, left : left + columns]


def _refuse_lost_pixels(encoded: bytes, header: JpegHeader, error: ValueError) -> None:
    # The end marker need not be last in the file, since phones append videos there.
    truncated = encoded.find(_JPEG_END, header.scan_offset) < 0
    for message in (str(error), _message_of_first_scan(encoded, header)):
        if truncated or any(words in message.lower() for words in _LOST_PIXELS):
            raise _decode_error(f"it is cut short or damaged ({message})") from error


def _message_of_first_scan(encoded: bytes, header: JpegHeader) -> str:
    """An error in what follows a scan replaces the warning about the scan, and OpenCV lets that error pass."""
    end = _END_OF_SCAN.search(encoded, header.scan_offset)
    try:
        if end is not None and end[0] != _JPEG_END:
            simplejpeg.decode_jpeg(encoded[: end.start()] + _JPEG_END, "RGB", strict=True)
    except ValueError as error:
        return str(error)
    return ""


def _read(file: bytes | UnreadFile) -> bytes:
    return file.read() if isinstance(file, UnreadFile) else file


def _ceil_div(side: int, reduction: int) -> int:
    return -(-side // reduction)


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in _TRANSPOSED:
        pixels = cv2.transpose(pixels)
    if orientation in _ROWS_REVERSED:
        pixels = cv2.flip(pixels, 0)
    if orientation in _COLUMNS_REVERSED:
        pixels = cv2.flip(pixels, 1)
    return pixels


def _decode_with_opencv(encoded: bytes, flags: int) -> np.ndarray:
    try:
        pixels = cv2.imdecode(np.frombuffer(encoded, np.uint8), flags)
    except cv2.error as error:
        raise _decode_error(f"OpenCV refuses it ({str(error).strip()})") from error
    if pixels is None:
        raise _format_error(encoded)
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, pixels)


def _format_error(encoded: bytes) -> BrokenImageError:
    if not encoded:
        return _decode_error("it is empty")
    return _decode_error(f"it is damaged or of an unknown format, and starts with {encoded[:16]!r}")


def _decode_error(cause: str) -> BrokenImageError:
    return BrokenImageError(
        f"the image cannot be decoded: {cause}", "Replace or remove the file, or give the reader skip_broken=True."
    )
