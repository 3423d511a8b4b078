"""Finds shards by their patterns, and reads ranges of their bytes from a disk or through fsspec."""

import copy
import glob
import hashlib
import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from restrike.data.readers.image_files import abbreviate
from restrike.data.saved_index import file_stamp

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

_CURE = "Pass a path, URL, folder, glob or pattern such as 'train-{000..127}.tar', or a list of them."
_BRACES = re.compile(r"\{(?:(?P<first>\d+)\.\.(?P<last>\d+)(?:\.\.(?P<step>\d+))?|(?P<choices>[^{}]*,[^{}]*))\}")
_MOST_SHARDS = 1_000_000
_MOST_OPEN = 64
_REQUESTS_AT_ONCE = 16
# What the stores call the value that changes whenever an object is written, best first.
_VERSION_KEYS = ("ETag", "etag", "generation", "md5Hash", "blob_id", "mtime", "LastModified", "created")


class Store:
    """An fsspec file system, which a forked process must not share with its parent."""

    def __init__(self, file_system: "AbstractFileSystem") -> None:
        self._file_system, self._process_id = file_system, os.getpid()

    @property
    def file_system(self) -> "AbstractFileSystem":
        if self._process_id != os.getpid():
            self._file_system, self._process_id = copy.copy(self._file_system), os.getpid()
        return self._file_system


class Shard(NamedTuple):
    """`version` changes when the shard is rewritten. A local shard has no `store`."""

    name: str
    path: str
    size: int
    version: str
    store: Store | None

    @property
    def key(self) -> str:
        return hashlib.sha256(ascii((self.name, self.size, self.version)).encode()).hexdigest()[:32]

    def read(self, start: int, size: int) -> bytes:
        if self.store is not None:
            data = self.store.file_system.cat_file(self.path, start=start, end=start + size)
            if size < len(data) == self.size:
                warnings.warn(
                    f"The server of {self.name} ignores ranges and sends the whole shard each time, which is slow. "
                    "Copy the shards to a disk, or serve them from another.",
                    stacklevel=1,
                )
                data = data[start : start + size]
        elif hasattr(os, "pread") and size < 1 << 30:
            file = _opened(self.path, self.version)  # The name keeps it open even if another thread evicts it.
            data = os.pread(file.descriptor, size, start)
        else:
            with open(self.path, "rb") as stream:
                stream.seek(start)
                data = stream.read(size)
        if len(data) != size:
            raise OSError(f"{self.name} has changed since it was indexed, or was read in part. Open it again.")
        return data


class _OpenFile:
    def __init__(self, path: str) -> None:
        self.descriptor = -1
        self.descriptor = os.open(path, os.O_RDONLY)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.descriptor >= 0:
            close(self.descriptor)


@lru_cache(maxsize=_MOST_OPEN)
def _opened(path: str, version: str) -> _OpenFile:
    return _OpenFile(path)


def close_files() -> None:
    _opened.cache_clear()


def find_shards(patterns: object, storage_options: Mapping[str, object] | None) -> list[Shard]:
    """The shards in the order given. What a glob or a folder holds is sorted by name."""
    listed = [patterns] if isinstance(patterns, str | os.PathLike) or not isinstance(patterns, Iterable) else patterns
    stores: dict[int, Store] = {}
    places: list[tuple[str, str, Store | None]] = []
    for pattern in listed:
        if not isinstance(pattern, str | os.PathLike):
            raise TypeError(f"shards holds {pattern!r:.80}, which is not a path. {_CURE}")
        for name in _expand_braces(os.fspath(pattern)):
            found = _matches(name, storage_options or {}, stores)
            if not found:
                raise FileNotFoundError(f"No shard matches {name}. {_CURE}")
            places += found
    if not places:
        raise ValueError(f"shards is empty. {_CURE}")
    if stores:
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            shards = list(pool.map(_describe, places))
    else:
        shards = list(map(_describe, places))
    if missing := [place[0] for place, shard in zip(places, shards, strict=True) if shard is None]:
        raise FileNotFoundError(f"{len(missing)} of {len(places)} shards do not exist: {abbreviate(missing)}. {_CURE}")
    return [shard for shard in shards if shard is not None]


