"""One run of the user's code: what it is asked to do, what it leaves behind, and how it ends."""

import os
import shutil
import traceback
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NoReturn

Kind = Literal["number", "array", "generator", "collection", "other"]
Role = Literal["module", "buffer", "callback", "datamodule", "data", "optimizer", "global"]  # of a value's owner


@dataclass(frozen=True, kw_only=True)
class Attribute:
    text: str  # two of these are equal exactly when the values are
    kind: Kind
    role: Role
    size: int  # of a collection


Snapshot = dict[str, Attribute]


@dataclass(frozen=True, kw_only=True)
class Event:
    """Something that the run did, such as a training step."""

    where: str
    values: dict[str, str]
    logged: dict[str, str] = field(default_factory=dict)  # kept apart, because logged values may come from a clock


@dataclass(frozen=True, kw_only=True)
class Stop:
    where: str
    checkpoint: Path
    outputs: Path  # a copy of what the run had written by then, which a resumed run may count on
    events_before: int


@dataclass(frozen=True, kw_only=True)
class Job:
    folder: Path
    epochs: int
    batches: int | None
    seed: int  # of the global generators, before the user's code starts
    saves: bool = False
    resumes: Stop | None = None

    @property
    def outputs(self) -> Path:
        """Replaces the user's output folders. Every run has the same path, so that paths compare equal."""
        return self.folder / "outputs"


@dataclass(kw_only=True)
class Record:
    """What one rank did and kept in one run, as plain data that can pass between processes."""

    events: list[Event] = field(default_factory=list)
    stops: list[Stop] = field(default_factory=list)
    first: Snapshot = field(default_factory=dict)  # the attributes before the first batch
    after_stop: dict[str, Snapshot] = field(default_factory=dict)  # by stop, to compare with a resumed run's `first`
    last: Snapshot = field(default_factory=dict)
    training_batches: int = 0
    random_state_at_fit: str = ""
    warnings: list[str] = field(default_factory=list)
    ranks_needed: int = 1
    error: str | None = None
    exited: bool = False  # without a traceback, so only its output can say why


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
