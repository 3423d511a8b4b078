"""From a mask file, or the values stored in one, to a class for each pixel."""

import io
import re
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from restrike.data import checks

if TYPE_CHECKING:
    import PIL.Image

# Pillow reads these without scaling their values. OpenCV is no use here, since it replaces a palette's indices.
_FORMATS = ("PNG", "TIFF", "BMP", "GIF", "WEBP", "JPEG")
_ORIENTATION_TAG = 0x0112
_COLOUR = re.compile(r"#[0-9a-fA-F]{6}")
_MAX_NAMED = 5


class ValueTable:
    """Turns what a mask stores into classes, by a `mapping` of values or colours, by a `threshold`, or not at all."""

    def __init__(self, field: str, mapping: object, others: int | None, threshold: float | None) -> None:
        self.field, self.threshold, self._others = field, threshold, others
        self.maps, self.by_colour = mapping is not None, False
        if threshold is not None:
            checks.real_number("threshold", threshold, least=0)
        if threshold is not None and self.maps:
            raise ValueError("threshold= and mapping= both say what the values mean. Pass one of them.")
        if others is not None and not self.maps:
            raise ValueError("others= is the class of the values that mapping= leaves out. Pass mapping= too.")
        if mapping is None:
            return
        if not isinstance(mapping, Mapping) or not mapping or len({_is_colour(key) for key in mapping}) > 1:
            raise ValueError(
                f"mapping={mapping!r} cannot be used. Pass a dict that gives the class of each stored value, such as "
                "{0: 0, 255: 1}, or else of each colour, such as {(0, 0, 0): 0, '#804080': 1}."
            )
        self.by_colour = _is_colour(next(iter(mapping)))
        entries = sorted((_key_number(key), _int32(f"mapping[{key!r}]", value)) for key, value in mapping.items())
        self._keys = np.array([key for key, _ in entries])
        classes = [*(value for _, value in entries), 0 if others is None else _int32("others", others)]
        self._classes = np.array(classes, np.uint8 if 0 <= min(classes) <= max(classes) <= 255 else np.int32)

    def classes_of(self, stored: np.ndarray) -> np.ndarray:
        if self.threshold is not None:
            return (stored > self.threshold).astype(np.uint8)
        if not self.maps:
            return stored
        if self.by_colour:
            if stored.ndim != 3 or stored.shape[2] not in (3, 4) or stored.dtype.kind not in "iu":
                raise ValueError(
                    f"mapping= has colours, and {self.field!r} is {stored.dtype} of shape {stored.shape}. "
                    "Give RGB integers of shape [height, width, 3], or map the stored values in place of colours."
                )
            stored = _colour_numbers(stored)
        # A mask is mostly long runs of one value, and each run is looked up once.
        flat = stored.reshape(-1)
        starts = np.flatnonzero(np.concatenate([[True], flat[1:] != flat[:-1]]))
        values = flat[starts]
        places = np.searchsorted(self._keys, values).clip(max=len(self._keys) - 1)
        unlisted = self._keys[places] != values
        if self._others is None and unlisted.any():
            raise ValueError(
                f"{self.field!r} has {_name_values(values[unlisted], self.by_colour)}, which mapping= does not list. "
                "Add them, or give all such pixels one class with others=, such as the ignore value."
            )
        places[unlisted] = -1
        return self._classes[places].repeat(np.diff(starts, append=len(flat))).reshape(stored.shape)


def read_mask(encoded: bytes, table: ValueTable, ignore: int, exif_rotation: bool | None) -> np.ndarray:
    """uint8 [height, width], or int32 for a file of wider integers. A palette file gives its indices."""
    if encoded.startswith(b"\x93NUMPY"):
        return table.classes_of(np.load(io.BytesIO(encoded), allow_pickle=False))
    field, image = table.field, _upright(table.field, encoded, exif_rotation)
    if encoded.startswith(b"\x89PNG") and encoded[24] == 16 and encoded[25] != 0:
        raise ValueError(f"{field!r} has several channels of 16 bits, and is read as 8. Save it with one channel.")
    if _is_lossy(encoded) and table.threshold is None:
        raise ValueError(
            f"{field!r} is a JPEG or a lossy WebP, which does not keep exact values. For a mask of black and white, "
            "pass threshold=127. Otherwise use the original, lossless masks."
        )
    if table.by_colour:
        return table.classes_of(np.array(image.convert("RGBA")))
    if table.threshold is not None and image.mode in ("1", "P", "RGB"):
        image = image.convert("L")
    stored = np.array(image.convert("L")).clip(max=1) if image.mode == "1" else np.array(image)
    if stored.ndim == 3:
        stored = _one_channel(field, stored)
    if stored.dtype.kind in "iu" and stored.dtype != np.uint8:
        stored = stored.astype(np.int32)  # Older versions of torch have no uint16.
    plain = not table.maps and table.threshold is None and image.mode != "P"
    if plain and ignore == 255 and stored.min() == 0 and stored.max() == 255 and not (stored % 255).any():
        warnings.warn(
            f"A file of {field!r} holds only 0 and 255, and 255 is the ignore value. If white marks the object, pass "
            "mapping={0: 0, 255: 1}.",
            stacklevel=2,
        )
    return table.classes_of(stored)


