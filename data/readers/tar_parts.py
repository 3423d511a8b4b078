"""Which part of a sample in a shard becomes which field, and how it is decoded."""

import gzip
import io
import json
import warnings
from collections import Counter
from collections.abc import Callable, Mapping

import msgspec
import numpy as np

KEY = "__key__"
# Each field's name, and the endings that it may have, in order of preference.
Fields = dict[str, tuple[str, ...]]

_PHOTOS = ("jpg", "jpeg", "jfif", "jpe", "webp")
_IMAGES = (*_PHOTOS, "png", "bmp", "tif", "tiff", "gif", "ppm", "pgm", "pbm", "pnm")
_INTEGERS = ("cls", "cls2", "index", "inx", "id")


def is_integer(ending: str) -> bool:
    return ending.rpartition(".")[2] in _INTEGERS


def decoder(ending: str) -> Callable[[bytes], object] | None:
    """As in webdataset's `decode()`, but for pickles: those can run code, so like images they stay bytes."""
    inner, _, last = ending.rpartition(".")
    if last == "gz" and inner:
        decode = decoder(inner) or bytes
        return lambda data: decode(gzip.decompress(data))
    return _integer if last in _INTEGERS else _DECODERS.get(last)


def _integer(data: bytes) -> int | str:
    try:
        return int(data)
    except ValueError:
        return data.decode()  # The name of a class, or an id with letters.


def _arrays(data: bytes) -> np.ndarray | dict[str, np.ndarray]:
    loaded = np.load(io.BytesIO(data), allow_pickle=False)
    return loaded if isinstance(loaded, np.ndarray) else dict(loaded)


_DECODERS: dict[str, Callable[[bytes], object]] = {
    **dict.fromkeys(("txt", "text", "transcript"), bytes.decode),
    **dict.fromkeys(("json", "jsn"), json.loads),
    **dict.fromkeys(("npy", "npz"), _arrays),
    **dict.fromkeys(("mp", "msg"), msgspec.msgpack.decode),
}


def checked_fields(fields: object) -> Fields:
    if isinstance(fields, Mapping) and fields and all(type(text) is str for pair in fields.items() for text in pair):
        return {
            name: tuple(ending.strip().lstrip(".").lower() for ending in endings.split(";"))
            for name, endings in fields.items()
        }
    raise TypeError(
        f"fields={fields!r} cannot be used. Pass a dict from names to endings, such as "
        "{'image': 'jpg;png', 'label': 'cls'}."
    )


def default_fields(kinds: Mapping[tuple[str, ...], int]) -> Fields:
    """`image`, `label`, and under its own ending each other part that most samples have. `kinds` counts samples."""
    counts: Counter[str] = Counter()
    for endings, count in kinds.items():
        counts.update(dict.fromkeys(endings, count))
    usual = [ending for ending in sorted(counts) if 2 * counts[ending] >= sum(kinds.values())]
    fields: Fields = {}
    if images := _image_endings(kinds) or _only([end for end in usual if end.rpartition(".")[2] in _IMAGES]):
        fields["image"] = images
        # A JPEG or WebP file is hardly a mask, but of a PNG and a TIFF file either may be.
        if not set(images) & set(_PHOTOS) and (
            others := [end for end in usual if end in _IMAGES and end not in images]
        ):
            warnings.warn(
                f"The samples have both .{images[0]} and .{others[0]} parts, and .{images[0]} is taken as the image. "
                f"Say which it is, as in fields={{'image': '{others[0]}', 'mask': '{images[0]}'}}.",
                stacklevel=4,
            )
    if labels := ("cls",) if "cls" in counts else _only([end for end in usual if end.endswith(".cls")]):
        fields["label"] = labels
    taken = {*images, *labels}
    fields |= {ending: (ending,) for ending in usual if ending not in taken and ending not in fields}
    if not fields:
        raise ValueError(
            f"The shards' samples have no ending in common: some have {', '.join(sorted(counts)[:8])}. A sample's "
            "name ends at its first dot. Rename the files, or choose parts with fields={'name': 'ending'}."
        )
    used = {ending for endings in fields.values() for ending in endings}
    if rare := sorted({end for endings in kinds if used.intersection(endings) for end in endings} - used):
        warnings.warn(
            f"Only some samples in the shards have the parts {', '.join(rare[:8])}, so those parts are left out. "
            "Choose the parts with fields={'name': 'ending'}.",
            stacklevel=4,
        )
    return fields


def _image_endings(kinds: Mapping[tuple[str, ...], int]) -> tuple[str, ...]:
    """Formats may differ between samples. One beside a preferred format, as a mask does, is not the image."""
    found = [[ending for ending in _IMAGES if ending in endings] for endings in kinds]
    seconds = {ending for endings in found for ending in endings[1:]}
    return tuple(ending for ending in _IMAGES if ending not in seconds and any(ending in each for each in found))


def _only(endings: list[str]) -> tuple[str, ...]:
    return tuple(endings) if len(endings) == 1 else ()
