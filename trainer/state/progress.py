"""How far the loop is, and whether it has been told to stop."""

from typing import TypedDict

from restrike.compat.callbacks import callbacks_of, has_fired
from restrike.compat.evaluation_loop import EvaluationCounters
from restrike.compat.fit_loop import FitCounters
from restrike.compat.lightning import WEIGHT_AVERAGING, pl, rank_zero_info
from restrike.data.errors import warn_resume
from restrike.state.component import Component
from restrike.state.fit_state import Stage, ValidationEnd

_AVERAGING: tuple[type[pl.Callback], ...] = (pl.callbacks.StochasticWeightAveraging, *WEIGHT_AVERAGING)


class ProgressState(TypedDict):
    stage: str
    pending_hooks: list[str]  # the listeners that the stage's event had not reached
    counters: FitCounters
    validation_end: ValidationEnd | None
    inside_step: bool
    batch_is_open: bool  # the loggers' step has yet to count the last batch
    uses_averaged_weights: bool  # the checkpoint's weights are WeightAveraging's, swapped in for validation
    after_training: bool


class Progress(Component[ProgressState]):
    def state_dict(self) -> ProgressState:
        fit, validation = self.fit, self.fit.validation
        inside_step, end = fit.step_before_batch is not None, None
        if fit.stage is Stage.VALIDATION and (event := validation.event):
            outputs = [dict(metrics) for metrics in validation.outputs]
            end = ValidationEnd(hook=event.name, pending_hooks=event.pending_hooks(), outputs=outputs)
        return ProgressState(
            stage=(Stage.BATCH_END if inside_step and not fit.repeats_batch else fit.stage).value,
            pending_hooks=fit.event.pending_hooks() if fit.event else [],
            counters=fit.facade.counters(without_open_batch=fit.repeats_batch),
            validation_end=end,
            inside_step=inside_step,
            batch_is_open=False,
            uses_averaged_weights=False,
            after_training=False,
        )

    def load_state_dict(self, state: ProgressState) -> None:
        fit = self.fit
        fit.facade.load_counters(state["counters"])
        if state["batch_is_open"]:
            fit.facade.batch_closed()
        fit.enter(Stage(state["stage"]), state["pending_hooks"])
        fit.validation_end = state["validation_end"]

    def warn_if_inexact(self, state: ProgressState) -> None:
        assert self.fit.checkpoint is not None
        path = self.fit.checkpoint.path
        if state["inside_step"]:
            warn_resume(f"{path} was saved in the middle of a training step, so the run goes on, but not bit for bit.")
        if callbacks_of(self.trainer, pl.callbacks.ModelPruning):
            warn_resume("ModelPruning does not save its masks, so the run goes on, but not bit for bit.")
        if state["after_training"] and callbacks_of(self.trainer, _AVERAGING):
            warn_resume(
                f"{path} was saved after training had ended, when the averaged weights may have replaced the "
                "trained ones. So the run goes on, but not bit for bit. Resume from a file saved during training."
            )

    @classmethod
    def describe(cls, state: ProgressState) -> dict[str, str]:
        return {"stage": state["stage"]}


class StopState(TypedDict):
    stopped_by: list[str]  # the `state_key` of each EarlyStopping that has fired
    stop_is_pending: bool


class StopReasons(Component[StopState]):
    was_deferred = False  # whether `min_epochs` or `min_steps` has put off a request to stop

    def state_dict(self) -> StopState:
        trainer = self.trainer
        stoppers = callbacks_of(trainer, pl.callbacks.EarlyStopping) if trainer.should_stop else []
        is_asked = trainer.should_stop or self.fit.facade.signals.stop_is_held
        return StopState(
            stopped_by=[stopper.state_key for stopper in stoppers if has_fired(stopper)],
            stop_is_pending=is_asked and (self.was_deferred or not self.fit.facade.can_stop_early),
        )

    def load_state_dict(self, state: StopState) -> None:
        trainer = self.trainer
        if self.ended_run(state):
            rank_zero_info("EarlyStopping had ended the saved run. To train on, resume without that callback.")
            trainer.should_stop = True
        if state["stop_is_pending"] and (trainer.min_epochs or trainer.min_steps):
            trainer.should_stop = self.was_deferred = True

    def ended_run(self, state: StopState) -> bool:
        """Whether a callback that this run has too had ended the saved one."""
        stoppers = callbacks_of(self.trainer, pl.callbacks.EarlyStopping)
        return any(stopper.state_key in state["stopped_by"] for stopper in stoppers)


class ValidationCounters(Component[EvaluationCounters | None]):
    def state_dict(self) -> EvaluationCounters | None:
        return self.fit.facade.validation.counters() if self.fit.validation.loaders else None

    def load_state_dict(self, state: EvaluationCounters | None) -> None:
        if state is not None:
            self.fit.facade.validation.load_counters(state)


class ValidationClock(Component[float]):
    """The seconds since the last validation, for a `val_check_interval` that is a time."""

    incidental = ""

    def state_dict(self) -> float:
        facade = self.fit.facade
        by_clock = facade.seconds_between_validations is not None and self.fit.stage is not Stage.VALIDATION
        return facade.seconds_since_validation if by_clock else 0.0

    def load_state_dict(self, state: float) -> None:
        self.fit.facade.seconds_since_validation = state