def _expand_braces(pattern: str) -> list[str]:
    """As a shell does: `{a,b}` gives each choice, and `{08..10}` each number, padded with zeros if an end is."""
    if os.path.exists(pattern) or not (match := _BRACES.search(pattern)):
        return [pattern]
    if match["choices"]:
        choices = match["choices"].split(",")
    else:
        ends, first, last = match.group("first", "last"), int(match["first"]), int(match["last"])
        if abs(last - first) >= _MOST_SHARDS:
            raise ValueError(f"{pattern} names more than {_MOST_SHARDS:,} shards. Check its range.")
        width = max(map(len, ends)) if any(end.startswith("0") and end != "0" for end in ends) else 0
        step = (int(match["step"] or 1) or 1) * (1 if first <= last else -1)
        choices = [f"{number:0{width}}" for number in range(first, last + (1 if step > 0 else -1), step)]
    names = [
        name
        for choice in choices
        for name in _expand_braces(pattern[: match.start()] + choice + pattern[match.end() :])
    ]
    return list(dict.fromkeys(names))  # Nested braces give the outer choices once for each inner one.


def _matches(name: str, options: Mapping[str, object], stores: dict[int, Store]) -> list[tuple[str, str, Store | None]]:
    """The name, the path and the store of each shard that `name` stands for."""
    if name.startswith("pipe:"):
        raise ValueError(f"{name!r} is a command, whose output cannot be read in ranges. Pass the shard's URL.")
    if "://" not in name or name.startswith("file://"):
        path = os.path.expanduser(name.removeprefix("file://"))
        if os.path.isdir(path):
            paths = sorted(glob.glob(os.path.join(glob.escape(path), "*.tar")))
        else:
            is_glob = glob.has_magic(path) and not os.path.exists(path)
            paths = sorted(glob.glob(path, recursive=True)) if is_glob else [path]
        return [(path, path, None) for path in map(os.path.abspath, paths)]
    from fsspec.core import url_to_fs

    file_system, path = url_to_fs(name, **options)
    if id(file_system) not in stores:
        file_system.invalidate_cache()  # An old listing would hide that a shard was rewritten.
    store = stores.setdefault(id(file_system), Store(file_system))
    if "?" in name and re.match("https?://", name):  # A query, as in a signed URL, is no glob and may be secret.
        name, _, query = name.partition("?")
        if not name.lower().endswith(".tar"):  # Then the query may be what chooses the shard, as in `get?id=7`.
            name += f"#{hashlib.sha256(query.encode()).hexdigest()[:12]}"
        return [(name, path, store)]
    if not glob.has_magic(path):
        if name.partition("::")[0].lower().endswith(".tar") or not file_system.isdir(path):
            return [(name, path, store)]
        path = path.rstrip("/") + "/*.tar"
    return [(file_system.unstrip_protocol(found), found, store) for found in sorted(file_system.glob(path))]


def _describe(place: tuple[str, str, Store | None]) -> Shard | None:
    name, path, store = place
    try:
        if store is None:
            stamp = file_stamp(path)
            return Shard(name, path, stamp[0], str(stamp), None)
        info = store.file_system.info(path)
    except FileNotFoundError:
        return None
    if info.get("size") is None:
        raise ValueError(f"The server of {name} does not give its size. Copy the shards, or serve them from another.")
    shard = Shard(
        name, path, int(info["size"]), next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), ""), store
    )
    if shard.version or not shard.size:
        return shard
    size = min(shard.size, 1 << 15)
    ends = hashlib.sha256(shard.read(0, size) + shard.read(shard.size - size, size))
    return shard._replace(version=f"{info.get('Last-Modified')} {ends.hexdigest()}")
