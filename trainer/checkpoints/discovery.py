"""Where a run's checkpoints are, and which one `ckpt_path="auto"` takes."""

import contextlib
import os
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from restrike.checkpoints.files import DamagedCheckpointError, check_intact, read_outline
from restrike.compat.callbacks import ModelCheckpoint, callbacks_of
from restrike.compat.lightning import pl
from restrike.compat.loggers import may_have_earlier_versions
from restrike.data.sources import ResumeWarning
from restrike.durable import UNFINISHED

KEY = "restrike"


@dataclass(frozen=True, kw_only=True)
class Candidate:
    path: str
    written: float
    run: str | None
    progress: tuple[int, ...]
    logs: list[dict[str, Any]]


def save_folder(trainer: pl.Trainer, explicit: list[str]) -> str:
    """Where this run's checkpoints go, as `ModelCheckpoint` would have it."""
    if explicit:
        return explicit[0]
    if trainer.logger is None:
        return os.path.join(trainer.default_root_dir, "checkpoints")
    version = trainer.logger.version
    return os.path.join(
        _versions_root(trainer), version if isinstance(version, str) else f"version_{version}", "checkpoints"
    )


def explicit_folders(trainer: pl.Trainer) -> list[str]:
    """To be asked before `setup`, in which each ModelCheckpoint without a `dirpath` gives itself one."""
    return list(dict.fromkeys(str(saver.dirpath) for saver in callbacks_of(trainer, ModelCheckpoint) if saver.dirpath))


def find_checkpoint(trainer: pl.Trainer, explicit: list[str]) -> Candidate | None:
    """The most advanced intact checkpoint of the run that wrote last, or None if there is no file at all."""
    savers = callbacks_of(trainer, ModelCheckpoint)
    # A slash in a file name makes a folder. Any deeper one holds somebody else's files.
    depth = 1 + max(((saver.filename or "").count("/") for saver in savers), default=0)
    files_in = partial(_files, endings=(".ckpt", *(saver.FILE_EXTENSION for saver in savers)), depth=depth)
    folders = explicit or _logger_folders(trainer, files_in)
    candidates, damaged = [], []
    for path, written in (file for folder in folders for file in files_in(folder, tidy=True)):
        try:
            candidates.append(_candidate(path, written))
        except DamagedCheckpointError as error:
            damaged.append(error)
    resumable = [candidate for candidate in candidates if candidate is not None]
    last_run = max(resumable, key=lambda candidate: candidate.written).run if resumable else None
    found = None
    for candidate in sorted(resumable, key=lambda one: (one.progress, one.written), reverse=True):
        try:
            if candidate.run == last_run:
                check_intact(candidate.path)
                found = candidate
                break
        except DamagedCheckpointError as error:
            damaged.append(error)
    if found is None and damaged:
        raise DamagedCheckpointError(
            "This run has checkpoints, but none is intact. To start afresh, move them away.\n"
            + "\n".join(map(_reason, damaged))
        )
    if found is None and candidates:
        _warn(f"The checkpoints in {', '.join(folders)} hold only weights, so training starts afresh.")
    for problem in damaged:
        _warn(f"{_reason(problem)}. It is skipped.")
    return found


def _candidate(path: str, written: float) -> Candidate | None:
    outline = read_outline(path)
    if "optimizer_states" not in outline:
        return None
    ours = outline.get(KEY, {})
    progress = (outline["global_step"], *ours.get("progress", ()))
    return Candidate(path=path, written=written, run=ours.get("run"), progress=progress, logs=ours.get("logs", []))


def _logger_folders(trainer: pl.Trainer, files_in: Callable[[str], list[Any]]) -> list[str]:
    logger = trainer.logger
    if logger is None:
        return [save_folder(trainer, [])]
    filesystem, root = fsspec.core.url_to_fs(_versions_root(trainer))
    names = filesystem.ls(root, detail=False) if filesystem.isdir(root) else []
    numbers = [int(match[1]) for name in names if (match := re.search(r"/version_(\d+)/?$", name))]
    search_all, version_is_set = may_have_earlier_versions(logger, numbers)
    if version_is_set and (not search_all or files_in(save_folder(trainer, []))):
        return [save_folder(trainer, [])]
    return [os.path.join(_versions_root(trainer), f"version_{number}", "checkpoints") for number in numbers]


def _versions_root(trainer: pl.Trainer) -> str:
    assert trainer.logger is not None
    return os.path.join(trainer.logger.save_dir or trainer.default_root_dir, str(trainer.logger.name))


def _files(folder: str, *, endings: tuple[str, ...], depth: int, tidy: bool = False) -> list[tuple[str, float]]:
    """Each checkpoint and when it was written. `tidy` also removes what a killed save left behind."""
    filesystem, name = fsspec.core.url_to_fs(folder)
    files = []
    for path in filesystem.find(name, maxdepth=depth) if filesystem.isdir(name) else []:
        if tidy and path.endswith(UNFINISHED):
            with contextlib.suppress(OSError):
                filesystem.rm_file(path)
        elif path.endswith(endings) and not os.path.basename(path).startswith(".") and filesystem.isfile(path):
            full = path if isinstance(filesystem, LocalFileSystem) else filesystem.unstrip_protocol(path)
            files.append((full, filesystem.modified(path).timestamp()))
    return files


def _reason(error: Exception) -> str:
    return str(error).rpartition(". Use another")[0]


def _warn(message: str) -> None:
    warnings.warn(message, ResumeWarning, stacklevel=3)
