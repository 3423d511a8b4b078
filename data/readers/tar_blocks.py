"""Keeps large blocks of remote shards on the local disk, so that the processes of a machine download each only once."""

import atexit
import contextlib
import getpass
import hashlib
import os
import shutil
import sys
import tempfile
import threading
import warnings
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from restrike.data.readers.tar_shards import Shard
from restrike.data.types import PathLike

BLOCK = 8 << 20
_LEAST_CAPACITY = 1 << 30
_LEFT_FREE = 256 << 20
_LOCKS = 256
# A thread reads in the shards' own order if it has moved on by at most `_NEAR` samples `_STEPS` times running.
_NEAR, _STEPS = 64, 3
_SINGLE_REQUESTS_BEFORE_WARNING = 1000
# The folders that this process uses, each with the open file whose lock says so and the process that opened it.
_held: dict[Path, tuple[IO[bytes], int]] = {}


class BlockCache:
    """At most `capacity` bytes in a folder, of which the oldest blocks go first. The last user removes the folder."""

    def __init__(
        self, shards: Sequence[Shard], parent: PathLike | None, capacity: int | None, at_once: int | None
    ) -> None:
        sizes = sorted((shard.size for shard in shards), reverse=True)
        # Ranks and workers pass from one group of shards to the next at different times.
        needed = sum(sizes if at_once is None else sizes[: 2 * at_once])
        if capacity is None:
            capacity = max(_LEAST_CAPACITY, needed if at_once else 0)
        if at_once and 0 < capacity < needed:
            raise ValueError(
                f"cache_bytes={capacity:,} is less than twice shards_at_once={at_once} shards, {needed:,} bytes, so "
                "blocks would be downloaded again and again. Raise it, lower shards_at_once, or pass cache_bytes=0."
            )
        self._holds_enough, self._name = capacity >= needed, shards[0].name
        self._habit, self._single_requests = _Habit(), 0
        user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
        name = hashlib.sha256(f"{capacity} {[shard.key for shard in shards]}".encode()).hexdigest()[:32]
        root = Path(parent or tempfile.gettempdir()).expanduser().absolute() / f"restrike-shards-{user}"
        self._folder, self._capacity = root / name, capacity
        self.usable = capacity > 0
        if self.usable:
            try:
                self._make_folder()
                with _locked(root / "lock"):  # So that no other process removes the folder before it is marked.
                    _hold(self._folder)
            except OSError as error:
                self._give_up(error)

    def pays_for(self, index: int) -> bool:
        """Whether the rest of this sample's block will be used before it is evicted. Ask once for each sample."""
        if self._holds_enough or not self.usable:
            return self.usable
        habit = self._habit
        habit.steps = habit.steps + 1 if 0 < index - habit.index <= _NEAR else 0
        habit.index = index
        self._single_requests = 0 if habit.steps >= _STEPS else self._single_requests + 1
        if self._single_requests == _SINGLE_REQUESTS_BEFORE_WARNING:
            warnings.warn(
                f"Each sample of {self._name} and the other shards is a request of its own, which is slow. To read "
                "them in large ranges, pass readers.tar(shards_at_once=8), or a cache_bytes that holds all of them.",
                stacklevel=1,
            )
        return habit.steps >= _STEPS

    def read(self, shard: Shard, start: int, size: int, *, download: bool) -> bytes:
        """With `download`, a block that is not here is fetched whole. Without, only the range itself is."""
        pieces = []
        for first in range(start - start % BLOCK, start + size, BLOCK):
            offset = max(start - first, 0)
            length = min(start + size - first, BLOCK) - offset
            piece = self._kept(shard, first, offset, length)
            if piece is None and not download:
                return shard.read(start, size)
            pieces.append(self.block(shard, first)[offset : offset + length] if piece is None else piece)
        return b"".join(pieces)

    def block(self, shard: Shard, first: int) -> bytes:
        """The block that starts at the byte `first`."""
        size = min(BLOCK, shard.size - first)
        with self._lock(shard, first):
            if (data := self._kept(shard, first, 0, size)) is None:
                data = shard.read(first, size)
                self._keep(self._path(shard, first), data)
        return data

    def _path(self, shard: Shard, first: int) -> str:
        return f"{self._folder}{os.sep}{shard.key}-{first}.block"

    def _kept(self, shard: Shard, first: int, offset: int, length: int) -> bytes | None:
        if not self.usable:
            return None
        try:
            with open(self._path(shard, first), "rb", buffering=0) as file:
                file.seek(offset)
                data = file.read(length)
        except OSError:
            return None
        return data if len(data) == length else None

    def _keep(self, path: str, data: bytes) -> None:
        if not self.usable:
            return
        temporary = Path(f"{path}.{os.getpid()}-{threading.get_ident()}.block")
        try:
            self._evict(self._capacity - len(data))
            if shutil.disk_usage(self._folder).free < len(data) + _LEFT_FREE:
                raise OSError("the disk is nearly full")
            temporary.write_bytes(data)
            os.replace(temporary, path)
        except FileNotFoundError:
            pass  # Another process has evicted it already.
        except OSError as error:
            with contextlib.suppress(OSError):
                temporary.unlink()
            self._give_up(error)

    def _evict(self, most: int) -> None:
        blocks = []
        with os.scandir(self._folder) as entries:
            for entry in entries:
                if entry.name.endswith(".block"):
                    with contextlib.suppress(OSError):
                        blocks.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        for _, size, path in sorted(blocks, reverse=True):
            if (most := most - size) < 0:
                with contextlib.suppress(OSError):
                    os.unlink(path)

    @contextlib.contextmanager
    def _lock(self, shard: Shard, first: int) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            try:
                if self.usable:
                    self._make_folder()
                    number = zlib.crc32(f"{shard.key}-{first}".encode()) % _LOCKS
                    stack.enter_context(_locked(self._folder / f"{number}.lock"))
            except OSError as error:
                self._give_up(error)
            yield

    def _make_folder(self) -> None:
        root = self._folder.parent
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        if hasattr(os, "getuid") and root.lstat().st_uid != os.getuid():
            raise PermissionError(f"{root} belongs to another user")
        self._folder.mkdir(exist_ok=True)

    def _give_up(self, error: OSError) -> None:
        self.usable = False
        warnings.warn(
            f"Blocks of remote shards cannot be kept in {self._folder.parent} ({error}), so each sample is a request "
            "of its own. Pass readers.tar(cache_dir=...) a folder on a local disk with room.",
            stacklevel=2,
        )


