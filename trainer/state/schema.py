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


class LoaderRequest(TypedDict):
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


class RunState(TypedDict):
    format: int
    run: str  # a random id, which a resumed run inherits
    progress: list[int]  # orders the checkpoints of one run that have the same `global_step`
    logs: list[LoggerVersion]
    ranks: list[RankState]  # empty if the checkpoint was saved outside a fit
