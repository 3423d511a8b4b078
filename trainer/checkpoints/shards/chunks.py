"""What `.metadata` says about where each piece of each tensor is. It is a pickle, and no code from it is run."""

import math
import struct
import zlib
from dataclasses import dataclass
from typing import Any

import torch

from restrike.checkpoints.archive import unpickle_inertly
from restrike.checkpoints.shards.places import Keys

BLOCK = 2**18  # bytes under one checksum


@dataclass(frozen=True)
class Chunk:
    """One `torch.save` inside a shard's file: a box of a tensor, or in Lightning's folders also another value."""

    file: str
    offset: int
    length: int
    corner: tuple[int, ...]
    shape: tuple[int, ...]
    start: int | None  # of the tensor's bytes in the chunk. Lightning's folders have neither this nor `checksums`.
    checksums: bytes | None


@dataclass(frozen=True)
class Entry:
    keys: Keys
    chunks: list[Chunk]
    shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None  # None if it is no tensor


def checksums(content: bytes | memoryview) -> bytes:
    view = memoryview(content)
    return b"".join(struct.pack("<I", zlib.crc32(view[at : at + BLOCK])) for at in range(0, len(view), BLOCK))


def read_entries(pickled: bytes) -> dict[str, Entry]:
    """By name. Damaged bytes can raise any error."""
    metadata, entries = unpickle_inertly(pickled).parts, {}
    stored = {(key.parts["fqn"], key.parts.get("offset")): at.parts for key, at in metadata["storage_data"].items()}
    for name, described in metadata["state_dict_metadata"].items():
        keys, parts = tuple((metadata["planner_data"] or {}).get(name, [name])), described.parts
        if "chunks" not in parts:
            entries[name] = Entry(keys, [_chunk(stored[name, None], (), ())])
            continue
        boxes = [(box.parts["offsets"], box.parts["sizes"]) for box in parts["chunks"]]
        if sum(math.prod(shape) for _, shape in boxes) != math.prod(parts["size"]):
            raise ValueError(f"the chunks of {name} do not make up the tensor")
        kind = parts["properties"].parts["state"][0].name
        if not isinstance(dtype := vars(torch).get(kind.removeprefix("torch.")), torch.dtype):
            raise ValueError(f"it names the type {kind}, which this torch lacks")
        entries[name] = Entry(keys, [_chunk(stored[name, box[0]], *box) for box in boxes], parts["size"], dtype)
    return entries


def _chunk(at: dict[str, Any], corner: tuple[int, ...], shape: tuple[int, ...]) -> Chunk:
    if at.get("transform_descriptors"):
        raise ValueError("its shards are compressed, which is not supported")
    return Chunk(at["relative_path"], at["offset"], at["length"], corner, shape, at.get("start"), at.get("checksums"))
