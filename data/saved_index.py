"""Keeps arrays that are slow to work out from a data file in a cache folder, for every rank and every later run.

A file is `_MAGIC`, a CRC-32 of all that follows, the length of a JSON header, the header, and the arrays' bytes.
"""

import contextlib
import hashlib
import json
import math
import mmap
import os
import struct
import sys
import time
import warnings
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from restrike.data.types import PathLike

Arrays = dict[str, np.ndarray]

_MAGIC = b"restrike index 1"
_CHECKSUM = _LENGTH = struct.Struct("<Q")
_ALIGNMENT = 8


def index_folder(index_dir: PathLike | None) -> Path:
    cache = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "restrike")
    return Path(os.path.expanduser(index_dir or os.environ.get("RESTRIKE_INDEX_DIR") or cache)).absolute()


def file_stamp(path: PathLike) -> list[int]:
    """Numbers that differ after any later change to a local file, even one that keeps its size and its date."""
    status = os.stat(path)
    # A file system's clock moves in ticks, and a second change within one tick would not show.
    tick = 0.02 if status.st_ctime_ns % 10**9 else 2
    if 0 < (wait := status.st_ctime + tick - time.time()) <= tick:
        time.sleep(wait)
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


def saved_index(
    kind: str, source: str, stamp: object, build: Callable[[], Arrays], index_dir: PathLike | None = None
) -> Arrays:
    """What `build` returns, from a file if there is a sound one. Processes that ask at once build it once.

    Args:
        kind: Starts the file's name, and includes the version of what `build` returns, such as "coco1".
        source: The path or URL of the data.
        stamp: Plain values that change whenever the data does, taken before the data is read.
        build: Gives arrays of numbers. Saved ones are read-only, and all processes share their memory.
        index_dir: The user's choice of folder, if any.
    """
    folder, family = index_folder(index_dir), f"{kind}-{_short_hash(source)}"
    path = folder / f"{family}-{_short_hash(stamp)}.index"
    if (arrays := read_index(path)) is not None:
        return arrays
    with _only_builder(folder / f"{family}.lock"):
        if (arrays := read_index(path)) is not None:
            return arrays
        arrays = build()
        _remove_unused(folder, family)
        try:
            write_index(path, arrays)
        except OSError as error:
            warnings.warn(
                f"The index of {source} cannot be kept in {folder} ({error.__cause__ or error}), so every opening "
                "builds it again. Pass index_dir=, or set RESTRIKE_INDEX_DIR, to name a folder that can be written.",
                stacklevel=2,
            )
        return read_index(path) or arrays


def write_index(path: Path, arrays: Arrays) -> None:
    from restrike.durable import write_durably

    header = json.dumps([[name, array.dtype.str, array.shape] for name, array in arrays.items()]).encode()
    parts: list[bytes | memoryview] = [_LENGTH.pack(len(header)), header, bytes(-len(header) % _ALIGNMENT)]
    for array in arrays.values():
        parts += [np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, bytes(-array.nbytes % _ALIGNMENT)]
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    write_durably(str(path), lambda file: file.writelines([_MAGIC, _CHECKSUM.pack(checksum), *parts]))


def read_index(path: Path) -> Arrays | None:
    """None if the file is missing, damaged or of another format."""
    try:
        with open(path, "rb") as file:
            _lock(file, "LOCK_SH")  # It lasts as long as the mapping, and tells others that the file is in use.
            content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        position = len(_MAGIC) + _CHECKSUM.size
        if content[:position] != _MAGIC + _CHECKSUM.pack(zlib.crc32(content[position:])):
            return None
        (length,) = _LENGTH.unpack_from(content, position)
        position += _LENGTH.size + length
        arrays = {}
        for name, dtype, shape in json.loads(bytes(content[position - length : position])):
            position += -position % _ALIGNMENT
            arrays[name] = np.frombuffer(content, dtype, math.prod(shape), position).reshape(shape)
            position += arrays[name].nbytes
    except (OSError, ValueError, struct.error):
        return None
    return arrays


def pack_json(value: object) -> np.ndarray:
    """Names and other plain values, as an array for an index."""
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def unpack_json(array: np.ndarray) -> Any:
    return json.loads(array.tobytes())


def _short_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:20]


@contextlib.contextmanager
def _only_builder(path: Path) -> Iterator[None]:
    """Where locks do not work, each process builds for itself, which is as safe and only slower."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(open(path, "ab"))
            _lock(file, "LOCK_EX")
            stack.callback(_lock, file, "LOCK_UN")  # Closing is not enough if the process has forked meanwhile.
        yield


def _remove_unused(folder: Path, family: str) -> None:
    """The indices of the same source's earlier contents, and what a killed process left half written."""
    with contextlib.suppress(OSError):
        for path in [*folder.glob(f"{family}-*"), *folder.glob(f".{family}-*")]:
            with contextlib.suppress(OSError), open(path, "r+b") as file:
                if _lock(file, "LOCK_EX", "LOCK_NB"):
                    path.unlink()


def _lock(file: IO[bytes], *flags: str) -> bool:
    if sys.platform != "win32":
        import fcntl

        with contextlib.suppress(OSError):
            fcntl.flock(file, sum(getattr(fcntl, flag) for flag in flags))
            return True
    return False
