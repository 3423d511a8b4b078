"""The layout of the key that Restrike adds to a checkpoint."""

from typing import TypedDict

from restrike.state.fit_state import ComponentStates

KEY = "restrike"
FORMAT = 2


class RankState(TypedDict):
    components: ComponentStates
    truncation: ComponentStates | None  # where a longer run goes on, if a limit ended the saved epoch early


class LoggerVersion(TypedDict):
    kind: str
    version: int | str


class RunState(TypedDict):
    format: int
    run: str  # a random id, which a resumed run inherits
    progress: list[int]  # orders the checkpoints of one run that have the same `global_step`
    logs: list[LoggerVersion]
    ranks: list[RankState]  # empty if the checkpoint was saved outside a fit
