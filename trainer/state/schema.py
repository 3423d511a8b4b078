"""The layout of the key that Restrike adds to a checkpoint."""

from typing import Any, TypedDict

import torch

from restrike.data.sources.random_state import RandomState

KEY = "restrike"
FORMAT = 3

ComponentStates = dict[str, Any]  # by key; each value has the type that its component declares


class Randomness(TypedDict):
    host: RandomState
    device: torch.Tensor | None
    owned: dict[str, object]  # by the generator's path in the module, the data module or the training loader


class _OptionalRequest(TypedDict, total=False):
    lightning_sampler: bool  # whether Lightning may put in its DistributedSampler, as in some runs of 0.1.3 and earlier


class LoaderRequest(_OptionalRequest):
    """The epoch and the random state in which the user's `*_dataloader()` ran."""

    epoch: int
    random: Randomness


class RankState(TypedDict):
    components: ComponentStates
    truncation: ComponentStates | None  # where a longer run goes on, if a limit ended the saved epoch early


class _Labelled(TypedDict, total=False):
    label: dict[str, str]  # of a run at W&B or MLflow: the project and the names that the user gave it


class LoggerVersion(_Labelled):
    kind: str
    version: int | str


class FileNotes(TypedDict):
    """About a file that a ModelCheckpoint or a signal saved."""

    step: int
    is_finite: bool
    rotates: bool  # whether a ModelCheckpoint means to delete it in its turn
    replaces: dict[str, list[str]]  # by `state_key`: the names of the files that are deleted right after this save


class _OptionalRunState(TypedDict, total=False):
    file: FileNotes
    after_evaluation: bool  # `validate`, `test` or `predict` has loaded weights since the last `fit`
    after_error: bool  # an error had ended a run of several ranks, whose states it therefore lacks


class RunState(_OptionalRunState):
    format: int
    run: str  # a random id, which a resumed run inherits
    progress: list[int]  # orders the checkpoints of one run that have the same `global_step`
    logs: list[LoggerVersion]
    ranks: list[RankState]  # empty if the checkpoint was saved outside a fit
