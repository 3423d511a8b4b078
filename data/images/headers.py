"""Reads an image file's size and orientation without decoding any pixel.

Pillow's header readers refuse files that OpenCV decodes, and no library gives the offsets in `JpegHeader`.
"""

import re
import struct
from typing import NamedTuple

_WIDTH_TAG, _HEIGHT_TAG, _ORIENTATION_TAG = 0x0100, 0x0101, 0x0112
_TIFF_INTEGERS = {3: "H", 4: "I", 16: "Q"}
_MAX_TIFF_ENTRIES = 4096
_APP1, _RESTART_INTERVAL, _START_OF_SCAN = 0xE1, 0xDD, 0xDA
_SEQUENTIAL_FRAMES, _LOSSLESS_FRAMES = (0xC0, 0xC1), (0xC3, 0xC7, 0xCB, 0xCF)
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_MARKERS = frozenset((*range(0xC0, 0xD0), *range(0xDA, 0xFF)))
_JPEG_SEGMENT = struct.Struct(">BBH")
_PNM_SIZE = re.compile(rb"P[1-6](?:\s|#[^\n]*\n)+(\d{1,10})(?:\s|#[^\n]*\n)+(\d{1,10})")


class JpegHeader(NamedTuple):
    height: int
    width: int
    orientation: int
    # Where the height is stored, if decoding can stop early: the file has one scan and no restart markers.
    height_offset: int | None
    # Where the pixels start, after any thumbnail.
    scan_offset: int
    # Whether every component has every row, so that no row's colour is interpolated from its neighbours.
    full_rows: bool
    is_lossless: bool


def jpeg_header(jpeg: bytes, exif_rotation: bool) -> JpegHeader | None:
    frame = exif = None
    one_scan, position = True, 2
    while position + 4 <= len(jpeg):
        start, marker, length = _JPEG_SEGMENT.unpack_from(jpeg, position)
        if start != 0xFF or marker not in _MARKERS:  # Stray bytes, which libjpeg skips too.
            one_scan = False
            if (position := jpeg.find(b"\xff", position + 1)) < 0:
                break
            continue
        body = position + 4
        position = body + length - 2 if length > 2 else body
        if marker in _FRAMES and frame is None:
            frame = body
            one_scan &= marker in _SEQUENTIAL_FRAMES
        elif marker == _APP1 and exif is None and jpeg.startswith(b"Exif\0", body):
            exif = jpeg[body + 6 : position]
        elif marker == _RESTART_INTERVAL:
            one_scan &= not any(jpeg[body:position])
        elif marker == _START_OF_SCAN:
            if frame is None or frame + 6 > body or body >= len(jpeg):
                return None
            height, width, components = struct.unpack_from(">HHB", jpeg, frame + 1)
            one_scan &= components == jpeg[body] and components in (1, 3)
            orientation = _tiff_tags(exif).get(_ORIENTATION_TAG, 1) if exif and exif_rotation else 1
            orientation = orientation if 1 <= orientation <= 8 else 1
            full_rows = jpeg[frame + 7 : frame + 6 + 3 * components : 3] == b"\x11" * components
            height_offset, is_lossless = frame + 1 if one_scan else None, jpeg[frame - 3] in _LOSSLESS_FRAMES
            return JpegHeader(height, width, orientation, height_offset, position, full_rows, is_lossless)
    return None


def stored_size(encoded: bytes) -> tuple[int, int] | None:
    """(height, width) of a PNG, WebP, BMP, TIFF, GIF or PNM file, or None if it is none of them."""
    try:
        width, height = _width_and_height(encoded)
    except (struct.error, LookupError):
        return None
    return abs(height), abs(width)  # A BMP stored from the top down has a negative height.


def _width_and_height(encoded: bytes) -> tuple[int, ...]:
    if encoded.startswith(b"\x89PNG"):
        return struct.unpack_from(">II", encoded, 16)
    if encoded.startswith(b"RIFF") and encoded.startswith(b"WEBP", 8):
        return _webp_width_and_height(encoded)
    if encoded.startswith(b"BM"):
        return struct.unpack_from("<HH" if encoded[14] == 12 else "<ii", encoded, 18)
    if encoded.startswith(b"GIF8"):
        return struct.unpack_from("<HH", encoded, 6)
    if encoded.startswith((b"II", b"MM")):
        tags = _tiff_tags(encoded)
        return tags[_WIDTH_TAG], tags[_HEIGHT_TAG]
    if size := _PNM_SIZE.match(encoded):
        return int(size[1]), int(size[2])
    raise LookupError


def _webp_width_and_height(webp: bytes) -> tuple[int, int]:
    if webp.startswith(b"VP8X", 12):
        return int.from_bytes(webp[24:27], "little") + 1, int.from_bytes(webp[27:30], "little") + 1
    if webp.startswith(b"VP8L", 12):
        (bits,) = struct.unpack_from("<I", webp, 21)
        return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    width, height = struct.unpack_from("<HH", webp, 26)
    return width & 0x3FFF, height & 0x3FFF


def _tiff_tags(tiff: bytes) -> dict[int, int]:
    """The integers in the first directory of a TIFF or BigTIFF file, or of EXIF data, which has the same layout."""
    endian = "<" if tiff.startswith(b"II") else ">"
    big = b"+" in tiff[2:4]
    start, count, entry = (
        struct.Struct(endian + layout) for layout in (("8xQ", "Q", "HHQ8s") if big else ("4xI", "H", "HHI4s"))
    )
    tags: dict[int, int] = {}
    try:
        (directory,) = start.unpack_from(tiff)
        for place in range(min(count.unpack_from(tiff, directory)[0], _MAX_TIFF_ENTRIES)):
            tag, kind, _, value = entry.unpack_from(tiff, directory + count.size + entry.size * place)
            if kind in _TIFF_INTEGERS and tag in (_WIDTH_TAG, _HEIGHT_TAG, _ORIENTATION_TAG):
                tags.setdefault(tag, struct.unpack_from(endian + _TIFF_INTEGERS[kind], value)[0])
    except (struct.error, OverflowError):
        pass  # Damaged metadata is no reason to refuse good pixels.
    return tags
