"""Where a fit is. The loops write it as they run, and the components save and restore it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from typing import Protocol, TypedDict

from restrike.compat.fit_loop import FitFacade
from restrike.compat.lightning import CheckpointDict
from restrike.compat.logger_connector import Metrics
from restrike.data.sources.cursor import ResumeData
from restrike.data.sources.fetcher import BatchFetcher
from restrike.state.schema import ComponentStates, LoaderRequest


class Stage(str, Enum):
    """The values are written to checkpoints. The order is that of one epoch, from one step to the next."""

    BETWEEN_EPOCHS = "between epochs"
    EPOCH_START = "epoch start"
    BATCH_END = "batch end"
    VALIDATION = "validation"
    BATCH = "batch"
    EPOCH_END = "epoch end"


class ValidationEnd(TypedDict):
    """What is left of a validation whose batches are done."""

    hook: str
    pending_hooks: list[str]
    outputs: list[Metrics]


class RunningEvent(Protocol):
    """A hook that is being called on one listener after another."""

    name: str

    @property
    def current_owner(self) -> object: ...

    def pending_hooks(self) -> list[str]: ...


@dataclass(frozen=True, kw_only=True)
class Loaders:
    """The loaders of one stage, once they are set up."""

    fetcher: BatchFetcher
    originals: list[object]  # as the user gave them, before sharding and the reset hook
    limits: list[int | float]  # the same on every rank
    min_lengths: list[int | float]  # how many batches of each loader every rank is sure to have
    lone_from: list[int | float]  # the first batch of each loader that some rank is sure to lack
    request: LoaderRequest

    def all_ranks_have(self, batch_idx: int, dataloader_idx: int) -> bool:
        return batch_idx < self.min_lengths[dataloader_idx]

    def some_rank_lacks(self, batch_idx: int, dataloader_idx: int) -> bool:
        return batch_idx >= self.lone_from[dataloader_idx]


@dataclass(kw_only=True)
class EvaluationState:
    loaders: Loaders | None = None
    event: RunningEvent | None = None  # the epoch-end or end event, while it is dispatched
    outputs: list[Metrics] = field(default_factory=list)  # for each loader that has ended
    uses_averaged_weights: bool = False  # WeightAveraging swaps them in for the batches

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "loaders": None, "event": None}  # as in `FitState`


@dataclass(kw_only=True)
class LoadedCheckpoint:
    """This rank's part of the checkpoint that is being resumed."""

    path: str
    resume_data: ResumeData
    components: ComponentStates  # empty if it was not saved by a Restrike fit
    truncation: ComponentStates | None
    contents: CheckpointDict  # the whole of it, which Lightning is about to load or has loaded
    reload: Callable[[], list[str]] = list  # loads again what hooks have changed, and names it


@dataclass
class FitState:
    facade: FitFacade  # has Lightning's counters of epochs, batches and steps
    validation: EvaluationState
    loaders: Loaders | None = None
    stage: Stage = Stage.BETWEEN_EPOCHS
    event: RunningEvent | None = None  # the stage's own event, while it is dispatched
    pending_hooks: list[str] | None = None  # after a resume: the listeners that this stage's event has not reached
    validation_end: ValidationEnd | None = None  # after a resume from the last hooks of a validation
    step_before_batch: int | None = None  # `facade.updates()`, while a batch is fetched but not yet trained on
    checkpoint: LoadedCheckpoint | None = None  # from its loading until training goes on
    is_auto: bool = False  # whether `fit` was given ckpt_path="auto"
    has_saved_gradients: bool = False  # whether that checkpoint holds any
    earlier_event_files: dict[str, list[str]] = field(default_factory=dict)  # TensorBoard's, by folder

    def __getstate__(self) -> dict[str, object]:
        """A copy has no pass under way. Spawned workers get one if their loader refers to the module or its data."""
        return {**vars(self), "loaders": None, "event": None, "checkpoint": None}

    @property
    def repeats_batch(self) -> bool:
        """Whether a resume from here trains on the fetched batch again, since it has not yet changed the weights."""
        return self.step_before_batch == self.facade.updates()

    def enter(self, stage: Stage, pending_hooks: list[str] | None = None) -> None:
        has_event = stage in (Stage.EPOCH_START, Stage.BATCH_END, Stage.EPOCH_END)
        self.stage, self.pending_hooks = stage, pending_hooks if has_event else None
        self.validation_end = None

    def reset(self) -> None:
        """Drop what an earlier `fit` left, but for Lightning's counters."""
        self.loaders = self.event = self.step_before_batch = self.validation.loaders = self.validation.event = None
        self.earlier_event_files = {}
        self.enter(Stage.BETWEEN_EPOCHS)
