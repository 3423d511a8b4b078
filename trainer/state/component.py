"""One piece of saved state, and the row of the table that says how it is handled."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, Flag, auto
from typing import Any, ClassVar, Generic, TypeVar

from restrike.state.fit_state import FitState

State = TypeVar("State")


class Scope(Enum):
    """How the ranks' states relate, which decides what a resume on another number of ranks does.

    For example:

        Row("temperature", Temperature, scope=Scope.REPLICATED)

    Attributes:
        PER_RANK: Each rank has its own. A new rank starts from a copy of an old one's.
        REPLICATED: Only rank 0's is saved, and every rank loads it.
        SHARDED: Each rank has a part of one whole, which `reshard` divides again.
    """

    PER_RANK = auto()
    REPLICATED = auto()
    SHARDED = auto()


class Restore(Flag):
    """When `load_state_dict` is called. Within one phase, components load in the order of the table.

    For example:

        Row("temperature", Temperature, restore=Restore.BEFORE_DATA)

    Attributes:
        INTO_CHECKPOINT: Before `on_load_checkpoint`, and only with a truncation's state. It edits what is loaded.
        WITH_CALLBACKS: Before `on_fit_start`.
        BEFORE_DATA: Before the loaders are set up.
        BEFORE_HOOKS: Before `on_train_start` and `on_train_epoch_start` are called again.
        AFTER_HOOKS: After those hooks.
        AROUND_HOOKS: Both, so that the hooks see the state, and what they do to it is undone.
    """

    INTO_CHECKPOINT = auto()
    WITH_CALLBACKS = auto()
    BEFORE_DATA = auto()
    BEFORE_HOOKS = auto()
    AFTER_HOOKS = auto()
    AROUND_HOOKS = BEFORE_HOOKS | AFTER_HOOKS


class Capture(Flag):
    """When `state_dict` is called. `StateManager` explains the snapshots."""

    SNAPSHOT = auto()  # in every snapshot, and at a save that uses none
    SAVE = auto()  # at the save itself, also if the save uses an earlier snapshot
    TRUNCATION = auto()  # only in the snapshot of an epoch that a limit ends early
    BEFORE_VALIDATION = auto()  # with SNAPSHOT: validation changes it for a while, so it is never saved from there


class Component(ABC, Generic[State]):
    """Saves and restores one piece of a run. Each run of the fit loop makes its own instance.

    The state may hold tensors, NumPy arrays, and plain Python values and containers.

    For example:

        class Temperature(Component):
            def state_dict(self):
                return {"value": self.trainer.lightning_module.temperature}

            def load_state_dict(self, state):
                self.trainer.lightning_module.temperature = state["value"]

    Args:
        fit: The state of the fit loop. It is kept as `self.fit`, and its Trainer as `self.trainer`.
    """

    #: A regular expression for the places in the state, each with a leading dot, that differ between two executions
    #: of one run, such as paths and clocks. `restrike diff` passes over them. The empty one means the whole state.
    incidental: ClassVar[str | None] = None
    #: Whether `reshard` changes no tensor that it is given. Then all ranks' states need not be copied into memory.
    reshard_only_reads: ClassVar[bool] = False

    def __init__(self, fit: FitState) -> None:
        self.fit, self.trainer = fit, fit.facade.trainer

    @abstractmethod
    def state_dict(self) -> State:
        """It may be kept and written later, so it must not share anything that training goes on to change."""

    @abstractmethod
    def load_state_dict(self, state: State) -> None: ...

    @property
    def always_reshards(self) -> bool:
        """Whether `reshard` is also called on the same number of ranks."""
        return False

    def reshard(self, states: list[State]) -> State:
        """This rank's state, given those of all ranks of a run that had another number of them."""
        return states[self.trainer.global_rank % len(states)]

    def inherited(self, states: list[State]) -> list[State]:
        """For `reshard`: the old ranks' states that fall to this rank. Each goes to exactly one, so some get none."""
        return states[self.trainer.global_rank :: self.trainer.world_size]

    def warn_if_inexact(self, state: State) -> None:
        """Called once, when all state is restored."""

    @classmethod
    def describe(cls, state: State) -> Mapping[str, object]:
        """Facts for `restrike inspect`. Tensors are not loaded for it, so only plain values can be read."""
        return {}


@dataclass(frozen=True)
class Row:
    """One row of the table of components, which says how a component is saved and restored.

    For example:

        Row("temperature", Temperature, Scope.PER_RANK, Restore.AFTER_HOOKS)

    Args:
        key: The name of its state in the checkpoint.
        component: The subclass of `Component`.
        scope: How the ranks' states relate.
        restore: When the state is loaded.
        capture: When the state is taken. The default suits state that training changes.
        per_epoch: With True, it is not restored if `resume_data=False` starts the epoch again.
    """

    key: str
    component: type[Component[Any]]
    scope: Scope = Scope.PER_RANK
    restore: Restore = Restore.AFTER_HOOKS
    capture: Capture = Capture.SNAPSHOT
    per_epoch: bool = False

    def __post_init__(self) -> None:
        if self.scope is Scope.SHARDED and self.component.reshard is Component.reshard:
            raise TypeError(f"{self.component.__name__} is sharded but has no `reshard`. Define it, or use PER_RANK.")
