"""Returns a fit to the point that a checkpoint describes."""

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from restrike.checkpoints import module_state
from restrike.checkpoints.epoch_outputs import restore_epoch_outputs
from restrike.checkpoints.metrics import restore_metrics, unknown_metrics
from restrike.checkpoints.revisions import was_read_otherwise
from restrike.compat.callbacks import (
    FINDERS,
    ModelCheckpoint,
    callbacks_of,
    load_callback_states,
    position_bar,
    recall_model_checkpoint_memory,
)
from restrike.compat.lightning import WEIGHT_AVERAGING, pl, rank_zero_info
from restrike.data.sources import ResumeError, ResumeWarning
from restrike.loops.hooks import Event, is_override, only_displays
from restrike.loops.stages import Stage
from restrike.plugins import DDPPlugin, TrainingTypePlugin
from restrike.state.randomness import restore_randomness

if TYPE_CHECKING:
    from restrike.loops.fit import FitLoop

_CURE = "To keep the model, the optimizer and the step, and start the data afresh, pass Trainer(resume_data=False)."
# Their start hooks change nothing that a checkpoint holds.
_HARMLESS = (ModelCheckpoint, pl.callbacks.Timer, pl.callbacks.LearningRateMonitor)
_AVERAGING = (pl.callbacks.StochasticWeightAveraging, *WEIGHT_AVERAGING)
_ONCE_AN_EPOCH = (pl.callbacks.LearningRateMonitor, *FINDERS)  # they would log, or search, a second time


