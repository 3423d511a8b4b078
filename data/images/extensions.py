"""The two optional C extensions. Each gives the bytes that the Python code gives without it, in less time."""

import importlib
import os
from functools import cache
from types import ModuleType

import numpy as np

# (top, left, height, width)
Window = tuple[int, int, int, int]


def extensions_in_use() -> dict[str, bool]:
    """Says which of the optional C extensions this process uses. They change the speed of image ops, never a result.

    `jpeg_window` decodes only the crop of a JPEG, and `planes` normalises RGB pixels in one pass.

    >>> sorted(extensions_in_use())
    ['jpeg_window', 'planes']
    """
    return {"jpeg_window": _window_decoder() is not None, "planes": _load("planes") is not None}


def decode_window(jpeg: bytes, window: Window) -> np.ndarray | None:
    """The RGB pixels of a window of a sequential JPEG. None if the file is unusual or damaged, or with no extension."""
    decoder = _window_decoder()
    return None if decoder is None else _decode(decoder, jpeg, window)


def write_planes(images: np.ndarray, table: np.ndarray, out: np.ndarray) -> bool:
    """Fills `out` with `table[channel, pixel]` for a stack of RGB images, and says whether it could."""
    if (planes := _load("planes")) is None or not out.flags.c_contiguous or not out.size:
        return False
    planes.look_up(np.ascontiguousarray(images), table, out, out.shape[2] * out.shape[3])
    return True


def _decode(decoder: ModuleType, jpeg: bytes, window: Window) -> np.ndarray | None:
    rows, columns = window[2:]
    pixels = np.empty((rows, columns + decoder.SPARE_COLUMNS, 3), np.uint8)
    start = decoder.decode(jpeg, window, pixels)
    return None if start is None else pixels[:, start : start + columns]


@cache
def _window_decoder() -> ModuleType | None:
    """The system's libjpeg is another build than simplejpeg's, so it is used only if the two agree on a sample."""
    if (decoder := _load("jpeg_window")) is None:
        return None
    import simplejpeg  # Pipelines of arrays never need it.

    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    for subsampling in ("444", "422", "420", "Gray"):
        jpeg = simplejpeg.encode_jpeg(noise, colorsubsampling=subsampling)
        pixels = _decode(decoder, jpeg, (33, 21, 20, 27))
        if pixels is None or not np.array_equal(pixels, simplejpeg.decode_jpeg(jpeg)[33:53, 21:48]):
            return None
    return decoder


@cache
def _load(name: str) -> ModuleType | None:
    if os.environ.get("RESTRIKE_NO_EXTENSIONS"):
        return None
    try:
        return importlib.import_module(f"restrike.data.images.{name}")
    except ImportError:  # It was not built, or its library is not on this machine.
        return None
