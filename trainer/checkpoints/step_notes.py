"""The hidden file beside the checkpoints, with notes on the first steps after each save. Its failures stop nothing."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from restrike.compat.lightning import rank_zero_info
from restrike.durable import UNFINISHED

NAME = ".restrike-self-check.json"
FORMAT = 1
KEPT = 16  # saves; "auto" may pass over the latest ones, which are unfinished or damaged


@dataclass(frozen=True, kw_only=True)
class StepNote:
    """One training batch. Each list has an entry for each rank."""

    epoch: int
    batch: int
    content: list[int]  # this and `whole` are the batch's digests
    whole: list[int]
    losses: list[list[float]] | None  # None if the batch was only fetched


class NotesFile:
    def __init__(self, folder: str) -> None:
        self.path = os.path.join(folder if "://" in folder else os.path.abspath(folder), NAME)
        self.saves: dict[str, list[StepNote]] = {}  # by the id in the checkpoint, oldest first
        self._has_failed = False

    def read(self) -> None:
        try:
            filesystem, name = fsspec.core.url_to_fs(self.path)
            content = json.loads(filesystem.cat_file(name))
            if content["format"] == FORMAT:
                self.saves = {save: [_parsed(step) for step in steps] for save, steps in content["saves"].items()}
        except FileNotFoundError:
            pass
        except Exception as error:  # each file system has errors of its own
            rank_zero_info(f"Self-check: skipped, as {self.path} cannot be read ({error!r}).")

    def write(self) -> bool:
        """Whether it worked. It is not flushed to the disk, which would wait for a background save's bytes as well."""
        self.saves = dict(list(self.saves.items())[-KEPT:])
        saves = {save: [vars(step) for step in steps] for save, steps in self.saves.items()}
        content = json.dumps({"format": FORMAT, "saves": saves}).encode()
        try:
            filesystem, name = fsspec.core.url_to_fs(self.path)
            if isinstance(filesystem, LocalFileSystem):
                os.makedirs(os.path.dirname(name), exist_ok=True)
                filesystem.pipe_file(name + UNFINISHED, content)
                os.replace(name + UNFINISHED, name)
            else:
                filesystem.pipe_file(name, content)  # an upload is whole or absent
        except Exception as error:
            if not self._has_failed:
                rank_zero_info(
                    f"Could not write {self.path} ({error!r}). Training goes on, but a resume may go unchecked."
                )
            self._has_failed = True
            return False
        return True

    def remove(self) -> None:
        for path in (self.path, self.path + UNFINISHED):
            with suppress(Exception):
                filesystem, name = fsspec.core.url_to_fs(path)
                if filesystem.exists(name):
                    filesystem.rm_file(name)


def _parsed(step: dict[str, Any]) -> StepNote:
    """Raises unless the values have the right types, and one for each rank."""
    losses = step["losses"] and [[float(loss) for loss in of_rank] for of_rank in step["losses"]]
    content, whole = list(map(int, step["content"])), list(map(int, step["whole"]))
    if not len(content) == len(whole) == len(losses or content):
        raise ValueError("its lists differ in length")
    return StepNote(
        epoch=int(step["epoch"]), batch=int(step["batch"]), content=content, whole=whole, losses=losses or None
    )