class Resumption:
    """`locate` sets the counters and the stage; `restart` calls the start hooks and restores all the rest.

    Args:
        saved: This rank's state from the checkpoint, or None for a checkpoint of stock Lightning.
        restore_again: Loads the module, the data module and the callbacks from the checkpoint once more.
    """

    def __init__(
        self, saved: dict[str, Any] | None, *, path: str, resume_data: bool, restore_again: Callable[[], None]
    ) -> None:
        self._saved = saved
        self._path = path
        self._resume_data = resume_data
        self._restore_again = restore_again
        self._point: dict[str, Any] = saved["point"] if saved else {}
        self._abandons_epoch = False

    def saved_loaders(self, prefix: str) -> dict[str, Any] | None:
        return self._point.get(prefix) if self._resume_data else None

    def locate(self, loop: "FitLoop") -> None:
        if self._saved is None:
            return loop.enter(Stage(loop.facade.settle_stock_counters()), [], None)
        trainer, saved = loop.trainer, self._saved
        # A verdict on an epoch that a limit had cut short is none that the unbroken run would have reached.
        verdicts = {**saved, **(saved["cut"] or {})}
        stoppers = {stopper.state_key for stopper in callbacks_of(trainer, pl.callbacks.EarlyStopping)}
        if stoppers.intersection(verdicts["stopped_by"]):
            rank_zero_info("EarlyStopping had ended the saved run. To train on, resume without that callback.")
            trainer.should_stop = True
        goes_further = not trainer.should_stop and not -1 < trainer.max_steps <= trainer.global_step
        if verdicts["stop_is_pending"] and (trainer.min_epochs or trainer.min_steps):
            trainer.should_stop = loop.bookmark.stop_was_put_off = True
        if saved["cut"] and goes_further:
            self._point = saved["cut"]
            # The cut epoch's closing hooks have moved these, and a run that was never cut would not have.
            module_state.restore_schedule(trainer, self._point["schedule"])
        else:
            loop.bookmark.cut = saved["cut"]
        point = loop.bookmark.pinned = self._point
        loop.bookmark.hook_random_states = point["hook_random_states"]
        loop.facade.load_counters(point["counters"])
        if point.get("batch_is_open"):
            loop.facade.batch_closed()
        loop.enter(Stage(point["stage"]), point["untold"], point.get("validation"))
        self._abandons_epoch = not self._resume_data and self._has_data_left()
        if self._abandons_epoch:
            loop.facade.abandon_open_epoch()
            loop.enter(Stage.BETWEEN_EPOCHS, [], None)

    def has_work(self, loop: "FitLoop") -> bool:
        """Whether the saved run, had it gone on under these limits, would still have finished something."""
        trainer = loop.trainer
        if loop.stage is Stage.BETWEEN_EPOCHS or trainer.num_training_batches == 0:
            return False
        assert trainer.max_epochs is not None
        return not (-1 < trainer.max_epochs <= trainer.current_epoch or -1 < trainer.max_steps < trainer.global_step)

    def restart(self, loop: "FitLoop") -> None:
        if self._saved is None:
            return self._restart_without_position(loop)
        trainer, point = loop.trainer, self._point
        if point["inside_step"]:
            _warn(f"{self._path} was saved in the middle of a training step, so the run goes on, but not bit for bit.")
        if callbacks_of(trainer, pl.callbacks.ModelPruning):
            _warn("ModelPruning does not save its masks, so the run goes on, but not bit for bit.")
        if self._saved["point"].get("after_training") and callbacks_of(trainer, _AVERAGING):
            _warn(
                f"{self._path} was saved after training had ended, when the averaged weights may have replaced the "
                "trained ones. So the run goes on, but not bit for bit. Resume from a file saved during training."
            )
        self._set_up_validation(loop)
        self._restore_running_values(loop)
        in_epoch = self._call_start_hooks(loop)
        self._restore_running_values(loop)
        if lost := unknown_metrics(trainer, point["metrics"]):
            _warn(f"The saved run had made metrics that this one has not, so their values are lost: {lost}.")
        restore_randomness(trainer, point["random"])  # first, as a loader's own state knows better
        self._restore_data(loop)
        load_callback_states(trainer, {**self._saved["monitors"], **point.get("early_stopping", {})})
        recall_model_checkpoint_memory(trainer, self._saved["model_checkpoints"])
        self.restore_plugin(trainer.strategy)
        if point.get("averages_swapped_in"):
            for callback in callbacks_of(trainer, WEIGHT_AVERAGING):
                callback.on_validation_epoch_end(trainer, trainer.lightning_module)
        if in_epoch and loop.stage is not Stage.EPOCH_START:
            position_bar(trainer, loop.facade.batch_idx + 1)
        loop.history.rewind(point["history"])
        restore_randomness(trainer, {**point["random"], "owned": {}})
        loop.bookmark.pinned = None

    def restore_plugin(self, plugin: pl.strategies.Strategy) -> None:
        saved = self._saved and self._saved["plugin"]
        if not saved or not saved["state"]:
            return
        if isinstance(plugin, TrainingTypePlugin) and saved["kind"] == type(plugin).__name__:
            plugin.load_state_dict(saved["state"])
        elif saved["kind"] != DDPPlugin.__name__:  # whose state is only how its ranks differed
            _warn(f"{self._path} holds the state of a {saved['kind']}, which a {type(plugin).__name__} cannot use.")

    def _has_data_left(self) -> bool:
        if Stage(self._point["stage"]) in (Stage.BETWEEN_EPOCHS, Stage.EPOCH_END):
            return False
        return self._point["stage"] == Stage.EPOCH_START or not self._point["train"]["feed"]["done"]

    def _restart_without_position(self, loop: "FitLoop") -> None:
        _warn(
            f"{self._path} holds no data position or random state, as it was not saved by a Restrike fit. "
            "Training goes on from its step, but not bit for bit."
        )
        loop.set_up_validation_for_the_bar()
        if self._call_start_hooks(loop):
            loop.fetcher.start(loop.trainer.current_epoch)
            loop.fetcher.count_from(loop.facade.batch_idx + 1)
            loop.facade.logs.return_to_training()
            position_bar(loop.trainer, loop.facade.batch_idx + 1)

    def _set_up_validation(self, loop: "FitLoop") -> None:
        if self._point["val"] is None:
            if self._point["train"] is None:  # saved before training began
                loop.set_up_validation_for_the_bar()
            return
        if loop.trainer.enable_validation:
            loop.trainer.validating = True
            loop.validation.set_up_data(self.saved_loaders("val"))
            loop.trainer.training = True
        loop.facade.validation.recall(self._point["validation_memory"])

    def _call_start_hooks(self, loop: "FitLoop") -> bool:
        """Let hooks set up what no checkpoint holds, then take back what they did to all that it does hold."""
        trainer, untold = loop.trainer, self._point.get("untold", [])
        train_start = loop.train_start()
        epoch_start = loop.epoch_start().where(lambda owner: not isinstance(owner, _ONCE_AN_EPOCH))
        if loop.stage is Stage.EPOCH_START:
            epoch_start.without(untold)
        in_epoch, rates = self._needs_epoch_start(loop), _learning_rates(trainer)
        with loop.facade.as_in_epoch(trainer.current_epoch + (loop.stage is Stage.EPOCH_END and not in_epoch)):
            self._call_again(loop, train_start)
        # This is how people change a learning rate on resume, so it stands.
        if self._saved and rates != _learning_rates(trainer):
            _warn(
                f"`on_train_start` changed the restored learning rates from {rates} to {_learning_rates(trainer)}. "
                "If that is meant only for a fresh start, do it `if not trainer.is_resuming`."
            )
        if in_epoch:
            schedule = module_state.capture_schedule(trainer)
            users_own = any(_may_change_state(listener.owner) for listener in epoch_start.listeners)
            moments = module_state.capture_moments(trainer) if users_own else {}
            loop.facade.announce_epoch_to_samplers()
            self._call_again(loop, epoch_start)
            module_state.restore_schedule(trainer, schedule)
            module_state.restore_moments(trainer, moments)
        heard = [*train_start.listeners, *(epoch_start.listeners if in_epoch else [])]
        rounded = trainer.precision == "64-true"  # Lightning loads the weights before it widens the parameters
        if self._saved and (rounded or any(_may_change_state(listener.owner) for listener in heard)):
            self._restore_again()
        return in_epoch

    def _needs_epoch_start(self, loop: "FitLoop") -> bool:
        if loop.stage is not Stage.EPOCH_END:
            return loop.stage is not Stage.BETWEEN_EPOCHS
        waiting = Event(loop.trainer, "on_train_epoch_end", "plain callbacks", "module").only(self._point["untold"])
        if not all(only_displays(listener.owner) for listener in waiting.listeners):
            return True
        loop.enter(
            loop.stage, Event(loop.trainer, "on_train_epoch_end", "monitors").only(self._point["untold"]).names(), None
        )
        # It rebuilds its scheduler there, which must not move the learning rate.
        return bool(callbacks_of(loop.trainer, pl.callbacks.StochasticWeightAveraging))

    def _call_again(self, loop: "FitLoop", event: Event) -> None:
        if state := loop.bookmark.hook_random_states.get(event.name):
            restore_randomness(loop.trainer, state)
        event()

    def _restore_running_values(self, loop: "FitLoop") -> None:
        assert self._saved is not None
        trainer, point, module = loop.trainer, self._point, loop.trainer.lightning_module
        module_state.restore_switches(module, point["switches"])
        loop.facade.seconds_since_validation = point["seconds_since_validation"]
        if self._abandons_epoch:
            return
        restore_metrics(trainer, point["metrics"])
        restore_epoch_outputs(module, point["epoch_outputs"])
        loop.facade.logs.load_state_dict(point["logs"])
        module_state.restore_gradients(module, self._saved["gradients"])

    def _restore_data(self, loop: "FitLoop") -> None:
        point, facade = self._point, loop.facade
        if not self._resume_data:
            loop.fetcher.done = True
            return
        if point["train"] is not None:
            finished, fetched = not self._has_data_left(), point["train"]["feed"]["fetched"]
            finished |= loop.stage is Stage.EPOCH_START
            try:
                loop.fetcher.load_state_dict(point["train"]["feed"], finished=finished)
            except ResumeError as error:
                # Loaders that are about to be replaced may well have been replaced already.
                if not (finished and loop.trainer.reload_dataloaders_every_n_epochs):  # type: ignore[attr-defined]
                    cure = "" if "resume_data" in str(error) else f" {_CURE}"
                    raise ResumeError(f"Cannot resume from {self._path}. {_capitalised(str(error))}{cure}") from None
                loop.fetcher.done = True
            if was_read_otherwise(point["train"]["feed"], has_length=loop.fetcher.length is not None):
                _warn(
                    f"{self._path} was saved by Restrike 0.1.0, which read these loaders in another way. If they draw "
                    "random numbers, the run may not go on bit for bit. For that, finish it with 0.1.0."
                )
            if not finished and loop.fetcher.fetched != fetched:
                facade.renumber_batches(loop.fetcher.fetched - fetched)
                facade.carries_gradients = bool(self._saved and self._saved["gradients"])
        if point["val"] is not None and loop.validation.loaders is not None:
            try:
                loop.validation.loaders.fetcher.load_state_dict(point["val"]["feed"], finished=True)
            except ResumeError as error:
                _warn(f"Validation will differ from the saved run's. {error}")


def _learning_rates(trainer: pl.Trainer) -> list[float]:
    return [float(group.get("lr") or 0) for optimizer in trainer.optimizers for group in optimizer.param_groups]


def _may_change_state(owner: Any) -> bool:
    stock = type(owner) in _HARMLESS or only_displays(owner)
    hooks = ("on_train_start", "on_train_epoch_start")
    return not stock and any(is_override(getattr(owner, hook, None)) for hook in hooks)


def _capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def _warn(message: str) -> None:
    warnings.warn(message, ResumeWarning, stacklevel=2)
