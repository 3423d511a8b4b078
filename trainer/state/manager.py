"""Saves and restores all components, as the table says."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, TypeVar

from restrike.compat import ranks
from restrike.state import encoding
from restrike.state.component import Capture, Component, Restore, Row, Scope, State
from restrike.state.fit_state import FitState, Stage
from restrike.state.log_files import LogFiles
from restrike.state.progress import Progress, StopReasons
from restrike.state.registry import COMPONENTS
from restrike.state.schema import FORMAT, ComponentStates, RankState, RunState

C = TypeVar("C", bound=Component[Any])


class StateManager:
    """Most checkpoints describe the present. Three kinds use a snapshot that was taken earlier:

    - inside validation, its start, because a partial pass is run again;
    - after a step or time limit ended an epoch early, that moment (the truncation), where a longer run goes on;
    - after `fit`, its end, because what the process has drawn since is no part of the run.
    """

    def __init__(self, fit: FitState) -> None:
        self.fit = fit
        self.truncation: ComponentStates | None = None
        self._before_validation: ComponentStates = {}
        self._frozen: ComponentStates | None = None  # stands for the present after `fit`, and during a resume

    def __getstate__(self) -> dict[str, object]:
        return vars(StateManager(self.fit))  # a copy has no run under way

    def __getitem__(self, kind: type[C]) -> C:
        return next(component for component in self._components.values() if isinstance(component, kind))

    def reset(self) -> None:
        vars(self).pop("_components", None)
        self.truncation, self._before_validation, self._frozen = None, {}, None

    @contextmanager
    def new_run(self) -> Iterator[None]:
        """Fresh components and snapshots. The Tuner may start a run from a hook of another, which then goes on."""
        fit = self.fit
        stage, event, outer = fit.stage, fit.event, dict(vars(self))
        fit.stage, fit.event, fit.step_before_batch = Stage.BETWEEN_EPOCHS, None, None
        self.reset()
        self._components  # noqa: B018  # made now, since some note how the run starts
        try:
            yield
        finally:
            if event is not None:
                fit.stage, fit.event = stage, event
                vars(self).update(outer)

    # Saving.

    def snapshot_validation_start(self) -> None:
        self._before_validation = self._capture(Capture.SNAPSHOT)

    def snapshot_truncation(self) -> None:
        if self.truncation is None:
            self.truncation = self._capture(Capture.SNAPSHOT | Capture.TRUNCATION)
            progress = self.state_of(Progress, self.truncation)
            if progress["stage"] == Stage.BATCH_END:  # its hooks have run, and only the counters are behind
                progress["stage"], progress["batch_is_open"] = Stage.BATCH.value, True

    def snapshot_end(self) -> None:
        self._frozen = self._capture(Capture.SNAPSHOT)
        self.state_of(Progress, self._frozen)["after_training"] = True

    def state_dict(self, run: str) -> RunState:
        """All ranks' state. Every rank must call this."""
        fit, trainer = self.fit, self.fit.facade.trainer
        components = {**(self._frozen or self._snapshot()), **self._capture(Capture.SAVE)}
        own = RankState(components=self._own(components), truncation=self.truncation and self._own(self.truncation))
        in_end_hooks = fit.validation.event is not None
        progress = [fit.facade.total_batch_idx, trainer.current_epoch, list(Stage).index(fit.stage), int(in_end_hooks)]
        logs = LogFiles.versions(self.state_of(LogFiles, components))
        return RunState(
            format=FORMAT, run=run, progress=progress, logs=logs, ranks=ranks.gather(trainer, encoding.encode(own))
        )

    # Restoring.

    def for_this_rank(self, saved: list[RankState]) -> RankState:
        truncations = [rank["truncation"] or {} for rank in saved]
        components = self._select([rank["components"] for rank in saved])
        return RankState(components=components, truncation=self._select(truncations) if truncations[0] else None)

    def begin_resume(self) -> None:
        """Decide whether the run goes on from the truncation or from the save."""
        checkpoint, trainer = self.fit.checkpoint, self.fit.facade.trainer
        assert checkpoint is not None
        at_save, truncation = checkpoint.components, checkpoint.truncation or {}
        at_truncation = {**at_save, **truncation}
        # What callbacks decided on a truncated epoch, a longer run would not have decided.
        stop_reasons = self.state_of(StopReasons, at_truncation)
        stops = trainer.should_stop or self[StopReasons].ended_run(stop_reasons)
        if truncation and not stops and not -1 < trainer.max_steps <= trainer.global_step:
            checkpoint.components = at_truncation
            self.state_of(Progress, truncation)["after_training"] = self.state_of(Progress, at_save)["after_training"]
        else:
            checkpoint.components = {**at_save, _key_of(StopReasons): stop_reasons}
            self.truncation = checkpoint.truncation
        self._frozen = checkpoint.components

    def restore(self, phase: Restore, *, restarts_epoch: bool = False) -> None:
        for row, state in self._saved():
            if phase in row.restore and not (row.per_epoch and restarts_epoch):
                self._components[row.key].load_state_dict(state)

    def end_resume(self) -> None:
        for row, state in self._saved():
            self._components[row.key].warn_if_inexact(state)
        self._frozen = None

    def saved(self, kind: type[Component[State]]) -> State:
        """A component's state in the checkpoint that is being resumed."""
        assert self.fit.checkpoint is not None
        return self.state_of(kind, self.fit.checkpoint.components)

    @staticmethod
    def state_of(kind: type[Component[State]], states: ComponentStates) -> State:
        return states[_key_of(kind)]

    @cached_property
    def _components(self) -> dict[str, Component[Any]]:
        return {row.key: row.component(self.fit) for row in COMPONENTS}

    def _capture(self, when: Capture) -> ComponentStates:
        return {row.key: self._components[row.key].state_dict() for row in COMPONENTS if row.capture & when}

    def _snapshot(self) -> ComponentStates:
        before, validation = self._before_validation, self.fit.validation
        if self.fit.stage is not Stage.VALIDATION:
            return self._capture(Capture.SNAPSHOT)
        if validation.event is None:  # inside the pass
            self.state_of(Progress, before)["uses_averaged_weights"] = validation.uses_averaged_weights
            return before
        kept = {row.key: before[row.key] for row in COMPONENTS if Capture.BEFORE_VALIDATION in row.capture}
        return {**self._capture(Capture.SNAPSHOT), **kept}

    def _own(self, states: ComponentStates) -> ComponentStates:
        """What this rank writes, in the order of the table."""
        first = self.fit.facade.trainer.is_global_zero
        rows = [row for row in COMPONENTS if first or row.scope is not Scope.REPLICATED]
        return {row.key: states[row.key] for row in rows if row.key in states}

    def _select(self, saved: list[ComponentStates]) -> ComponentStates:
        trainer, states = self.fit.facade.trainer, {}
        for row in (row for row in COMPONENTS if row.key in saved[0]):
            if row.scope is Scope.REPLICATED:
                states[row.key] = encoding.decode(saved[0][row.key])
            elif len(saved) == trainer.world_size:
                states[row.key] = encoding.decode(saved[trainer.global_rank][row.key])
            else:
                states[row.key] = self._components[row.key].reshard([encoding.decode(one[row.key]) for one in saved])
        return states

    def _saved(self) -> list[tuple[Row, object]]:
        states = self.fit.checkpoint.components if self.fit.checkpoint else {}
        return [(row, states[row.key]) for row in COMPONENTS if row.key in states]


def _key_of(kind: type) -> str:
    return next(row.key for row in COMPONENTS if row.component is kind)
