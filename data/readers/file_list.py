"""Paths and labels that the user lists, in a text file or in Python."""

import os
import re
from collections.abc import Iterable
from numbers import Integral
from pathlib import Path

# A path may hold spaces and commas, so the label is whatever follows the last separator.
_LINE = re.compile(r'(?P<quote>"?)(?P<path>.+?)(?P=quote)\s*[\s,;]\s*"?(?P<label>-?[0-9]+)(\.0+)?"?')


def read_list_file(path: str | os.PathLike[str]) -> list[tuple[str, int]]:
    try:
        text = Path(path).expanduser().read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    entries = []
    for number, line in enumerate(text.split("\n"), 1):
        cells = line.strip().rstrip(",; \t")  # Spreadsheets save empty cells and rows too.
        if entry := _LINE.fullmatch(cells):
            entries.append((entry["path"], int(entry["label"])))
        elif cells:
            raise ValueError(
                f"Line {number} of {path}, {line[:200]!r}, is not a path and an integer label. Write lines such as "
                "'cat/1.jpg 0' with no header, or read the file yourself and pass its (path, label) pairs."
            )
    return entries


def numbered_pairs(pairs: object) -> tuple[list[tuple[str, int]], list[str]]:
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
