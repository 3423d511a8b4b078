"""Saves and restores all components, as the table says."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from restrike.data.errors import warn_resume
from restrike.state import encoding
from restrike.state.component import Capture, Component, Restore, Row, Scope, State
from restrike.state.fit_state import FitState, Stage
from restrike.state.gathering import gather_states, own_copy
from restrike.state.log_files import LogFiles, saved_versions
from restrike.state.plugin import PluginState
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
        self._rows = list(COMPONENTS)  # a copy, which a spawned rank gets too
        self._components: dict[str, Component[Any]] = {}
        self.truncation: ComponentStates | None = None
        self.resumes_from_truncation = False
        self._before_validation: ComponentStates = {}
        self._pinned: ComponentStates | None = None  # stands for the present after `fit`, and during a resume

    def __getstate__(self) -> dict[str, object]:
        return {**vars(StateManager(self.fit)), "_rows": self._rows}  # a copy has no run under way

    def __getitem__(self, kind: type[C]) -> C:
        return cast(C, self._component(_row_of(kind)))

    def reset(self) -> None:
        """For a new `fit`, which takes the table as it is now."""
        vars(self).update(vars(StateManager(self.fit)))

    @contextmanager
    def new_run(self) -> Iterator[None]:
        """Fresh snapshots, and fresh components but for those that may have been restored already.

        The Tuner may start a run from a hook of another, which then goes on.
        """
        fit = self.fit
        stage, event, outer = fit.stage, fit.event, dict(vars(self))
        fit.stage, fit.event, fit.step_before_batch = Stage.BETWEEN_EPOCHS, None, None
        self.truncation, self._before_validation, self._pinned = None, {}, None
        self._components = {
            row.key: self._component(row) if Restore.WITH_CALLBACKS in row.restore else row.component(fit)
            for row in self._rows
        }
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

    def snapshot_end(self, *, after_training: bool = True) -> None:
        self._pinned = self._capture(Capture.SNAPSHOT)
        self.state_of(Progress, self._pinned)["after_training"] = after_training

    def state_dict(self, run: str) -> RunState:
        """Every rank must call this. Those that write no file get only their own state."""
        fit, trainer = self.fit, self.fit.facade.trainer
        components = {**(self._pinned or self._snapshot()), **self._capture(Capture.SAVE)}
        truncation = self.truncation and self._sorted(self.truncation)
        own = RankState(components=self._sorted(components), truncation=truncation)
        in_end_hooks = fit.validation.event is not None
        progress = [fit.facade.total_batch_idx, trainer.current_epoch, list(Stage).index(fit.stage), int(in_end_hooks)]
        logs = saved_versions(trainer, self.state_of(LogFiles, components))
        replicated = {row.key for row in self._rows if row.scope is Scope.REPLICATED}
        states = gather_states(trainer, encoding.encode(own), replicated)
        return RunState(format=FORMAT, run=run, progress=progress, logs=logs, ranks=states)

    # Restoring.

    def for_this_rank(self, saved: list[RankState]) -> RankState:
        if unknown := sorted(saved[0]["components"].keys() - {row.key for row in self._rows}):
            warn_resume(
                f"The checkpoint holds the state components {unknown}, which are not registered here, so their state "
                "is lost. Call register_component for each before `fit`."
            )
        truncations = [rank["truncation"] or {} for rank in saved]
        components = self._select([rank["components"] for rank in saved])
        return RankState(components=components, truncation=self._select(truncations) if truncations[0] else None)

    def edit_checkpoint(self) -> None:
        """Before anything is loaded: if the run will go on from the truncation, put its values in the checkpoint."""
        checkpoint = self.fit.checkpoint
        assert checkpoint is not None
        self[PluginState].before_loading(self.saved(PluginState))
        if checkpoint.truncation and self._goes_past_truncation(checkpoint.contents["global_step"]):
            for row in self._rows:
                if Restore.INTO_CHECKPOINT in row.restore and row.key in checkpoint.truncation:
                    self._component(row).load_state_dict(checkpoint.truncation[row.key])

    def begin_resume(self) -> None:
        """Decide whether the run goes on from the truncation or from the save."""
        checkpoint, trainer = self.fit.checkpoint, self.fit.facade.trainer
        assert checkpoint is not None
        at_save, truncation = checkpoint.components, checkpoint.truncation or {}
        at_truncation = {**at_save, **truncation}
        stop_reasons = self.state_of(StopReasons, at_truncation)
        self.resumes_from_truncation = not trainer.should_stop and self._goes_past_truncation(trainer.global_step)
        if self.resumes_from_truncation:
            checkpoint.components = at_truncation
            self.state_of(Progress, truncation)["after_training"] = self.state_of(Progress, at_save)["after_training"]
        else:
            checkpoint.components = {**at_save, _row_of(StopReasons).key: stop_reasons}
            self.truncation = checkpoint.truncation
        self._pinned = dict(checkpoint.components)

    def restore(self, phase: Restore, *, restarts_epoch: bool = False) -> None:
        for row, state in self._saved():
            if phase in row.restore and not (row.per_epoch and restarts_epoch):
                self._component(row).load_state_dict(state)

    def end_resume(self) -> None:
        for row, state in self._saved():
            self._component(row).warn_if_inexact(state)
        self._pinned = None

    def saved(self, kind: type[Component[State]]) -> State:
        """A component's state in the checkpoint that is being resumed."""
        assert self.fit.checkpoint is not None
        return self.state_of(kind, self.fit.checkpoint.components)

    @staticmethod
    def state_of(kind: type[Component[State]], states: ComponentStates) -> State:
        return states[_row_of(kind).key]

    def _goes_past_truncation(self, global_step: int) -> bool:
        checkpoint = self.fit.checkpoint
        if checkpoint is None or not checkpoint.truncation or -1 < self.fit.facade.trainer.max_steps <= global_step:
            return False
        # What callbacks decided on a truncated epoch, a longer run would not have decided.
        reasons = self.state_of(StopReasons, {**checkpoint.components, **checkpoint.truncation})
        return not self[StopReasons].ended_run(reasons)

    def _component(self, row: Row) -> Component[Any]:
        if row.key not in self._components:
            self._components[row.key] = row.component(self.fit)
        return self._components[row.key]

    def _capture(self, when: Capture) -> ComponentStates:
        return {row.key: self._component(row).state_dict() for row in self._rows if row.capture & when}

    def _snapshot(self) -> ComponentStates:
        before, validation = self._before_validation, self.fit.validation
        if self.fit.stage is not Stage.VALIDATION:
            return self._capture(Capture.SNAPSHOT)
        if validation.event is None:  # inside the pass
            self.state_of(Progress, before)["uses_averaged_weights"] = validation.uses_averaged_weights
            return before
        kept = {row.key: before[row.key] for row in self._rows if Capture.BEFORE_VALIDATION in row.capture}
        return {**self._capture(Capture.SNAPSHOT), **kept}

    def _sorted(self, states: ComponentStates) -> ComponentStates:
        return {row.key: states[row.key] for row in self._rows if row.key in states}

    def _select(self, saved: list[ComponentStates]) -> ComponentStates:
        trainer, states = self.fit.facade.trainer, {}
        for row in (row for row in self._rows if row.key in saved[0]):
            if row.scope is Scope.REPLICATED:
                states[row.key] = encoding.decode(saved[0][row.key])
            elif len(saved) == trainer.world_size and not self._component(row).always_reshards:
                states[row.key] = encoding.decode(saved[trainer.global_rank][row.key])
            else:
                component, parts = self._component(row), [encoding.decode(one[row.key]) for one in saved]
                only_reads = component.reshard_only_reads or row.component.reshard is Component.reshard
                states[row.key] = component.reshard(parts if only_reads else own_copy(parts))
        return own_copy(states) if len(saved) > 1 else states

    def _saved(self) -> list[tuple[Row, object]]:
        states = self.fit.checkpoint.components if self.fit.checkpoint else {}
        return [(row, states[row.key]) for row in self._rows if row.key in states]


def _row_of(kind: type) -> Row:
    return next(row for row in COMPONENTS if row.component is kind)
