"""One run of the user's code: what it is asked to do, what it leaves behind, and how it ends."""

import math
import os
import re
import shutil
import traceback
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple, NoReturn

Kind = Literal["number", "array", "generator", "collection", "other"]
Role = Literal["module", "callback", "datamodule", "data", "optimizer", "global"]  # of a value's owner
Span = Literal["brief", "whole epochs", "many epochs"]  # the first and the last have epochs of a few batches

VALIDATION_BATCHES = 2
UNREADABLE = "<unreadable>"  # in the text of a value, or of anything that holds one


class Place(NamedTuple):
    """The end of a training batch, or without one the end of the epoch."""

    epoch: int
    batch: float = math.inf

    def __str__(self) -> str:
        return f"{'the end' if self.batch == math.inf else f'batch {self.batch}'} of epoch {self.epoch}"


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
class End:
    """How far the run from a stop is followed, and the unbroken run at that point."""

    place: Place
    events: int
    attributes: Snapshot


@dataclass(frozen=True, kw_only=True)
class Job:
    folder: Path
    span: Span = "brief"
    batches: int | None  # in an epoch that is cut
    until: Place | None = None
    steps: int = 0  # a longer run that saves ends after so many batches, or soon after so many seconds
    seconds: float = math.inf
    seed: int  # of the global generators, before the user's code starts
    saves: bool = False
    resumes: Stop | None = None
    searches: bool = False  # it is given "auto", and not the stop's checkpoint

    @property
    def outputs(self) -> Path:
        """Replaces the user's output folders. Every run has the same path, so that paths compare equal."""
        return self.folder / "outputs"

    def redirected(self, path: str | os.PathLike[str]) -> str:
        """Where a file or folder that is meant for `path` goes instead. Paths keep their relation to each other."""
        name = os.fspath(path).removeprefix("file://")
        name = name if "://" in name else os.path.realpath(os.path.expanduser(name))
        if Path(name).is_relative_to(self.folder):
            return os.fspath(path)
        return str(self.outputs.joinpath(*(part for part in re.split(r"[/\\:]", name) if part != "..")))


@dataclass(kw_only=True)
class Record:
    """What one rank did and kept in one run, as plain data that can pass between processes."""

    events: list[Event] = field(default_factory=list)
    stops: list[Stop] = field(default_factory=list)
    first: Snapshot = field(default_factory=dict)  # the attributes before the first batch
    after_stop: dict[str, Snapshot] = field(default_factory=dict)  # by stop, to compare with a resumed run's `first`
    last: Snapshot = field(default_factory=dict)
    ends: dict[str, End] = field(default_factory=dict)  # by stop
    training_batches: int = 0
    reached: Place | None = None
    epoch_batches: int = 0  # what an epoch is cut to, in a run that cuts them
    finished: bool = False  # by the job's own limits
    passed_over: list[str] = field(default_factory=list)  # attributes at whose first change it did not stop
    uses_auto: bool = False
    unknown_logger: str | None = None  # the class of one that chooses the checkpoints' folder and cannot be asked
    save_folders: list[str] = field(default_factory=list)  # of the ModelCheckpoints whose files can be resumed
    resumed_from: str | None = None
    random_state_at_fit: str = ""
    warnings: list[str] = field(default_factory=list)
    ranks_needed: int = 1
    error: str | None = None
    exited: bool = False  # without a traceback, so only its output can say why

    def up_to(self, end: End) -> "Record":
        return replace(self, events=self.events[: end.events], last=end.attributes)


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
        (os.link if file.endswith((".ckpt", ".distcp")) else shutil.copy2)(file, new_file)

    live = shutil.ignore_patterns(".restrike-*")  # a running job's own files, which come and go
    shutil.copytree(source, target, symlinks=True, copy_function=copy, ignore=live)
