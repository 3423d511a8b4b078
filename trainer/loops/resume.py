"""Takes a fit from a loaded checkpoint to where the loop goes on: restores the state, and repeats the start hooks."""

from restrike.compat.callbacks import FINDERS, callbacks_of
from restrike.compat.lightning import WEIGHT_AVERAGING, pl
from restrike.data.errors import warn_resume
from restrike.loops.bars import position_bar
from restrike.loops.evaluation import EvaluationLoop
from restrike.loops.hooks import Event, only_displays
from restrike.loops.start_hooks import StartHookGuard
from restrike.loops.training_hooks import epoch_start, train_start
from restrike.state.component import Restore
from restrike.state.data import LoadersState, TrainData, ValidationData, has_data_left
from restrike.state.fit_state import LoadedCheckpoint, Stage
from restrike.state.manager import StateManager
from restrike.state.plugin import PluginState
from restrike.state.progress import Progress
from restrike.state.randomness import RNG, StartHookRNG

_ONCE_AN_EPOCH = (pl.callbacks.LearningRateMonitor, *FINDERS)  # they would log, or search, a second time


class Resume:
    """`restore_progress` runs before the training loaders are set up, and `restore_rest` after."""

    def __init__(self, checkpoint: LoadedCheckpoint, state: StateManager, validation: EvaluationLoop) -> None:
        self._checkpoint, self._state, self._validation = checkpoint, state, validation
        self._fit, self._trainer = state.fit, validation.trainer
        self._has_position = bool(checkpoint.components)  # else stock Lightning saved it, or we did outside a fit
        self._restarts_epoch = False

    def restore_progress(self) -> None:
        fit = self._fit
        if not self._has_position:
            return fit.enter(Stage(fit.facade.infer_stage()), [])
        self._state.begin_resume()
        self._state.restore(Restore.BEFORE_DATA)
        if not self._checkpoint.resume_data and has_data_left(fit.stage, self._state.saved(TrainData)):
            self._restarts_epoch = True
            fit.facade.restart_epoch()
            fit.enter(Stage.BETWEEN_EPOCHS)

    def has_work(self) -> bool:
        """Whether the saved run, had it gone on under these limits, would still have finished its open epoch."""
        trainer = self._trainer
        if self._fit.stage is Stage.BETWEEN_EPOCHS or trainer.num_training_batches == 0:
            return False
        assert trainer.max_epochs is not None
        return not (-1 < trainer.max_epochs <= trainer.current_epoch or -1 < trainer.max_steps < trainer.global_step)

    def restore_without_training(self) -> None:
        """A checkpoint that is saved after this fit asks the plugin for its state, so the plugin must have it."""
        if self._has_position:
            self._state[PluginState].load_state_dict(self._state.saved(PluginState))

    def restore_rest(self) -> None:
        if not self._has_position:
            return self._continue_without_position()
        state, trainer = self._state, self._trainer
        self._set_up_validation()
        state.restore(Restore.BEFORE_HOOKS, restarts_epoch=self._restarts_epoch)
        in_epoch = self._repeat_start_hooks()
        state.restore(Restore.AFTER_HOOKS, restarts_epoch=self._restarts_epoch)
        if state.saved(Progress)["uses_averaged_weights"]:
            for callback in callbacks_of(trainer, WEIGHT_AVERAGING):
                callback.on_validation_epoch_end(trainer, trainer.lightning_module)  # swaps the trained ones back
        if in_epoch and self._fit.stage is not Stage.EPOCH_START:
            position_bar(trainer, self._fit.facade.batch_idx + 1)
        state[RNG].load_state_dict({**state.saved(RNG), "owned": {}})  # restoring may have drawn from the global ones
        state.end_resume()

    def _continue_without_position(self) -> None:
        warn_resume(
            f"{self._checkpoint.path} holds no data position or random state, as it was not saved by a Restrike fit. "
            "Training goes on from its step, but not bit for bit."
        )
        facade, loaders = self._fit.facade, self._fit.loaders
        self._validation.set_up_for_bar(self._fit.facade)
        if self._repeat_start_hooks() and loaders is not None:
            loaders.fetcher.start(self._trainer.current_epoch)
            loaders.fetcher.count_from(facade.batch_idx + 1)
            facade.logs.return_to_training()
            position_bar(self._trainer, facade.batch_idx + 1)

    def _set_up_validation(self) -> None:
        if self._state.saved(ValidationData) is not None:
            if self._trainer.enable_validation:
                self._validation.set_up_during_training(saved_loaders(self._state, ValidationData))
        elif self._state.saved(TrainData) is None:  # saved before training began
            self._validation.set_up_for_bar(self._fit.facade)

    def _repeat_start_hooks(self) -> bool:
        """Let hooks set up what no checkpoint holds, and undo their changes to what it does hold.

        Returns whether `on_train_epoch_start` was among them.
        """
        trainer, fit = self._trainer, self._fit
        on_train_start = train_start(trainer)
        on_epoch_start = epoch_start(trainer).where(lambda owner: not isinstance(owner, _ONCE_AN_EPOCH))
        if fit.stage is Stage.EPOCH_START:
            on_epoch_start.without(fit.pending_hooks or [])  # the loop calls those
        in_epoch = self._needs_epoch_start()
        after_end_hooks = self._has_position and (
            self._state.resumes_from_truncation or self._state.saved(Progress)["after_training"]
        )
        guard = StartHookGuard(trainer, self._checkpoint, after_end_hooks=after_end_hooks)
        epoch = trainer.current_epoch + (fit.stage is Stage.EPOCH_END and not in_epoch)
        with guard.around(on_train_start), fit.facade.as_in_epoch(epoch):
            self._repeat(on_train_start)
        if in_epoch:
            with guard.around(on_epoch_start):
                fit.facade.set_sampler_epochs()
                self._repeat(on_epoch_start)
        guard.finish()
        return in_epoch

    def _needs_epoch_start(self) -> bool:
        """At the end of an epoch, only if a hook is pending that may count on what its start hook sets up."""
        trainer, fit = self._trainer, self._fit
        if fit.stage is not Stage.EPOCH_END:
            return fit.stage is not Stage.BETWEEN_EPOCHS
        pending = fit.pending_hooks or []
        users = Event(trainer, "on_train_epoch_end", "non-monitors", "module").only(pending)
        if not all(only_displays(listener.owner) for listener in users.listeners):
            return True
        fit.pending_hooks = Event(trainer, "on_train_epoch_end", "monitors").only(pending).names()
        # SWA rebuilds its scheduler at the start of an epoch, which must not move the learning rate.
        return bool(callbacks_of(trainer, pl.callbacks.StochasticWeightAveraging))

    def _repeat(self, event: Event) -> None:
        self._state[StartHookRNG].rewind(event.name)
        event()
        self._fit.checkpoint = self._checkpoint  # a hook may have run the Tuner, whose own fit clears it


def saved_loaders(state: StateManager, kind: type[TrainData | ValidationData]) -> LoadersState | None:
    """During a resume, what is needed to ask for the loaders as the saved run did."""
    checkpoint = state.fit.checkpoint
    return state.saved(kind) if checkpoint and checkpoint.components and checkpoint.resume_data else None
