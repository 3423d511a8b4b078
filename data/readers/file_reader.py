"""Labelled image files: in one folder per class, or as the user lists them."""

import os
import re
import warnings
from collections.abc import Iterable, Iterator
from numbers import Integral
from pathlib import Path

import numpy as np

from restrike.data import checks
from restrike.data.deferred import UnreadFile
from restrike.data.fingerprint import Fingerprint, listing_digest
from restrike.data.readers.image_files import ImageFileReader, existing_folder, files_to_skip, normalize_path, to_nfc
from restrike.data.types import PathLike, Sample

_EXTENSIONS = (".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_LAYOUT = "readers.file needs a folder per class, as in root/cat/1.jpg, or else a root and a file_list."
_SPLITS = frozenset({"train", "training", "val", "valid", "validation", "test", "testing"})
# Folders that archivers, file servers and operating systems leave behind. Some hold thumbnails with image extensions.
_IGNORED_FOLDERS = frozenset(
    {"__macosx", "__pycache__", "@eadir", "#recycle", "$recycle.bin", "system volume information", "lost+found"}
)
# A path may hold spaces and commas, so the label is whatever follows the last separator.
_LINE = re.compile(r'(?P<quote>"?)(?P<path>.+?)(?P=quote)\s*[\s,;]\s*"?(?P<label>-?[0-9]+)(\.0+)?"?')


def file(
    root: PathLike,
    file_list: PathLike | Iterable[tuple[PathLike, int | str]] | None = None,
    *,
    skip_broken: bool = False,
    exclude: Iterable[PathLike] = (),
) -> "FileReader":
    """Reads `root/<class>/**/<image>`, giving the file's bytes as `image` and the class's number as `label`.

    Classes are numbered in the sorted order of their names.

        reader = readers.file("photos")
        chosen = readers.file("photos", [("0/0.jpg", "cat"), ("1/1.jpg", "dog")])

    Args:
        root: The folder that holds a folder for each class, or that the listed paths start from.
        file_list: Reads these files instead, in this order. Either (path, label) pairs, whose labels are integers or
            class names, or a text file with a path and an integer on each line. Paths start from `root`.
        skip_broken: Decodes every image now, and leaves out those that are missing or broken.
        exclude: Paths of images to leave out, such as an earlier reader's `skipped`.
    """
    checks.flags(skip_broken=skip_broken)
    return FileReader(root, file_list, skip_broken=skip_broken, exclude=exclude)


class FileReader(ImageFileReader):
    """Made by `readers.file`.

    Attributes:
        classes: The names of the classes, in label order. It is empty if a list gave the labels as integers.
        skipped: The path of each image that `skip_broken` or `exclude` left out, with the reason.
    """

    _files: list[tuple[str, int]]  # only in a reader that 0.1 pickled

    def __init__(
        self, root: PathLike, file_list: object = None, *, skip_broken: bool = False, exclude: Iterable[PathLike] = ()
    ) -> None:
        listed_in: PathLike | None = None
        if file_list is None:
            self._root = existing_folder(root, _LAYOUT)
            files, self.classes = _class_folders(self._root)
            if len(self.classes) > 1 and _SPLITS.issuperset(name.lower() for name in self.classes):
                warnings.warn(
                    f"The classes under {self._root} are {self.classes}, which look like splits. "
                    f"To read one split, pass {self._root / self.classes[0]} as root.",
                    stacklevel=3,
                )
        else:
            self._root = existing_folder(root, "Pass the folder that the listed paths start from, and then the list.")
            if isinstance(file_list, str | os.PathLike):
                listed_in, files, self.classes = file_list, _read_list_file(file_list), []
            else:
                listed_in, (files, self.classes) = "file_list", _numbered_pairs(file_list)
            if not files:
                raise ValueError(f"{listed_in} is empty. List at least one path and its label.")
            files = [(normalize_path(self._root, path), label) for path, label in files]
        paths = [path for path, _ in files]
        self.skipped = files_to_skip(self._root, paths, skip_broken=skip_broken, exclude=exclude, listed_in=listed_in)
        files = [entry for entry in files if entry[0] not in self.skipped]
        if not files:
            path, reason = next(iter(self.skipped.items()))
            raise ValueError(f"Every image under {self._root} was left out, {path} because {reason}. Check root.")
        self._digest = listing_digest((to_nfc(path), label) for path, label in files)
        self._keep(files)

    def __len__(self) -> int:
        return len(self._labels)

    def unread_sample(self, index: int) -> Sample:
        return {"image": UnreadFile(self.sample_name(index)), "label": self._labels.item(index)}

    def sample_name(self, index: int) -> str:
        """The path of a sample's file."""
        path = self._paths.data[self._starts.item(index) : self._ends.item(index)]
        return os.path.join(self._root, str(path, "utf-8", "surrogatepass"))

    def fingerprint(self) -> Fingerprint:
        return {"files": self._digest}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        if "_files" in state:  # pickled by 0.1
            self._keep(vars(self).pop("_files"))

    def _keep(self, files: list[tuple[str, int]]) -> None:
        """As arrays, which workers share. Each would have its own copy of a list."""
        paths = [path.encode("utf-8", "surrogatepass") for path, _ in files]
        bounds = np.cumsum([0, *map(len, paths)])
        self._paths, self._starts, self._ends = np.frombuffer(b"".join(paths), np.uint8), bounds[:-1], bounds[1:]
        labels = [label for _, label in files]
        self._labels = np.array(labels, np.int64 if -(2**63) <= min(labels) <= max(labels) < 2**63 else object)


def _class_folders(root: Path) -> tuple[list[tuple[str, int]], list[str]]:
    # An empty class keeps its number, so that a small validation split has the labels of the training one.
    folders = [entry for entry in _visible_entries(root) if entry.is_dir()]
    files = [
        (path, label)
        for label, folder in enumerate(folders)
        for path in images_under(folder.path, folder.name, (os.path.realpath(root),))
    ]
    if not files:
        found = f"no files ending in {', '.join(_EXTENSIONS)} in its folders" if folders else "no folders"
        raise FileNotFoundError(f"{root} has {found}. {_LAYOUT}")
    return files, [to_nfc(folder.name) for folder in folders]


def images_under(folder: str, relative: str, ancestors: tuple[str, ...]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in ancestors:  # A link back up the tree, whose files are listed already.
        return
    for entry in _visible_entries(folder):
        if entry.is_dir():
            yield from images_under(entry.path, f"{relative}/{entry.name}", (*ancestors, real))
        elif entry.name.lower().endswith(_EXTENSIONS):
            yield f"{relative}/{entry.name}"


def _visible_entries(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        visible = [
            entry for entry in entries if not entry.name.startswith(".") and entry.name.lower() not in _IGNORED_FOLDERS
        ]
    return sorted(visible, key=lambda entry: (to_nfc(entry.name), entry.name))


def read_text(path: PathLike) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error


def _read_list_file(path: PathLike) -> list[tuple[str, int]]:
    entries = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        cells = line.strip().rstrip(",; \t")  # Spreadsheets save empty cells and rows too.
        if entry := _LINE.fullmatch(cells):
            entries.append((entry["path"], int(entry["label"])))
        elif cells:
            raise ValueError(
                f"Line {number} of {path}, {line[:200]!r}, is not a path and an integer label. Write lines such as "
                "'cat/1.jpg 0' with no header, or read the file yourself and pass its (path, label) pairs."
            )
    return entries


def _numbered_pairs(pairs: object) -> tuple[list[tuple[str, int]], list[str]]:
    """The pairs with integer labels, and the names of the classes if the labels were strings."""
    cure = "Pass the path of a list file, or (path, label) pairs whose labels are all integers or all strings."
    if not isinstance(pairs, Iterable):
        raise TypeError(f"file_list is a {type(pairs).__name__}. {cure}")
    entries = list(pairs.items() if isinstance(pairs, dict) else pairs)
    named = None
    for position, entry in enumerate(entries):
        is_pair = isinstance(entry, tuple | list) and len(entry) == 2 and isinstance(entry[0], str | os.PathLike)
        if is_pair and named is None:
            named = isinstance(entry[1], str)
        if not is_pair or not isinstance(entry[1], str if named else Integral):
            raise TypeError(f"file_list[{position}] is {entry!r}. {cure}")
    if not named:
        return [(os.fspath(path), int(label)) for path, label in entries], []
    labels = {name: label for label, name in enumerate(sorted({name for _, name in entries}))}
    return [(os.fspath(path), labels[name]) for path, name in entries], list(labels)
