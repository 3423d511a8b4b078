"""Where the parts of each sample lie in one shard, found by going through its headers once."""

import contextlib
import io
import itertools
import os
import posixpath
import re
import tarfile
import warnings
import zlib
from collections.abc import Iterator
from functools import partial
from typing import IO, TYPE_CHECKING, NamedTuple

import numpy as np

from restrike.data.fingerprint import array_digest, listing_digest
from restrike.data.readers.tar_blocks import BLOCK, BlockCache
from restrike.data.readers.tar_parts import is_integer
from restrike.data.readers.tar_shards import Shard
from restrike.data.saved_index import Arrays, index_folder, pack_json, saved_index, unpack_json
from restrike.data.types import PathLike

if TYPE_CHECKING:
    from typing_extensions import Buffer

HEADER = tarfile.BLOCKSIZE
# `check` is the CRC of the header before the data. A part that is one integer has offset -1, and its value as `size`.
MEMBER = np.dtype([("offset", "<i8"), ("size", "<i8"), ("check", "<u4")])
_METADATA = re.compile(r"(\./)?__[^/]*__($|/)|(.*/)?__MACOSX/")
_COMPRESSED = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bzip2",
    b"\xfd7zXZ": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x04\x22\x4d\x18": "lz4",
    b"PK\x03\x04": "zip",
}
_LARGE_RECORD = 1 << 20
_KIND = "tar1"  # The number changes with what an index holds.
_Member = tuple[int, int, int]


class ShardIndex(NamedTuple):
    """Samples of one kind have the same endings."""

    digest: str  # of the names, sizes and integers, so it is the same for a copy of the shard
    endings: list[tuple[str, ...]]  # of each kind, sorted
    kinds: np.ndarray  # of each sample
    members: np.ndarray  # a MEMBER for each ending of each sample
    packed_keys: np.ndarray

    def keys(self) -> list[str]:
        """Each sample's name without its endings."""
        return unpack_json(self.packed_keys)


class ShardIndices:
    """Gives each shard's index from its file. A result holds that file open, so it should not be kept."""

    def __init__(self, folder: PathLike | None, blocks: BlockCache | None) -> None:
        self._folder, self._blocks = index_folder(folder), blocks
        self._unsaved: dict[str, Arrays] = {}

    def get(self, shard: Shard) -> ShardIndex:
        build = partial(_scan, shard, None if shard.store is None else self._blocks)
        if (arrays := self._unsaved.get(shard.key)) is None:
            # Saving an index lists its folder, so thousands are spread over several.
            folder = self._folder / "tar" / f"{zlib.crc32(ascii(shard.name).encode()) % 256:02x}"
            arrays = build() if self._unsaved else saved_index(_KIND, shard.name, shard.key, build, folder)
            if arrays["kinds"].flags.writeable:  # It is not from a file, as none can be written.
                self._unsaved[shard.key] = arrays
        digest, endings = unpack_json(arrays["about"])
        members = arrays["members"].view(MEMBER)
        return ShardIndex(digest, list(map(tuple, endings)), arrays["kinds"], members, arrays["keys"])


def _scan(shard: Shard, blocks: BlockCache | None) -> Arrays:
    with open(shard.path, "rb") if blocks is None else io.BufferedReader(_Download(shard, blocks)) as file:
        samples = _samples(shard, _members(shard, file))
    numbers: dict[tuple[str, ...], int] = {}
    kinds = np.array([numbers.setdefault(tuple(sorted(parts)), len(numbers)) for _, parts in samples], "<u4")
    members = np.array([parts[ending] for _, parts in samples for ending in sorted(parts)], MEMBER)
    keys = [key for key, _ in samples]
    digest = listing_digest([keys, *numbers, [array_digest(kinds, members["size"])]])
    about = pack_json([digest, list(numbers)])
    return {"about": about, "kinds": kinds, "members": members.view(np.uint8), "keys": pack_json(keys)}


def _samples(shard: Shard, members: Iterator[tuple[str, _Member]]) -> list[tuple[str, dict[str, _Member]]]:
    """Groups as webdataset does, by the name up to its first dot. A sample's parts need not be neighbours, though."""
    samples: list[tuple[str, dict[str, _Member]]] = []
    latest: dict[str, dict[str, _Member]] = {}
    named = ((*split, member) for name, member in members if (split := _key_and_ending(name)))
    for key, neighbours in itertools.groupby(named, lambda each: each[0]):
        parts: dict[str, _Member] = {}
        for _, ending, member in neighbours:
            if ending.lower() in parts:
                raise ValueError(f"{shard.name} holds {key}.{ending} twice. Write the shard again with one of them.")
            parts[ending.lower()] = member
        # Neighbours stay together, so that a name which is used again lends no part to the earlier sample.
        if key in latest and latest[key].keys().isdisjoint(parts):
            latest[key].update(parts)
        else:
            latest[key] = parts
            samples.append((key, parts))
    return samples


