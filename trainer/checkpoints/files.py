"""The default store: each checkpoint is one file, which is whole or absent and is verified before it is loaded.

It also reads, copies and removes the folders that a sharded run has written.
"""

import contextlib
import io
import os
import pickle
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

import fsspec
import torch
from fsspec.implementations.local import LocalFileSystem
from torch.serialization import MAP_LOCATION

from restrike.checkpoints.archive import read_archive, read_start, storage_spans, verify_archive
from restrike.checkpoints.safety import load_safely, refusal
from restrike.checkpoints.shards import layout
from restrike.checkpoints.shards.reading import ShardFolder
from restrike.checkpoints.store import Checkpoint, CheckpointStore, Contents, DamagedCheckpointError
from restrike.compat.lightning import pl
from restrike.data.errors import ResumeError
from restrike.durable import UNFINISHED, is_real_folder, list_folder, read_error, rename, unfinished_name, write_durably
from restrike.state import spool

_NO_ARCHIVE = "it is not the zip archive that torch writes"
_SMALL_READ, _LARGE_READ = 2**14, 2**26  # bytes in one request to a server


class FileStore(pl.plugins.TorchCheckpointIO, CheckpointStore):
    weights_only: bool | None = None  # set by the Trainer, for versions of Lightning that do not pass it along
    _kept: "_KeptFile | None" = None
    _kept_folder: ShardFolder | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_kept": None, "_kept_folder": None}

    def save_checkpoint(self, checkpoint: Checkpoint, path: str | Path, storage_options: object = None) -> None:
        if storage_options is not None:  # Lightning refuses them, and says why
            return super().save_checkpoint(checkpoint, path, storage_options)
        _write(str(path), lambda file: spool.save(checkpoint, file))

    def load_checkpoint(
        self, path: str | Path, map_location: MAP_LOCATION = "cpu", weights_only: bool | None = None
    ) -> Checkpoint:
        path, trusted = str(path), self._trusts(weights_only)
        with self._folder(path) as folder:
            if folder is not None:
                return folder.load(map_location, trusted=trusted)
        with self._reading(path, whole=True) as file:
            is_archive = self._verify(path, file)
            if is_archive and map_location == "cpu":
                map_location = spool.BlocksInFile(file, storage_spans(file, least=spool.SMALL)) or map_location
            file.seek(0)
            try:
                if trusted:
                    return torch.load(file, map_location=map_location, weights_only=False)
                return load_safely(file, map_location)
            except pickle.UnpicklingError as error:
                if trusted or not is_archive:
                    raise DamagedCheckpointError(path, error if is_archive else _NO_ARCHIVE) from error
                raise refusal(path, error) from None
            except (EOFError, KeyError, IndexError, RuntimeError, UnicodeDecodeError) as error:
                if is_archive:
                    raise
                raise DamagedCheckpointError(path, error) from error

    def remove_checkpoint(self, path: str | Path) -> None:
        filesystem, name = fsspec.core.url_to_fs(str(path))
        with contextlib.suppress(PermissionError):  # a job may be allowed only to write and delete there
            if not os.path.islink(name) and layout.is_at(str(path)):
                return layout.remove(str(path))
        if isinstance(filesystem, LocalFileSystem) and not os.path.islink(name):
            return super().remove_checkpoint(path)
        with contextlib.suppress(FileNotFoundError):
            filesystem.rm_file(name)  # `rm` would read brackets in the name as a pattern

    def holds(self, path: str) -> bool:
        return layout.kind_of(path) == "file" or layout.is_at(path)

    def list_checkpoints(self, folder: str, *, endings: tuple[str, ...], depth: int) -> dict[str, float]:
        filesystem, times = fsspec.core.url_to_fs(folder)[0], {}
        for path, is_folder in _find(folder, endings, depth):
            names = sorted(layout.files_in(path)) if is_folder else []
            if layout.is_checkpoint(names) if is_folder else not os.path.islink(path) or os.path.isfile(path):
                last = f"{path}/{layout.METADATA if layout.METADATA in names else names[-1]}" if names else path
                try:
                    times[path] = filesystem.modified(last).timestamp()
                except Exception as error:
                    raise read_error(path, error) from error
        return times

    def remove_unfinished(self, folder: str, *, depth: int) -> None:
        for path, is_folder in _find(folder, ("",), depth):
            with contextlib.suppress(OSError, ResumeError):
                may_be_ours = path.endswith((".ckpt", UNFINISHED)) or os.path.exists(f"{path}/{layout.METADATA}")
                if is_folder and may_be_ours and not os.path.islink(path):
                    self._tidy(path)
                elif path.endswith(UNFINISHED):
                    self.remove_checkpoint(path)

    @contextlib.contextmanager
    def keeping_open(self, path: str) -> Iterator[None]:
        with self._folder(path) as folder, _open_file(folder.rest if folder else path, whole=True) as file:
            if folder is not None:
                folder.keep_open()
            self._kept, self._kept_folder = _KeptFile(folder.rest if folder else path, file), folder
            try:
                yield
            finally:
                self._kept = self._kept_folder = None

    def read_start(self, path: str) -> object:
        with self._folder(path) as folder:
            if folder is None and "://" not in path:
                return None
        with self._reading(folder.rest if folder else path, whole=False) as file:
            return read_start(file.read(_SMALL_READ))

    def copy_checkpoint(self, source: str, target: str) -> None:
        with self._folder(source) as folder:
            if folder is not None:
                with layout.naming(target):
                    return layout.copy(folder.path, target, folder.save)
        with self._reading(source, whole=True) as file:
            _write(target, partial(shutil.copyfileobj, file))

    def verify(self, path: str) -> None:
        with self._folder(path) as folder:
            if folder is not None:
                return folder.verify()
        with self._reading(path, whole=True) as file:
            self._verify(path, file)

    @contextlib.contextmanager
    def open(self, path: str) -> Iterator[Contents]:
        with self._folder(path) as folder:
            if folder is not None:
                with folder.open() as contents:
                    yield contents
                return
        with self._reading(path, whole=False) as file:
            yield read_archive(path, file)

    def _trusts(self, weights_only: bool | None) -> bool:
        return (self.weights_only if weights_only is None else weights_only) is False

    def _folder(self, path: str) -> contextlib.AbstractContextManager[ShardFolder | None]:
        """It gives None unless a sharded checkpoint is at `path`."""
        if self._kept_folder and self._kept_folder.path == path:
            return contextlib.nullcontext(self._kept_folder)
        is_file = (self._kept and self._kept.path == path) or not layout.is_at(path)
        return contextlib.nullcontext() if is_file else ShardFolder(path, self)

    def _tidy(self, path: str) -> None:
        names = layout.files_in(path)
        if path.endswith(UNFINISHED) or layout.is_unfinished(names):
            layout.remove(path)
        elif layout.has_strays(names):
            with ShardFolder(path, self) as folder:
                layout.remove_other_saves(path, folder.save)

    def _verify(self, path: str, file: io.BufferedReader) -> bool:
        kept = self._kept if self._kept and self._kept.path == path else _KeptFile(path, file)
        kept.is_intact_archive = kept.is_intact_archive or verify_archive(path, file)
        return kept.is_intact_archive

    @contextlib.contextmanager
    def _reading(self, path: str, *, whole: bool) -> Iterator[io.BufferedReader]:
        kept = self._kept and self._kept.path == path and contextlib.nullcontext(self._kept.file)
        with kept or _open_file(path, whole=whole) as file, _WatchedFile(file) as watched:
            file.seek(0)
            try:
                yield io.BufferedReader(watched)
            finally:
                if watched.failure is not None:
                    raise read_error(path, watched.failure) from watched.failure


