"""Writes a file so that it is either whole or absent, and lists a folder without hiding errors."""

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import IO, TypedDict

import fsspec
from fsspec.implementations.local import LocalFileSystem

UNFINISHED = ".restrike-unfinished"  # the ending of a file that is being written
REPLACED = "restrike-replaced-"  # begins the name of a checkpoint while one of another kind takes its place
_UPLOADS_ATOMICALLY = ("s3", "s3a", "gs", "gcs")  # an object appears only when its upload is complete


def write_durably(path: str, write: Callable[[IO[bytes]], object]) -> None:
    """Whatever fails, what was at `path` stays whole."""
    filesystem, target = fsspec.core.url_to_fs(path)
    try:
        filesystem.makedirs(target.rpartition("/")[0] or "/", exist_ok=True)
        if path.partition("://")[0] in _UPLOADS_ATOMICALLY:
            _upload(filesystem, target, write)
        else:
            _write_and_rename(filesystem, target, write)
    except BaseException as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch hides it behind a RuntimeError
        if not isinstance(error, Exception) or not isinstance(cause, OSError):
            raise
        advice = "Any earlier file there is unchanged. Free some space, or choose a folder that can be written."
        number = cause.errno or errno.EIO
        raise OSError(number, f"Could not write {path}: {cause.strerror or cause}. {advice}") from error


def rename(source: str, target: str) -> None:
    """On a local disk. No system call swaps a folder with a file or a link, so that has another name for a moment."""
    folder, name = os.path.split(target)
    is_swap = os.path.lexists(target) and (is_real_folder(source) or is_real_folder(target))
    if is_swap:
        remove_locally(aside := os.path.join(folder, REPLACED + name))
        os.rename(target, aside)
    os.replace(source, target)
    flush_folder(folder)
    if is_swap:
        remove_locally(aside)


def remove_locally(name: str) -> None:
    """A file, a link or a folder, which loses its name in one step."""
    with contextlib.suppress(FileNotFoundError):
        if not is_real_folder(name):
            return os.remove(name)
        if not name.endswith(UNFINISHED):
            os.rename(name, name := unfinished_name(name))
        shutil.rmtree(name, ignore_errors=True)  # NFS keeps a file that is open somewhere


def is_real_folder(name: str) -> bool:
    return os.path.isdir(name) and not os.path.islink(name)


def list_folder(folder: str) -> dict[str, bool]:
    """The path of all that is in `folder` now, and whether it is a folder itself."""
    return {path: entry["type"] == "directory" for path, entry in list_entries(folder).items()}


class Entry(TypedDict, total=False):
    type: str
    size: int | None


def list_entries(folder: str) -> dict[str, Entry]:
    """What fsspec knows of all that is in `folder` now, by path. A missing folder is empty.

    fsspec's `find`, `isdir` and `isfile` take a server's error for "nothing there". This raises it.
    """
    filesystem, root = fsspec.core.url_to_fs(folder)
    filesystem.invalidate_cache(root)
    try:
        entries = filesystem.ls(root, detail=True)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except Exception as error:
        raise read_error(folder, error, "Its files may be intact.") from error
    finally:
        filesystem.invalidate_cache(root)  # or it would not see what another process writes from now on
    spell = str if isinstance(filesystem, LocalFileSystem) else filesystem.unstrip_protocol
    inside = [entry for entry in entries if entry["name"].rstrip("/") != root.rstrip("/")]
    return {spell(entry["name"].rstrip("/")): entry for entry in inside}


def read_error(path: str, error: Exception, advice: str = "The file may be intact.") -> OSError:
    """A client library's own errors are not all `OSError`s, and few name the path."""
    numbers: dict[type, int] = {FileNotFoundError: errno.ENOENT, PermissionError: errno.EACCES}  # s3fs sets none
    number = numbers.get(type(error)) or getattr(error, "errno", None) or errno.EIO
    advice = "Set TMPDIR to a folder with room for it." if number == errno.ENOSPC else advice
    cause = str(getattr(error, "strerror", None) or error).rstrip(".")
    return OSError(number, f"Could not read {path}: {cause}. {advice}")


def full_name(path: str) -> str:
    """One spelling for each file or folder. A link to a file or to a sharded checkpoint keeps its own name."""
    filesystem, name = fsspec.core.url_to_fs(path)
    if not isinstance(filesystem, LocalFileSystem):
        return filesystem.unstrip_protocol(name.rstrip("/"))
    is_checkpoint = name.endswith(".ckpt") or os.path.exists(f"{name}/.metadata")
    folder, last = (name, "") if os.path.isdir(name) and not is_checkpoint else os.path.split(name)
    return Path(os.path.realpath(folder), last).as_posix()


def is_inside(path: str, folder: str) -> bool:
    return full_name(path).startswith(f"{full_name(folder).rstrip('/')}/")


def unfinished_name(target: str) -> str:
    """Where to prepare what will be renamed to `target`."""
    folder, name = os.path.split(target)
    return f"{folder}/.{name[:100]}.{uuid.uuid4().hex[:8]}{UNFINISHED}"


def _upload(filesystem: fsspec.AbstractFileSystem, target: str, write: Callable[[IO[bytes]], object]) -> None:
    file = filesystem.open(target, "wb")
    try:
        write(file)
        file.close()
    except BaseException:
        file.closed = True  # closing it, as its finalizer would, publishes what has been written so far
        with contextlib.suppress(Exception):
            file.discard()
        raise


def _write_and_rename(filesystem: fsspec.AbstractFileSystem, target: str, write: Callable[[IO[bytes]], object]) -> None:
    local, unfinished = isinstance(filesystem, LocalFileSystem), unfinished_name(target)
    try:
        with open(unfinished, "wb") if local else filesystem.open(unfinished, "wb") as file:
            write(file)
            if local:
                file.flush()
                os.fsync(file.fileno())
        if local:
            os.replace(unfinished, target)
            flush_folder(os.path.dirname(target))
        elif type(filesystem).mv is fsspec.AbstractFileSystem.mv:  # which copies too, but reads a name as a pattern
            filesystem.cp_file(unfinished, target)
            filesystem.rm_file(unfinished)
        else:
            filesystem.mv(unfinished, target)
    except BaseException:
        with contextlib.suppress(OSError):
            filesystem.rm_file(unfinished)
        raise


def flush_folder(folder: str) -> None:
    """Make the rename durable, before any older checkpoint is deleted. Not every system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