def resized_masks(masks: np.ndarray, height: int, width: int) -> np.ndarray:
    """Each new pixel takes the old one under its centre."""
    for axis, after in ((-2, height), (-1, width)):
        masks = masks.take((2 * np.arange(after) + 1) * masks.shape[axis] // (2 * after), axis)
    return masks


def fitted(field: str, mask: np.ndarray, size: tuple[int, ...], resize: bool) -> np.ndarray:
    """The mask at the image's (height, width), or an error that says why it is not."""
    if mask.shape[-2:] == size:
        return mask
    if mask.shape == (*size, 1):
        return mask[..., 0]
    (height, width), cure = size, "Check that it belongs to this image, and that no op before moved only the image."
    if mask.shape[:2] == size:
        cure = "Put its channels first, or if they are colours, pass mapping={(red, green, blue): class, ...}."
    elif mask.shape[-2:] == size[::-1]:
        cure = "If the image is turned by its EXIF data and the mask is not, use ops.Decode(exif_rotation=False)."
    elif mask.ndim >= 2 and mask.size:
        rows, columns = mask.shape[-2:]
        # The proportions may differ by as much as rounding each side can make them.
        if abs(rows * width - columns * height) < max(height + width, rows + columns):
            if resize:
                return resized_masks(mask, height, width)
            cure = "If it shows the same scene at another scale, declare it with resize=True."
    raise ValueError(f"{field!r} has shape {mask.shape}, and the image's height and width are {size}. {cure}")


def _upright(field: str, encoded: bytes, exif_rotation: bool | None) -> "PIL.Image.Image":
    from PIL import Image, ImageOps

    try:
        image = Image.open(io.BytesIO(encoded), formats=_FORMATS)
        frames, turned = getattr(image, "n_frames", 1), image.getexif().get(_ORIENTATION_TAG, 1) in range(2, 9)
        image.load()
    except (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError) as error:
        cause = f"it starts with {encoded[:16]!r}" if isinstance(error, Image.UnidentifiedImageError) else error
        raise ValueError(
            f"{field!r} cannot be decoded: {cause}. Give a whole PNG, TIFF, BMP, GIF, WebP or .npy file."
        ) from error
    if frames > 1:
        raise ValueError(f"{field!r} has {frames} pages or frames. Save one mask in each file.")
    if turned and exif_rotation is None:
        raise ValueError(
            f"the EXIF data of {field!r} says to turn it. Put ops.DeclareMask before ops.Decode, which then turns "
            "the mask and the image alike."
        )
    return ImageOps.exif_transpose(image) if turned and exif_rotation else image


def _is_lossy(encoded: bytes) -> bool:
    return encoded.startswith(b"\xff\xd8") or (encoded.startswith(b"RIFF") and b"VP8L" not in encoded)


def _one_channel(field: str, stored: np.ndarray) -> np.ndarray:
    """Many tools save a grey mask as RGB, or with alpha."""
    grey = stored[..., 0]
    if stored.shape[2] >= 3 and (stored[..., 1:3] != stored[..., :1]).any():
        raise ValueError(
            f"{field!r} is in colour, with {_name_values(_colour_numbers(stored), by_colour=True)}. "
            "Say which class each colour is: mapping={'#000000': 0, '#804080': 1, ...}."
        )
    if stored.shape[2] in (2, 4) and np.ptp(stored[..., -1]) and not np.ptp(grey):
        raise ValueError(f"{field!r} is drawn in its alpha channel only. Save that channel as a grey PNG.")
    return np.ascontiguousarray(grey)


def _colour_numbers(pixels: np.ndarray) -> np.ndarray:
    red, green, blue = (pixels[..., channel].astype(np.int32) for channel in range(3))
    return red << 16 | green << 8 | blue


def _name_values(values: np.ndarray, by_colour: bool) -> str:
    names = [f"#{value:06x}" if by_colour else str(value) for value in np.unique(values)[: _MAX_NAMED + 1].tolist()]
    more = " and more" if len(names) > _MAX_NAMED else ""
    return f"the {'colours' if by_colour else 'values'} {', '.join(names[:_MAX_NAMED])}{more}"


def _is_colour(key: object) -> bool:
    return isinstance(key, tuple) or (isinstance(key, str) and key.startswith("#"))


def _key_number(key: object) -> int:
    if isinstance(key, tuple) and len(key) == 3:
        return int.from_bytes(bytes(checks.whole_number(f"a part of {key}", v, least=0, most=255) for v in key), "big")
    if isinstance(key, str) and _COLOUR.fullmatch(key):
        return int(key[1:], 16)
    if _is_colour(key):
        raise ValueError(f"mapping= has the colour {key!r}. Write (red, green, blue) or '#rrggbb'.")
    # The keys of a JSON object are strings.
    return _int32("a key of mapping", int(key) if isinstance(key, str) and key.lstrip("-").isdecimal() else key)


def _int32(name: str, value: object) -> int:
    return checks.whole_number(name, value, least=-(2**31), most=2**31 - 1)
