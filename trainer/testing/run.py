"""One run of the user's code: its state, its early end, and the copying of its outputs."""

import os
import shutil
import traceback
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from restrike.testing.records import Job, Record


class RunIsOver(BaseException):
    """Not an `Exception`, so that the user's handlers let it pass."""


@dataclass(kw_only=True)
class Run:
    job: Job
    ranks: int = 1
    leave: Callable[[Record], None] = lambda record: None  # a script's process ends here, and runs no `finally`
    earlier_modules: list[weakref.ref[object]] = field(default_factory=list)
    record: Record = field(default_factory=Record)

    def end(self, error: str | None = None) -> NoReturn:
        self.record.error = self.record.error or error
        self.leave(self.record)
        raise RunIsOver


def explain(error: BaseException) -> str:
    """The error and its innermost frames."""
    return "".join(traceback.format_exception(error, limit=-4, chain=False)).rstrip()


def copy_outputs(source: Path, target: Path) -> None:
    def copy(file: str, new_file: str) -> None:
        # Checkpoints are large, and are replaced but never edited, so a link will do.
        (os.link if file.endswith(".ckpt") else shutil.copy2)(file, new_file)

    shutil.copytree(source, target, symlinks=True, copy_function=copy)
