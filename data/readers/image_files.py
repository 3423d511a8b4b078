"""What the readers of image files share: a root, paths under it, and leaving broken files out."""

import os
import unicodedata
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from restrike.data.deferred import BrokenImageError
from restrike.data.threads import default_threads
from restrike.data.types import PathLike, Sample

_MAX_NAMED = 5
# The scan submits this many files at a time, which bounds its memory and lets Ctrl-C through.
_SCAN_CHUNK = 1024


class ImageFileReader(ABC):
    def __getitem__(self, index: int) -> Sample:
        sample = self.unread_sample(index)
        return {**sample, "image": sample["image"].read()}

    @abstractmethod
    def unread_sample(self, index: int) -> Sample:
        """The sample, with an `UnreadFile` as its image."""


def existing_folder(root: PathLike, cure: str) -> Path:
    if not isinstance(root, str | os.PathLike):
        raise TypeError(f"root is a {type(root).__name__}, not a path. {cure}")
    # Absolute, so that a later change of working directory does no harm.
    folder = Path(root).expanduser().absolute()
    if not folder.exists():
        raise FileNotFoundError(f"{folder} does not exist. {cure}")
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder. {cure}")
    return folder


def to_nfc(name: str) -> str:
    """One spelling for accented letters, which some file systems store decomposed."""
    return name if name.isascii() else unicodedata.normalize("NFC", name)


def normalize_path(root: Path, name: str) -> str:
    """`name` with forward slashes and no `..`, and relative to `root` if it lies within."""
    if "/" not in name and "\\" not in name:
        return name
    if not ("\\" in name or "//" in name or "/." in name or ":" in name or name[0] in "/." or name[-1] == "/"):
        return name  # As nearly all are, and `normpath` is slow.
    path = os.path.normpath(name.replace("\\", "/")).removeprefix(os.path.join(os.path.normpath(root), ""))
    return path.replace(os.sep, "/")


def abbreviate(names: Sequence[object]) -> str:
    more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
    return ", ".join(map(str, names[:_MAX_NAMED])) + more


def files_to_skip(
    root: Path, paths: Sequence[str], *, skip_broken: bool, exclude: Iterable[PathLike], listed_in: object = None
) -> dict[str, str]:
    """Each path that a reader leaves out, with the reason. If `listed_in` names a list, its paths must exist."""
    if isinstance(exclude, str | os.PathLike) or not isinstance(exclude, Iterable):
        raise TypeError(f"exclude={exclude!r} is not a list. Pass a list of paths, even for one.")
    skipped = {}
    if excluded := {to_nfc(normalize_path(root, os.fspath(path))) for path in exclude}:
        skipped = {path: "it is in `exclude`" for path in paths if to_nfc(path) in excluded}
        paths = [path for path in paths if path not in skipped]
    if skip_broken:
        if broken := _broken_files(root, paths):
            warnings.warn(
                f"Skipping {len(broken)} of {len(paths)} images under {root}, which cannot be read: "
                f"{abbreviate(list(broken))}. The reader's `skipped` has each one's reason.",
                stacklevel=4,
            )
        skipped.update(broken)
    elif listed_in is not None and (missing := _missing_files(root, paths)):
        raise FileNotFoundError(
            f"{len(missing)} of the {len(paths)} images in {listed_in} are not under {root}: {abbreviate(missing)}. "
            "Pass the folder that these paths start from as root, or leave them out with skip_broken=True."
        )
    return skipped


def _missing_files(root: Path, paths: Sequence[str]) -> list[str]:
    # Listing each folder once is far quicker than asking for each file, above all over a network.
    found: set[str] = set()
    for folder in {path[: path.rfind("/") + 1] for path in paths}:
        try:
            with os.scandir(root / folder) as entries:
                found.update(folder + entry.name for entry in entries if entry.is_file())
        except (OSError, ValueError):
            continue  # Its files are checked one by one below.
    return [path for path in paths if path not in found and not os.path.isfile(root / path)]


def _broken_files(root: Path, paths: Sequence[str]) -> dict[str, str]:
    from restrike.data.images.decoding import check_decodes

    def why_broken(path: str) -> str | None:
        # Other read errors are raised: they may be temporary, and every rank must skip the same files.
        try:
            check_decodes((root / path).read_bytes())
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return "there is no such file"
        except BrokenImageError as error:
            return error.reason
        return None

    broken: dict[str, str] = {}
    with ThreadPoolExecutor(default_threads(num_shards=1)) as pool:
        for start in range(0, len(paths), _SCAN_CHUNK):
            chunk = paths[start : start + _SCAN_CHUNK]
            broken.update((path, why) for path, why in zip(chunk, pool.map(why_broken, chunk), strict=True) if why)
    return broken
