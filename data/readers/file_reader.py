"""Image files in one folder per class."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from restrike.data.fingerprint import Fingerprint, listing_digest

_EXTENSIONS = (".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
# Folders that archivers, file servers and operating systems leave behind. Some hold thumbnails with image extensions.
_LITTER = frozenset(
    {"__macosx", "__pycache__", "@eadir", "#recycle", "$recycle.bin", "system volume information", "lost+found"}
)


def file(root: str | os.PathLike[str]) -> "FileReader":
    """Reads `root/<class>/**/<image>`, giving the file's bytes as `image` and the class's number as `label`.

    Classes are numbered in the sorted order of their names, which the reader lists as `.classes`.
    """
    return FileReader(root)


class FileReader:
    def __init__(self, root: str | os.PathLike[str]) -> None:
        if not isinstance(root, str | os.PathLike):
            raise TypeError(f"root is a {type(root).__name__}. Pass the path of a folder that has a folder per class.")
        # Absolute, so that a later change of working directory does no harm.
        self._root = Path(root).expanduser().absolute()
        layout = f"readers.file needs a folder per class, as in {self._root / 'cat' / '1.jpg'}."
        if not self._root.exists():
            raise FileNotFoundError(f"{self._root} does not exist. {layout}")
        if not self._root.is_dir():
            raise NotADirectoryError(f"{self._root} is not a folder. {layout}")
        # An empty class keeps its number, so that a small validation split has the labels of the training one.
        folders = [entry for entry in _visible_entries(self._root) if entry.is_dir()]
        self.classes = [_portable(folder.name) for folder in folders]
        self._files = [
            (path, label)
            for label, folder in enumerate(folders)
            for path in _images_under(folder.path, folder.name, (os.path.realpath(self._root),))
        ]
        if not self._files:
            found = f"no files ending in {', '.join(_EXTENSIONS)} in its folders" if folders else "no folders"
            raise FileNotFoundError(f"{self._root} has {found}. {layout}")
        self._digest = listing_digest((_portable(path), label) for path, label in self._files)

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> dict[str, Any]:
        with open(self.sample_name(index), "rb") as image:
            return {"image": image.read(), "label": self._files[index][1]}

    def sample_name(self, index: int) -> str:
        """The path of a sample's file."""
        return os.path.join(self._root, self._files[index][0])

    def fingerprint(self) -> Fingerprint:
        return {"files": self._digest}


def _images_under(folder: str, relative: str, ancestors: tuple[str, ...]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in ancestors:  # A link back up the tree, whose files are listed already.
        return
    for entry in _visible_entries(folder):
        if entry.is_dir():
            yield from _images_under(entry.path, f"{relative}/{entry.name}", (*ancestors, real))
        elif entry.name.lower().endswith(_EXTENSIONS):
            yield f"{relative}/{entry.name}"


def _visible_entries(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if not entry.name.startswith(".") and entry.name.lower() not in _LITTER]
    return sorted(visible, key=lambda entry: (_portable(entry.name), entry.name))


def _portable(name: str) -> str:
    """One spelling for accented letters, which some file systems store decomposed."""
    return unicodedata.normalize("NFC", name)
