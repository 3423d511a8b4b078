"""What a run is asked to do and what it leaves behind, as plain data that can pass between processes."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

Kind = Literal["number", "array", "generator", "collection", "other"]
Home = Literal["module", "buffer", "callback", "datamodule", "data", "optimizer", "global"]


@dataclass(frozen=True, kw_only=True)
class Attribute:
    text: str  # equal exactly when the values are
    kind: Kind
    home: Home
    size: int  # of a collection


Snapshot = dict[str, Attribute]


@dataclass(frozen=True, kw_only=True)
class Moment:
    """Something that the run did, such as a training step."""

    where: str
    values: dict[str, str]
    logged: dict[str, str] = field(default_factory=dict)  # kept apart, because these may come from a clock


@dataclass(frozen=True, kw_only=True)
class Stop:
    where: str
    checkpoint: Path
    outputs: Path  # a copy of what the run had written by then, which a resumed run may count on
    moments_before: int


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
        """Takes the place of the user's folders. Every run has the same path, so that paths compare equal."""
        return self.folder / "outputs"


@dataclass(kw_only=True)
class Record:
    """One rank's part in one run."""

    moments: list[Moment] = field(default_factory=list)
    stops: list[Stop] = field(default_factory=list)
    first: Snapshot = field(default_factory=dict)  # as the run's first work begins
    after_stop: dict[str, Snapshot] = field(default_factory=dict)  # where a run resumed from there takes its `first`
    last: Snapshot = field(default_factory=dict)
    training_batches: int = 0
    random_state_at_fit: str = ""
    warnings: list[str] = field(default_factory=list)
    ranks_needed: int = 1
    error: str | None = None
    exited: bool = False  # with no traceback, so only its output can tell why