def _key_and_ending(name: str) -> tuple[str, str] | None:
    stem, _, ending = name.rpartition("/")[2].partition(".")
    if not stem or not ending or _METADATA.match(name):  # No stem: a hidden file, such as macOS's `._cat.jpg`.
        return None
    return name[: -len(ending) - 1], ending


def _members(shard: Shard, file: IO[bytes]) -> Iterator[tuple[str, _Member]]:
    try:
        archive = tarfile.open(fileobj=file, mode="r:", encoding="utf-8")  # noqa: SIM115 (the caller closes `file`)
    except tarfile.TarError as error:
        raise _unreadable(shard, file, error) from error
    files: dict[str, tarfile.TarInfo] = {}
    name = "its start"
    try:
        for info in archive:
            name = info.name
            if info.islnk():  # tar stores a file with several names once.
                if (target := posixpath.normpath(info.linkname)) not in files:
                    raise _damaged(shard, name, f"it is a hard link to {info.linkname}, which is not before it")
                info = files[target]
            files[posixpath.normpath(name)] = info
            if info.issparse():
                raise ValueError(
                    f"{name} in {shard.name} is a sparse file. Write the shard again without --sparse, or with "
                    "bsdtar's --no-read-sparse."
                )
            if info.issym() and _key_and_ending(name):
                warnings.warn(  # It names only the folder, so that it is not shown for each of many shards.
                    f"Shards in {os.path.dirname(shard.name)} hold symbolic links, which have no data and are passed "
                    "over. If they are samples, write the shards again with tar --dereference.",
                    stacklevel=1,
                )
            if info.isreg():
                yield name, _member(file, name, info)
    except tarfile.TarError as error:
        raise _damaged(shard, name, str(error)) from error
    # tarfile ends without a word at a header that is broken or missing.
    file.seek(archive.offset)
    if archive.offset + HEADER > shard.size:
        raise _damaged(shard, name, "it lacks the zeros that end a tar file")
    while rest := file.read(1 << 20):
        if rest.strip(b"\0"):
            raise _damaged(shard, name, f"byte {archive.offset} starts neither a header nor the final zeros")
    # A download that reserves the file's size and then stops leaves zeros. tar itself only fills its last record.
    if (zeros := shard.size - archive.offset) > _LARGE_RECORD + 2 * HEADER and shard.size % _LARGE_RECORD:
        raise _damaged(shard, name, f"its last {zeros:,} bytes are zeros, as after an unfinished download")


def _member(file: IO[bytes], name: str, info: tarfile.TarInfo) -> _Member:
    small = info.size < 19 and is_integer(name.lower())
    file.seek(info.offset_data - HEADER)
    data = file.read(HEADER + info.size * small)
    if small:
        with contextlib.suppress(ValueError):
            return -1, int(data[HEADER:]), 0
    return info.offset_data, info.size, zlib.crc32(data[:HEADER])


def _damaged(shard: Shard, after: str, reason: str) -> ValueError:
    return ValueError(
        f"The shard {shard.name} ({shard.size:,} bytes) is truncated or damaged at or after {after}: {reason}. "
        "Copy or write it again, or leave it out."
    )


def _unreadable(shard: Shard, file: IO[bytes], error: Exception) -> ValueError:
    file.seek(0)
    start = file.read(8)
    for magic, method in _COMPRESSED.items():
        if start.startswith(magic):
            return ValueError(
                f"The shard {shard.name} is compressed with {method}, so its samples cannot be read by their place. "
                "Decompress it to a plain .tar file."
            )
    return ValueError(
        f"The shard {shard.name} ({shard.size:,} bytes) is truncated or is not a tar file: {error}. "
        "Copy or write it again, or leave it out."
    )


class _Download(io.RawIOBase):
    """A remote shard as a file. Headers lie all through it, so it is fetched in whole blocks."""

    def __init__(self, shard: Shard, blocks: BlockCache) -> None:
        self._shard, self._blocks = shard, blocks
        self._position, self._first, self._block = 0, -1, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = (0, self._position, self._shard.size)[whence] + offset
        return self._position

    def readinto(self, buffer: "Buffer") -> int:
        if self._position >= self._shard.size:
            return 0
        offset = self._position % BLOCK
        if (first := self._position - offset) != self._first:
            self._block, self._first = self._blocks.block(self._shard, first), first
        view = memoryview(buffer)
        data = self._block[offset : offset + len(view)]
        view[: len(data)] = data
        self._position += len(data)
        return len(data)
