"""Writes a file so that it is either whole or absent."""

import contextlib
import os
import uuid
from collections.abc import Callable
from typing import IO

import fsspec
from fsspec.implementations.local import LocalFileSystem

UNFINISHED = ".restrike-unfinished"  # the ending of a file that is being written


def write_durably(path: str, write: Callable[[IO[bytes]], object]) -> None:
    """Write beside `path`, flush to the disk, and rename. Whatever fails, what was at `path` stays whole."""
    filesystem, target = fsspec.core.url_to_fs(path)
    folder, name = target.rsplit("/", 1)
    local = isinstance(filesystem, LocalFileSystem)
    unfinished = f"{folder}/.{name[:100]}.{uuid.uuid4().hex[:8]}{UNFINISHED}"
    try:
        filesystem.makedirs(folder or "/", exist_ok=True)
        with open(unfinished, "wb") if local else filesystem.open(unfinished, "wb") as file:
            write(file)
            if local:
                file.flush()
                os.fsync(file.fileno())
        if local:
            os.replace(unfinished, target)
            _flush_folder(folder or "/")
        else:
            filesystem.mv(unfinished, target)
    except BaseException as error:
        with contextlib.suppress(OSError):
            filesystem.rm_file(unfinished)
        cause = error if isinstance(error, OSError) else error.__context__  # torch hides it behind a RuntimeError
        if not isinstance(error, Exception) or not isinstance(cause, OSError):
            raise
        advice = "Any earlier file there is unchanged. Free some space, or choose a folder that can be written."
        raise OSError(cause.errno, f"Could not write {path}: {cause.strerror or cause}. {advice}") from error


def _flush_folder(folder: str) -> None:
    """Make the rename durable, before any older checkpoint is deleted. Not every system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
