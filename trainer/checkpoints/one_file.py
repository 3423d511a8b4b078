"""Writes, verifies, opens and loads a checkpoint that is one file. It is whole or absent."""

import contextlib
import io
import pickle
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO

import fsspec
import torch
from fsspec.implementations.local import LocalFileSystem
from torch.serialization import MAP_LOCATION

from restrike.checkpoints.archive import read_archive, read_start, storage_spans, verify_archive
from restrike.checkpoints.safety import load_safely, refusal
from restrike.checkpoints.shards import layout
from restrike.checkpoints.store import Checkpoint, Contents, DamagedCheckpointError
from restrike.durable import is_real_folder, read_error, rename, unfinished_name, write_durably
from restrike.state import spool

_NO_ARCHIVE = "it is not the zip archive that torch writes"
_SMALL_READ, _LARGE_READ = 2**14, 2**26  # bytes in one request to a server


class CheckpointFile(contextlib.ExitStack):
    """Each method opens the file anew, until `keep_open` is called."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self.path = path
        self._kept: IO[bytes] | None = None
        self._kept_is_intact = False

    def keep_open(self) -> None:
        if self._kept is None:
            self._kept = self.enter_context(_open_file(self.path, whole=True))

    def verify(self) -> None:
        with self._reading(whole=True) as file:
            self._verify(file)

    def read_start(self) -> object:
        with self._reading(whole=False) as file:
            return read_start(file.read(_SMALL_READ))

    @contextlib.contextmanager
    def open(self) -> Iterator[Contents]:
        with self._reading(whole=False) as file:
            yield read_archive(self.path, file)

    def load(self, map_location: MAP_LOCATION, *, trusted: bool) -> Checkpoint:
        with self._reading(whole=True) as file:
            is_archive = self._verify(file)
            if is_archive and map_location == "cpu":
                map_location = spool.BlocksInFile(file, storage_spans(file, least=spool.SMALL)) or map_location
            file.seek(0)
            try:
                if trusted:
                    return torch.load(file, map_location=map_location, weights_only=False)
                return load_safely(file, map_location)
            except pickle.UnpicklingError as error:
                if trusted or not is_archive:
                    raise DamagedCheckpointError(self.path, error if is_archive else _NO_ARCHIVE) from error
                raise refusal(self.path, error) from None
            except (EOFError, KeyError, IndexError, RuntimeError, UnicodeDecodeError) as error:
                if is_archive:
                    raise
                raise DamagedCheckpointError(self.path, error) from error

    def copy_to(self, target: str) -> None:
        with self._reading(whole=True) as file:
            write_file(target, partial(shutil.copyfileobj, file))

    def _verify(self, file: io.BufferedReader) -> bool:
        is_intact_archive = self._kept_is_intact or verify_archive(self.path, file)
        self._kept_is_intact = is_intact_archive and self._kept is not None
        return is_intact_archive

    @contextlib.contextmanager
    def _reading(self, *, whole: bool) -> Iterator[io.BufferedReader]:
        opened = _open_file(self.path, whole=whole) if self._kept is None else contextlib.nullcontext(self._kept)
        with opened as file, _WatchedFile(file) as watched:
            file.seek(0)
            try:
                yield io.BufferedReader(watched)
            finally:
                if watched.failure is not None:
                    raise read_error(self.path, watched.failure) from watched.failure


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


def write_file(path: str, write: Callable[[IO[bytes]], object]) -> None:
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
