"""The default store: each checkpoint is one file, which is whole or absent and is verified before it is loaded."""

import contextlib
import io
import pickle
from collections.abc import Iterator
from pathlib import Path

import fsspec
import torch
from fsspec.implementations.local import LocalFileSystem
from torch.serialization import MAP_LOCATION

from restrike.checkpoints.archive import read_archive, verify_archive
from restrike.checkpoints.store import Checkpoint, CheckpointStore, Contents, DamagedCheckpointError
from restrike.compat.lightning import pl
from restrike.durable import UNFINISHED, write_durably

_NO_ARCHIVE = "it is not the zip archive that torch writes"


class FileStore(pl.plugins.TorchCheckpointIO, CheckpointStore):
    weights_only: bool | None = None  # set by the Trainer, for versions of Lightning that do not pass it along

    def save_checkpoint(self, checkpoint: Checkpoint, path: str | Path, storage_options: object = None) -> None:
        if storage_options is not None:  # Lightning refuses them, and says why
            return super().save_checkpoint(checkpoint, path, storage_options)
        write_durably(str(path), lambda file: torch.save(checkpoint, file))

    def load_checkpoint(
        self, path: str | Path, map_location: MAP_LOCATION = "cpu", weights_only: bool | None = None
    ) -> Checkpoint:
        path, trusted = str(path), (self.weights_only if weights_only is None else weights_only) is False
        with _open_file(path) as file:
            is_archive = verify_archive(path, file)
            file.seek(0)
            try:
                return torch.load(file, map_location=map_location, weights_only=not trusted)
            except pickle.UnpicklingError as error:
                if trusted or not is_archive:
                    raise DamagedCheckpointError(path, error if is_archive else _NO_ARCHIVE) from error
                raise pickle.UnpicklingError(
                    f"{path} holds objects whose loading could run code. If you trust the file, pass "
                    f"weights_only=False to fit, validate, test or predict.\n{error}"
                ) from None
            except (EOFError, KeyError, IndexError, RuntimeError, UnicodeDecodeError) as error:
                if is_archive:
                    raise
                raise DamagedCheckpointError(path, error) from error

    def holds(self, path: str) -> bool:
        filesystem, name = fsspec.core.url_to_fs(path)
        return filesystem.isfile(name)

    def list_checkpoints(self, folder: str, *, endings: tuple[str, ...], depth: int) -> dict[str, float]:
        filesystem, names = _find(folder, endings, depth)
        full_name = str if isinstance(filesystem, LocalFileSystem) else filesystem.unstrip_protocol
        return {full_name(name): filesystem.modified(name).timestamp() for name in names if filesystem.isfile(name)}

    def remove_unfinished(self, folder: str, *, depth: int) -> None:
        filesystem, names = _find(folder, (UNFINISHED,), depth)
        for name in names:
            with contextlib.suppress(OSError):
                filesystem.rm_file(name)

    def verify(self, path: str) -> None:
        with _open_file(path) as file:
            verify_archive(path, file)

    @contextlib.contextmanager
    def open(self, path: str) -> Iterator[Contents]:
        with _open_file(path) as file:
            yield read_archive(path, file)


def _open_file(path: str) -> io.BufferedReader:
    filesystem, name = fsspec.core.url_to_fs(path)
    if not filesystem.exists(name):
        raise FileNotFoundError(f"Checkpoint file not found: {path}")
    if filesystem.isdir(name):
        raise IsADirectoryError(f'{path} is a folder. Name a checkpoint file in it, or pass ckpt_path="auto".')
    return filesystem.open(name, "rb")


def _find(folder: str, endings: tuple[str, ...], depth: int) -> tuple[fsspec.AbstractFileSystem, list[str]]:
    filesystem, root = fsspec.core.url_to_fs(folder)
    names = filesystem.find(root, maxdepth=depth) if filesystem.isdir(root) else []
    return filesystem, [name for name in names if name.endswith(endings)]
