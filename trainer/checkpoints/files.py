"""The default store: each checkpoint is one file, which is whole or absent and is verified before it is loaded.

It also reads, copies and removes the folders that a sharded run has written.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem
from torch.serialization import MAP_LOCATION

from restrike.checkpoints.one_file import CheckpointFile, write_file
from restrike.checkpoints.shards import layout
from restrike.checkpoints.shards.reading import ShardFolder
from restrike.checkpoints.store import Checkpoint, CheckpointStore, Contents
from restrike.compat.lightning import pl
from restrike.data.errors import ResumeError
from restrike.durable import UNFINISHED, list_folder, read_error
from restrike.state import spool


class FileStore(pl.plugins.TorchCheckpointIO, CheckpointStore):
    weights_only: bool | None = None  # set by the Trainer, for versions of Lightning that do not pass it along
    _kept: CheckpointFile | ShardFolder | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_kept": None}

    def save_checkpoint(self, checkpoint: Checkpoint, path: str | Path, storage_options: object = None) -> None:
        if storage_options is not None:  # Lightning refuses them, and says why
            return super().save_checkpoint(checkpoint, path, storage_options)
        write_file(str(path), lambda file: spool.save(checkpoint, file))

    def load_checkpoint(
        self, path: str | Path, map_location: MAP_LOCATION = "cpu", weights_only: bool | None = None
    ) -> Checkpoint:
        with self._at(str(path)) as saved:
            return saved.load(map_location, trusted=self._trusts(weights_only))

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
        with self._at(path) as saved:
            saved.keep_open()
            self._kept = saved
            try:
                yield
            finally:
                self._kept = None

    def read_start(self, path: str) -> object:
        with self._at(path) as saved:
            return None if isinstance(saved, CheckpointFile) and "://" not in path else saved.read_start()

    def copy_checkpoint(self, source: str, target: str) -> None:
        with self._at(source) as saved:
            saved.copy_to(target)

    def verify(self, path: str) -> None:
        with self._at(path) as saved:
            saved.verify()

    @contextlib.contextmanager
    def open(self, path: str) -> Iterator[Contents]:
        with self._at(path) as saved, saved.open() as contents:
            yield contents

    def _trusts(self, weights_only: bool | None) -> bool:
        return (self.weights_only if weights_only is None else weights_only) is False

    def _at(self, path: str) -> contextlib.AbstractContextManager[CheckpointFile | ShardFolder]:
        if self._kept is not None and self._kept.path == path.rstrip("/"):
            return contextlib.nullcontext(self._kept)
        return ShardFolder(path) if layout.is_at(path) else CheckpointFile(path)

    def _tidy(self, path: str) -> None:
        names = layout.files_in(path)
        if path.endswith(UNFINISHED) or layout.is_unfinished(names):
            layout.remove(path)
        elif layout.has_strays(names):
            with ShardFolder(path) as folder:
                layout.remove_other_saves(path, folder.save)


def _find(folder: str, endings: tuple[str, ...], depth: int) -> Iterator[tuple[str, bool]]:
    """Each path with one of the endings, and whether it is a folder or a link to one."""
    for path, is_folder in sorted(list_folder(folder).items()):
        if path.endswith(endings):
            yield path, is_folder or os.path.isdir(path)
        if is_folder and depth > 1 and not path.endswith(UNFINISHED) and not layout.is_at(path):
            yield from _find(path, endings, depth - 1)
