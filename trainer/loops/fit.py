"""Training. The loop always knows which stage it is in, so a fresh run and a resumed one take the same path."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

from restrike.checkpoints.background import BackgroundCheckpointIO, saving_in_background
from restrike.compat.callbacks import ModelCheckpoint
from restrike.compat.fit_loop import FitFacade
from restrike.compat.lightning import PossibleUserWarning, WarningCache, is_overridden, rank_zero_info, rank_zero_warn
from restrike.compat.loaders import mode_of
from restrike.compat.signals import Preempted
from restrike.data.sources.fetcher import BatchFetcher
from restrike.loops.bars import ends_at_max_steps, forget_bar_position, position_bar
from restrike.loops.data_wait import DataWait
from restrike.loops.evaluation import EvaluationLoop
from restrike.loops.hooks import Event, HookWatcher, profile
from restrike.loops.loaders import set_up_loaders
from restrike.loops.optimization import taken_over_by
from restrike.loops.resume import Resume, saved_loaders
from restrike.loops.self_check import SelfCheck
from restrike.loops.steps import StepSignature
from restrike.loops.training_hooks import TrainingHooks, epoch_start, train_start
from restrike.loops.validation_schedule import set_validation_interval, validation_is_due
from restrike.state.data import TrainData
from restrike.state.fit_state import FitState, Stage
from restrike.state.lost_attributes import LostAttributes
from restrike.state.manager import StateManager
from restrike.state.metrics import TorchMetrics
from restrike.state.module import has_too_many_gradients
from restrike.state.progress import StopReasons
from restrike.state.randomness import StartHookRNG
from restrike.state.setup import Setup
from restrike.state.sharded_gradients import has_unsaved_gradients

# Read several times a step, and an Enum's members are slow to look up.
_BATCH, _BATCH_END, _VALIDATION, _EPOCH_END = Stage.BATCH, Stage.BATCH_END, Stage.VALIDATION, Stage.EPOCH_END


class FitLoop:
    def __init__(self, facade: FitFacade, *, saves_in_background: bool) -> None:
        self.facade, self.trainer, facade.loop = facade, facade.trainer, self
        self.validation = EvaluationLoop(facade.validation)
        self.state = FitState(facade, self.validation.state)
        self.components = StateManager(self.state)
        self._saves_in_background = saves_in_background
        self._background: BackgroundCheckpointIO | None = None
        self._check = SelfCheck(self.components, takes_notes=False)
        self._is_running = False
        self._is_first_epoch = True  # of this `fit`, in this process
        self._batch_end_arguments: tuple[object, ...] = (None, None, 0)
        self._warnings = WarningCache()
        facade.signals.must_wait = self._must_finish_update

    def __getstate__(self) -> dict[str, object]:
        under_way = {"_background": None, "_check": None, "_is_running": False, "_batch_end_arguments": (None, None, 0)}
        return {**vars(self), **under_way}  # as in `FitState`

    @property
    def fetcher(self) -> BatchFetcher:
        assert self.state.loaders is not None
        return self.state.loaders.fetcher

    def run(self) -> None:
        outer, is_nested, self._is_running = self._check, self._is_running, True  # the Tuner starts runs from hooks
        try:
            with self.components.new_run():
                takes_notes = self.state.is_auto and not is_nested and not self.trainer.fast_dev_run  # type: ignore[attr-defined]
                self._check = SelfCheck(self.components, takes_notes=takes_notes)
                self._run()
                self._check.finish()
        except Preempted:
            self._check.report()
            raise
        finally:
            self._check, self._is_running = outer, is_nested

    def start_pass(self) -> None:
        """The Tuner calls this between its trials. There is nothing to do, since `run` resets the loop's state."""

    def set_up_data(self) -> None:
        trainer, facade = self.trainer, self.facade
        if facade.loaders is not None and (self.state.checkpoint or not facade.reload_is_due):
            return
        if trainer.limit_train_batches == 0 or not is_overridden("training_step", trainer.lightning_module):
            return
        self.close()
        saved = saved_loaders(self.components, TrainData)
        self.state.loaders = set_up_loaders(facade, saved)
        facade.max_batches = self.fetcher.total
        if facade.max_batches == 0:
            return
        facade.record_reload(self.state.loaders.request["epoch"])
        set_validation_interval(facade)
        log_interval = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if trainer.loggers and facade.max_batches < log_interval and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            rank_zero_warn(
                f"The number of training batches ({facade.max_batches}) is smaller than the logging interval "
                f"Trainer(log_every_n_steps={log_interval}). Set a lower value for log_every_n_steps if you want to "
                "see logs for the training epoch.",
                category=PossibleUserWarning,
            )

    def reset(self) -> None:
        """Drop what an earlier `fit` left, but for Lightning's counters."""
        self.state.reset()
        self.components.reset()
        self._is_first_epoch = True

    def close(self) -> None:
        self._batch_end_arguments, self.facade.logs.data_wait = (None, None, 0), None
        if self.state.loaders is not None:
            self.fetcher.close()

    def _run(self) -> None:
        trainer, state = self.trainer, self.state
        resume = state.checkpoint and Resume(state.checkpoint, self.components, self.validation)
        if resume:
            resume.restore_progress()
        self.set_up_data()
        self.components[Setup].before_training(self._validation_follows)
        if trainer.limit_train_batches == 0 or (not (resume and resume.has_work()) and self._is_done()):
            if resume:
                resume.restore_without_training()
            state.checkpoint, self.facade.signals.saves = None, False
            return
        self._check_loaders_and_module()
        torch.set_grad_enabled(True)
        if resume:
            with self.components[LostAttributes].around_train_start():
                resume.restore_rest()
            self.components[Setup].after_restoring()
            self._check.resume()
        else:
            self.validation.set_up_for_bar(self.facade)
            self.components[StartHookRNG].record("on_train_start")
            with self.components[LostAttributes].around_train_start():
                train_start(trainer)()
        state.checkpoint = resume = None  # or the loaded weights and gradients would stay in memory for the whole run
        self.facade.end_restart()
        self.facade.signals.agree()
        with self._saving():
            while state.stage is not Stage.BETWEEN_EPOCHS or not self._is_done():
                self._run_epoch()
        self.components.snapshot_end()
        Event(trainer, "on_train_end", "callbacks", "module", "strategy")()

    @contextmanager
    def _saving(self) -> Iterator[None]:
        if not self._saves_in_background or self._background:
            yield
            return
        try:
            with saving_in_background(self.trainer) as self._background:
                yield
        finally:
            self._background = None
        self.trainer.strategy.barrier("checkpoints are written")  # any rank may go on to read them

    def _run_epoch(self) -> None:
        state = self.state
        if state.stage is Stage.BETWEEN_EPOCHS:
            self.set_up_data()
            self.facade.set_sampler_epochs()
            self.facade.epoch_ready()
            self.components[StartHookRNG].record("on_train_epoch_start")
            self.components[LostAttributes].watch()
            if self.components.truncation:
                self._check.stop()  # a resume would have gone on where the last epoch was cut
            self.components.truncation = None
            state.stage = Stage.EPOCH_START
        if state.stage is Stage.EPOCH_START:
            forget_bar_position(self.trainer)
            self._dispatch(epoch_start(self.trainer))
            if taken_over_by(self.trainer) or ends_at_max_steps(self.trainer):
                position_bar(self.trainer, 0)  # the bar would take each step that is left for a batch
            self.facade.signals.agree()
            self.facade.epoch_started()
            self.fetcher.start(self.trainer.current_epoch)
            state.stage = _BATCH
        hooks, watcher = TrainingHooks(self.facade, self._warnings), HookWatcher(self.trainer)
        hooks.signature.warn_if_experimental()
        self.fetcher.looks_ahead = not hooks.signature.takes_iterator
        wait = DataWait(self.fetcher)
        self.facade.logs.data_wait = wait.fraction
        with profile(self.trainer, "run_training_epoch"):
            while state.stage is not _EPOCH_END:
                if watcher.changed():
                    hooks.bar.catch_up()
                    hooks = TrainingHooks(self.facade, self._warnings)
                try:
                    if state.stage is _BATCH:
                        self._train_batch(hooks)
                    if state.stage is _BATCH_END:
                        self._end_batch(hooks)
                except StopIteration:  # from `next(dataloader_iter)`, or a step's or a hook's way to end the epoch
                    state.event, self._batch_end_arguments = None, (None, None, 0)
                    self._end_batches(hooks)
                if state.stage is _VALIDATION:
                    wait.pause()
                    self._validate(hooks)
                    wait.resume()
        wait.pause()
        if self._is_first_epoch:
            self._is_first_epoch = False
            wait.hint_if_high()
        self._end_epoch(hooks)

    def _train_batch(self, hooks: TrainingHooks) -> None:
        trainer, facade, fetcher = self.trainer, self.facade, self.fetcher
        takes_iterator = hooks.signature.takes_iterator
        if fetcher.done or facade.is_at_limit() or (trainer.should_stop and self._may_stop()):
            if not (fetcher.done or facade.is_exhausted):
                self.components.snapshot_truncation()
            return self._end_batches(hooks)
        item = fetcher.latest if takes_iterator else next(fetcher, None)
        if item is None:
            if fetcher.fetched == 0 and facade.max_epochs == -1:
                rank_zero_warn(
                    "The training data gave no batch in this epoch. With no `max_epochs`, training stops here."
                )
                trainer.should_stop = True
            return self._end_batches(hooks)
        self.state.step_before_batch, self.components.truncation = facade.updates(), None
        batch_idx = facade.open_batch(is_last=fetcher.done)
        check = self._check if self._check.is_due else None
        if check and not takes_iterator:
            check.see(item[0])
        batch, batch_idx = item[:2] if takes_iterator else (hooks.transfer(item[0], 0), batch_idx)
        facade.batch_ready()
        facade.logs.start_training_batch(batch)
        if hooks.has_other_ranks:
            self._set_loss_weight(fetcher.loss_weight())
        outputs, skip_rest_of_epoch = None, False
        if batch is None and not takes_iterator:
            self._warnings.warn("train_dataloader yielded None. If this was on purpose, ignore this warning...")
            hooks.skip(batch_idx)
        elif hooks.batch_start.listeners and hooks.batch_start(batch, batch_idx) == -1:
            skip_rest_of_epoch = True
            facade.mark_last_batch(True)
        else:
            facade.batch_started()
            optimize = partial(check.with_backward_losses, hooks.optimize) if check else hooks.optimize
            outputs = optimize(hooks.signature.arguments(fetcher, (batch, batch_idx)), batch_idx)
        facade.batch_processed()
        hooks.schedulers.after_batch(plateau=False)
        if check:
            if takes_iterator:
                check.see(None if fetcher.latest is item else fetcher.latest[0])  # the step may have taken none
            check.step_done(outputs)
        if skip_rest_of_epoch:
            return self._end_batches(hooks)
        if takes_iterator:
            batch, batch_idx, _ = fetcher.latest
            facade.mark_last_batch(fetcher.done)
        self._batch_end_arguments = (outputs, batch, batch_idx)
        self.state.stage, self.state.step_before_batch = _BATCH_END, None

    def _end_batch(self, hooks: TrainingHooks) -> None:
        trainer, facade = self.trainer, self.facade
        if self.state.pending_hooks is not None:
            # The batch and its outputs are gone, so only listeners that do not look at them can still be called.
            event = TrainingHooks(facade, self._warnings).batch_end.where(_ignores_the_batch)
            self._dispatch(event, None, None, facade.batch_idx)
        elif hooks.batch_end.listeners:
            self._dispatch(hooks.batch_end, *self._batch_end_arguments)
        self._batch_end_arguments = (None, None, 0)
        if hooks.has_other_ranks:
            self._set_loss_weight(1.0)
        if facade.is_at_limit():
            facade.signals.agree()
        else:
            facade.signals.after_batch(is_training=True)
        facade.batch_completed()
        facade.logs.end_training_batch()
        if validation_is_due(facade, hooks.signature.takes_iterator):
            self.state.stage = _VALIDATION
        elif trainer.should_stop and facade.can_stop_early and facade.validates_this_epoch:
            if not facade.is_exhausted:
                self.components.snapshot_truncation()  # a run that goes on would not have had this validation
            self.state.stage = _VALIDATION
        else:
            self._close_batch(hooks)

    def _validate(self, hooks: TrainingHooks) -> None:
        trainer, facade = self.trainer, self.facade
        pending, self.state.validation_end = self.state.validation_end, None
        hooks.bar.catch_up()
        facade.logs.flush_training_step()
        facade.signals.agree()
        self.components.snapshot_validation_start()
        if pending is None:
            facade.signals.stop_if_agreed()
        trainer.validating = True
        if pending is None and not facade.accumulating:
            Event(trainer, "on_validation_model_zero_grad", "module")()
        if pending is None:
            self.validation.run()
        else:
            self.validation.finish(pending)
        trainer.training = True
        facade.logs.return_to_training()
        facade.seconds_since_validation = 0.0
        facade.signals.agree()
        self._close_batch(hooks)

    def _close_batch(self, hooks: TrainingHooks) -> None:
        trainer, facade = self.trainer, self.facade
        hooks.schedulers.after_batch(plateau=True)
        facade.batch_closed()
        self.state.stage = _BATCH
        if trainer.should_stop:
            for logger in trainer.loggers:
                logger.save()
        if self._background:
            self._background.after_batch()
        try:
            facade.signals.stop_if_agreed()
        except Preempted:
            if not (facade.is_exhausted or hooks.signature.takes_iterator):
                self._check.note_next_batch(self.fetcher)
            raise

    def _set_loss_weight(self, weight: float) -> None:
        self.components[TorchMetrics].begin_step(is_filler=not weight)
        self.trainer.strategy.share = weight  # type: ignore[attr-defined]
        self.facade.logs.set_loss_weight(weight)

    def _end_batches(self, hooks: TrainingHooks) -> None:
        hooks.bar.catch_up()
        self.fetcher.end_pass()
        self._set_loss_weight(1.0)
        self.facade.logs.epoch_end_reached()
        self.facade.epoch_processed()
        self.state.stage, self.state.step_before_batch = _EPOCH_END, None

    def _end_epoch(self, hooks: TrainingHooks) -> None:
        self._dispatch(Event(self.trainer, "on_train_epoch_end", "non-monitors", "module", "monitors"))
        self.facade.logs.on_epoch_end()
        if self.facade.is_exhausted:
            hooks.schedulers.after_epoch(plateau=True)
        self.facade.epoch_completed()
        self.state.stage = Stage.BETWEEN_EPOCHS
        self.facade.signals.agree_and_stop()

    def _dispatch(self, event: Event, *args: object) -> None:
        if self.state.pending_hooks is not None:
            event, self.state.pending_hooks = event.only(self.state.pending_hooks), None
        self.state.event = event
        event(*args)
        self.state.event = None

    def _validation_follows(self) -> bool:
        """For a resume from the end of a batch."""
        trainer, facade = self.trainer, self.facade
        takes_iterator = StepSignature(trainer.lightning_module, "training_step").takes_iterator
        return validation_is_due(facade, takes_iterator) or (trainer.should_stop and facade.validates_this_epoch)

    def _must_finish_update(self) -> bool:
        return self._is_running and (has_unsaved_gradients(self.facade) or has_too_many_gradients(self.facade))

    def _may_stop(self) -> bool:
        if not self.facade.can_stop_early:
            self.components[StopReasons].was_deferred = True
            self._warnings.info(
                f"Trainer was signaled to stop but the required `min_epochs={self.facade.min_epochs!r}` or "
                f"`min_steps={self.facade.min_steps!r}` has not been met. Training will continue..."
            )
            return False
        return True

    def _is_done(self) -> bool:
        trainer, facade = self.trainer, self.facade
        assert facade.max_epochs is not None
        if facade.max_batches == 0:
            reason = "No training batches."
        elif facade.is_out_of_steps:
            reason = f"`max_steps={facade.max_steps!r}` reached."
        elif -1 < facade.max_epochs <= facade.epochs_processed:
            reason = f"`max_epochs={facade.max_epochs!r}` reached."
        else:
            return trainer.should_stop and facade.can_stop_early
        rank_zero_info(f"`Trainer.fit` stopped: {reason}")
        return True

    def _check_loaders_and_module(self) -> None:
        assert self.facade.loaders is not None
        if mode_of(self.facade.loaders) == "sequential":
            raise ValueError(
                '`fit` does not support the `CombinedLoader(mode="sequential")` mode. The available modes are: '
                "['min_size', 'max_size_cycle', 'max_size']"
            )
        if frozen := sum(not module.training for module in self.trainer.lightning_module.modules()):
            rank_zero_warn(
                f"Found {frozen} module(s) in eval mode at the start of training. This may lead to unexpected "
                "behavior during training. If this is intentional, you can ignore this warning.",
                category=PossibleUserWarning,
            )


def _ignores_the_batch(owner: object) -> bool:
    return isinstance(owner, ModelCheckpoint) and type(owner).on_train_batch_end is ModelCheckpoint.on_train_batch_end