@dataclass
class _KeptFile:
    path: str
    file: IO[bytes]
    is_intact_archive: bool = False


class _WatchedFile(io.RawIOBase):
    """Remembers a failed read, which parsers report as a damaged file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.failure: Exception | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def fileno(self) -> int:
        return self._file.fileno()

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        try:
            return self._file.readinto(buffer)  # type: ignore[attr-defined]
        except Exception as error:
            self.failure = error
            raise


@contextlib.contextmanager
def _open_file(path: str, *, whole: bool) -> Iterator[IO[bytes]]:
    """A remote file that is to be read `whole` is downloaded once. Otherwise only the parts that are asked for are."""
    filesystem, name = fsspec.core.url_to_fs(path)
    file: IO[bytes]
    with contextlib.ExitStack() as stack:
        try:
            filesystem.invalidate_cache(name)
            if filesystem.info(name)["type"] == "directory":
                if layout.is_unfinished(layout.files_in(path)):
                    raise FileNotFoundError
                raise IsADirectoryError(f'{path} is a folder. Name a checkpoint file in it, or pass ckpt_path="auto".')
            if isinstance(filesystem, LocalFileSystem):
                file = stack.enter_context(open(name, "rb"))
            else:
                file = stack.enter_context(filesystem.open(name, "rb", block_size=_SMALL_READ))
                if whole:
                    remote, file = file, stack.enter_context(tempfile.TemporaryFile())
                    shutil.copyfileobj(remote, file, _LARGE_READ)
        except (FileNotFoundError, NotADirectoryError):
            raise FileNotFoundError(f"Checkpoint file not found: {path}") from None
        except IsADirectoryError:
            raise
        except Exception as error:
            raise read_error(path, error) from error
        yield file


def _write(path: str, write: Callable[[IO[bytes]], object]) -> None:
    """The file may take the place of a sharded checkpoint."""
    filesystem, name = fsspec.core.url_to_fs(path)
    if not isinstance(filesystem, LocalFileSystem):
        write_durably(path, write)
        with contextlib.suppress(OSError):  # an object store now has both
            if layout.is_checkpoint(layout.files_in(path)):
                layout.remove(path)
    elif is_real_folder(name) and layout.is_at(name):
        write_durably(unfinished := unfinished_name(name), write)
        rename(unfinished, name)
    else:
        write_durably(path, write)


def _find(folder: str, endings: tuple[str, ...], depth: int) -> Iterator[tuple[str, bool]]:
    """Each path with one of the endings, and whether it is a folder or a link to one."""
    for path, is_folder in sorted(list_folder(folder).items()):
        if path.endswith(endings):
            yield path, is_folder or os.path.isdir(path)
        if is_folder and depth > 1 and not path.endswith(UNFINISHED) and not layout.is_at(path):
            yield from _find(path, endings, depth - 1)
