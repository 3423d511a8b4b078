"""Turns a JPEG's pixels the way that its EXIF data says, which simplejpeg leaves to its caller."""

import struct

import numpy as np

_APP1, _START_OF_SCAN, _PADDING = 0xE1, 0xDA, 0xFF
_ORIENTATION_TAG = 0x0112


def upright(pixels: np.ndarray, jpeg: bytes) -> np.ndarray:
    orientation = _orientation(jpeg)
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return np.ascontiguousarray(pixels)


def _orientation(jpeg: bytes) -> int | None:
    tiff = _exif_segment(jpeg)
    endian = "<" if tiff.startswith(b"II") else ">"
    try:
        (directory,) = struct.unpack_from(endian + "I", tiff, 4)
        (entries,) = struct.unpack_from(endian + "H", tiff, directory)
        for entry in range(entries):
            tag, kind, _, value = struct.unpack_from(endian + "HHI4s", tiff, directory + 2 + 12 * entry)
            if tag == _ORIENTATION_TAG:
                # The standard asks for a short, and some cameras write a long.
                return struct.unpack_from(endian + ("I" if kind == 4 else "H"), value)[0]
    except struct.error:
        pass  # Missing or damaged metadata is no reason to refuse good pixels.
    return None


def _exif_segment(jpeg: bytes) -> bytes:
    start = 2
    while start + 4 <= len(jpeg) and jpeg[start] == 0xFF and (marker := jpeg[start + 1]) != _START_OF_SCAN:
        if marker == _PADDING:
            start += 1
            continue
        end = start + 2 + int.from_bytes(jpeg[start + 2 : start + 4], "big")
        if marker == _APP1 and jpeg.startswith(b"Exif\0", start + 4):
            return jpeg[start + 10 : end]
        start = end
    return b""
