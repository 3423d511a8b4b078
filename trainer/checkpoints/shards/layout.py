"""The files of a sharded checkpoint, and the order of changes that keeps its folder whole whenever the job is killed.

Every file but `.metadata` has the save's id in its name, so two saves can lie in one folder. `.metadata` is written
last, in one step, and says which of them counts.
"""

import contextlib
import errno
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from functools import partial

import fsspec
from fsspec.implementations.local import LocalFileSystem

from restrike.durable import (
    UNFINISHED,
    flush_folder,
    is_real_folder,
    list_entries,
    read_error,
    remove_locally,
    rename,
    unfinished_name,
    write_durably,
)

FORMAT = 1
METADATA = ".metadata"
LIGHTNINGS_REST = "meta.pt"  # in the folders of ModelParallelStrategy
_OURS = re.compile(r"(?:__\d+_|index-|rest-)(?P<save>[0-9a-f]{12})\.(?:distcp|json|pt)")
_SHARD = re.compile(r"__\d+_\w+\.distcp")


def shard_name(save: str, rank: int) -> str:
    return f"__{rank}_{save}.distcp"


def index_name(save: str) -> str:
    return f"index-{save}.json"


def rest_name(save: str) -> str:
    return f"rest-{save}.pt"


def files_in(folder: str) -> dict[str, int]:
    """The size of each, by name."""
    return {os.path.basename(path): entry.get("size") or 0 for path, entry in list_entries(folder).items()}


def saves_among(names: Iterable[str]) -> list[str]:
    return sorted({match["save"] for name in names if (match := _OURS.fullmatch(name))})


def is_checkpoint(names: Iterable[str]) -> bool:
    """Whether a folder with these files is one, intact or not."""
    return not is_unfinished(names) and any(map(_is_part, names))


def is_unfinished(names: Iterable[str]) -> bool:
    return UNFINISHED in names and METADATA not in names


def has_strays(names: Iterable[str]) -> bool:
    """Whether a checkpoint's folder also holds what a killed save or replacement has left."""
    saves = len(saves_among(names)) + any(_is_of(name, None) for name in names)
    return METADATA in names and (saves > 1 or any(name.endswith(UNFINISHED) for name in names))


def is_at(path: str) -> bool:
    """Whether a sharded checkpoint is at `path`, intact or not."""
    return kind_of(path) == "directory" and is_checkpoint(files_in(path))


def kind_of(path: str) -> str | None:
    """It is a "file", a "directory" or absent. fsspec's `isfile` and `isdir` take a server's error for absence."""
    filesystem, name = fsspec.core.url_to_fs(path)
    try:
        return filesystem.info(name)["type"]
    except (FileNotFoundError, NotADirectoryError):
        return None
    except Exception as error:
        raise read_error(path, error) from error


def begin(path: str) -> str:
    """Makes the folder into which the files for `path` go. That is a hidden one, if it can be renamed later."""
    filesystem, name = fsspec.core.url_to_fs(path)
    if isinstance(filesystem, LocalFileSystem) and not is_real_folder(name):
        os.makedirs(place := unfinished_name(name))
        return place
    names = files_in(path)
    if names and not is_checkpoint(names) and not is_unfinished(names):
        advice = "Name a new folder, or a checkpoint to replace."
        raise IsADirectoryError(errno.EISDIR, f"Could not write {path}: it is a folder with other files. {advice}")
    if METADATA not in names:
        _mark_unfinished(path)
    return name if isinstance(filesystem, LocalFileSystem) else path


def finish(place: str, path: str, save: str | None) -> None:
    """Call it once `.metadata` is written."""
    filesystem, name = fsspec.core.url_to_fs(path)
    if place not in (path, name):
        return rename(place, name)
    with contextlib.suppress(OSError):  # the checkpoint is whole, and the next fit tries again
        remove_other_saves(path, save)
        if filesystem.info(name)["type"] == "file":  # on an object store, a file can have the folder's name
            filesystem.rm_file(name)


def abandon(place: str, save: str) -> None:
    """Free the space of a save that has failed before its `.metadata` was due."""
    with contextlib.suppress(OSError):
        names = files_in(place)
        if place.endswith(UNFINISHED) or (is_unfinished(names) and saves_among(names) in ([], [save])):
            remove(place)
        else:
            _remove_files(place, [name for name in names if save in name])


def remove_other_saves(path: str, save: str | None) -> None:
    """A `save` of None is Lightning's."""
    names = [name for name in files_in(path) if name != METADATA and (_is_part(name) or name.endswith(UNFINISHED))]
    _remove_files(path, [name for name in names if name.endswith(UNFINISHED) or not _is_of(name, save)])


def remove(path: str) -> None:
    """It stops being a checkpoint in one step."""
    filesystem, name = fsspec.core.url_to_fs(path)
    if isinstance(filesystem, LocalFileSystem):
        return remove_locally(name)
    _mark_unfinished(path)
    _remove_files(path, [METADATA, *sorted(files_in(path).keys() - {METADATA, UNFINISHED}), UNFINISHED])
    with contextlib.suppress(OSError):
        filesystem.rmdir(name)


def copy(source: str, target: str, save: str | None) -> None:
    """One rank does this for all, so the shards are linked, or copied by the server, where that is possible."""
    place = begin(target)
    for name in [*(name for name in files_in(source) if _is_of(name, save)), METADATA]:
        _copy_file(f"{source}/{name}", f"{place}/{name}")
    finish(place, target, save)


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """An error names the checkpoint, and not one of its files in a hidden folder."""
    try:
        yield
    except OSError as error:
        if f"Could not write {path}:" in str(error):
            raise
        cause = error.__cause__ if isinstance(error.__cause__, OSError) else error
        advice = "Any earlier checkpoint there is unchanged. Free some space, or choose a folder that can be written."
        raise OSError(error.errno, f"Could not write {path}: {cause.strerror or cause}. {advice}") from error


def _is_part(name: str) -> bool:
    return name in (METADATA, LIGHTNINGS_REST) or bool(_OURS.fullmatch(name) or _SHARD.fullmatch(name))


def _is_of(name: str, save: str | None) -> bool:
    return name != METADATA and _is_part(name) and saves_among([name]) == ([save] if save else [])


def _mark_unfinished(path: str) -> None:
    """Without the mark, a folder that lacks `.metadata` is a damaged checkpoint."""
    filesystem, name = fsspec.core.url_to_fs(path)
    filesystem.makedirs(name, exist_ok=True)
    with filesystem.open(f"{name}/{UNFINISHED}", "wb"):
        pass


def _remove_files(folder: str, names: list[str]) -> None:
    filesystem, root = fsspec.core.url_to_fs(folder)
    for name in names:
        with contextlib.suppress(FileNotFoundError):
            filesystem.rm_file(f"{root}/{name}")


def _copy_file(source: str, target: str) -> None:
    (filesystem, old), (other, new) = fsspec.core.url_to_fs(source), fsspec.core.url_to_fs(target)
    if source.endswith(".distcp") and filesystem is other:
        if not isinstance(filesystem, LocalFileSystem):
            return filesystem.cp_file(old, new)
        with contextlib.suppress(OSError):  # not every file system has hard links
            os.link(old, new)
            return flush_folder(os.path.dirname(new))
    with filesystem.open(old, "rb") as file:
        write_durably(target, partial(shutil.copyfileobj, file))