class _Habit(threading.local):
    """The last sample that a thread asked for, and how many short steps forward led to it."""

    index, steps = -1, 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Habit, ()


def _flock(file: IO[bytes], *flags: str) -> None:
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, sum(getattr(fcntl, flag) for flag in flags))


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    with open(path, "ab") as file:
        _flock(file, "LOCK_EX")
        try:
            yield
        finally:
            _flock(file, "LOCK_UN")  # Closing is not enough if a fork has copied the file.


def _hold(folder: Path) -> None:
    """Marks a folder as in use until this process ends, and removes those that killed processes left."""
    if folder not in _held:
        folder.mkdir(exist_ok=True)
        file = open(folder / "users", "ab")  # noqa: SIM115 (it stays open until the process ends)
        _held[folder] = file, os.getpid()
        _flock(file, "LOCK_SH")
        for other in folder.parent.iterdir():
            if other not in _held:
                _remove_if_unused(other)


def _remove_if_unused(folder: Path) -> None:
    with contextlib.suppress(OSError), open(folder / "users", "ab") as file:
        _flock(file, "LOCK_EX", "LOCK_NB")
        shutil.rmtree(folder)


@atexit.register
def _release() -> None:
    for folder, (file, process_id) in _held.items():
        if process_id == os.getpid():
            with contextlib.suppress(OSError), file, _locked(folder.parent / "lock"):
                _flock(file, "LOCK_UN")
                _remove_if_unused(folder)
