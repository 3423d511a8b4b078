"""Training. The loop always knows which stage it is in, so a fresh run and a resumed one take the same path."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from restrike.checkpoints.background import BackgroundCheckpointIO, saving_in_background
from restrike.checkpoints.bookmark import Bookmark
from restrike.checkpoints.history import History
from restrike.checkpoints.metrics import capture_metrics, restore_metrics
from restrike.checkpoints.resumption import Resumption
from restrike.compat.access import mode_of, signals_of
from restrike.compat.callbacks import ModelCheckpoint, position_bar
from restrike.compat.fit_loop import FitFacade
from restrike.compat.lightning import (
    PossibleUserWarning,
    WarningCache,
    is_overridden,
    rank_zero_info,
    rank_zero_warn,
)
from restrike.data.sources.fetcher import BatchFetcher
from restrike.loops.data_wait import DataWait
from restrike.loops.evaluation import EvaluationLoop
from restrike.loops.hooks import Event, ListenerWatch, profile
from restrike.loops.loaders import Loaders, set_up_loaders
from restrike.loops.optimization import taken_over_by
from restrike.loops.preemption import agree_and_stop_if_signalled, stop_if_signalled
from restrike.loops.stages import Stage
from restrike.loops.training_hooks import TrainingHooks
from restrike.loops.validation_schedule import set_validation_interval, validation_is_due


class FitLoop:
    def __init__(self, facade: FitFacade, validation: EvaluationLoop) -> None:
        self.facade = facade
        self.trainer = facade.trainer
        self.validation = validation
        self.loaders: Loaders | None = None
        self.bookmark = Bookmark(self)
        self.history = History(self.trainer)
        self.metrics_before_filler: dict[str, Any] | None = None
        self.resumption: Resumption | None = None  # from the loading of a checkpoint until training goes on
        self.stage = Stage.BETWEEN_EPOCHS
        self.event: Event | None = None  # the stage's own event, while it is being told
        self.step_before_batch: int | None = None  # `global_step`, while a batch is fetched but not yet trained on
        self.saves_in_background = False
        self._background: BackgroundCheckpointIO | None = None
        self._untold: list[str] | None = None  # after a resume: who has yet to hear this stage's event
        self._is_first_epoch = True  # of this `fit`, in this process
        self._closing_validation: dict[str, Any] | None = None
        self._batch_end_arguments: tuple[Any, ...] = (None, None, 0)
        self._warnings = WarningCache()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no pass under way. Spawned workers get one if their loader refers to the module or its data."""
        idle = dict.fromkeys(("loaders", "event", "resumption", "_background"))
        return {**vars(self), **idle, "_batch_end_arguments": (None, None, 0)}

    @property
    def fetcher(self) -> BatchFetcher:
        assert self.loaders is not None
        return self.loaders.fetcher

    def run(self) -> None:
        # The Tuner may call this from a hook of a run that is under way.
        outer = self.stage, self.event, self.bookmark
        nested = self.event is not None
        self.stage, self.event, self.step_before_batch, self.bookmark = Stage.BETWEEN_EPOCHS, None, None, Bookmark(self)
        try:
            self._run()
        finally:
            if nested:
                self.stage, self.event, self.bookmark = outer

    def set_up_data(self) -> None:
        trainer, facade = self.trainer, self.facade
        if facade.loaders is not None and (self.resumption or not facade.reload_is_due):
            return
        if trainer.limit_train_batches == 0 or not is_overridden("training_step", trainer.lightning_module):
            return
        self.close()
        saved = self.resumption.saved_loaders("train") if self.resumption else None
        self.loaders = set_up_loaders(facade, facade.stage, facade.trainer_fn, saved)
        facade.max_batches = self.fetcher.total
        if facade.max_batches == 0:
            return
        facade.note_reload(self.loaders.request["epoch"])
        set_validation_interval(facade)
        log_interval = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if trainer.loggers and facade.max_batches < log_interval and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            rank_zero_warn(
                f"The number of training batches ({facade.max_batches}) is smaller than the logging interval "
                f"Trainer(log_every_n_steps={log_interval}). Set a lower value for log_every_n_steps if you want to "
                "see logs for the training epoch.",
                category=PossibleUserWarning,
            )

    def enter(self, stage: Stage, untold: list[str], closing_validation: dict[str, Any] | None) -> None:
        """Continue from a saved stage."""
        self.stage, self._closing_validation = stage, closing_validation
        self._untold = untold if stage in (Stage.EPOCH_START, Stage.BATCH_END, Stage.EPOCH_END) else None

    def train_start(self) -> Event:
        return Event(self.trainer, "on_train_start", "callbacks", "module", "strategy")

    def epoch_start(self) -> Event:
        return Event(self.trainer, "on_train_epoch_start")

    def forget(self) -> None:
        """Drop what an earlier `fit` left, but for Lightning's counters."""
        self.loaders = self.validation.loaders = self.event = self.validation.event = self.step_before_batch = None
        self.enter(Stage.BETWEEN_EPOCHS, [], None)
        self._is_first_epoch = True
        self.bookmark, self.history, self.metrics_before_filler = Bookmark(self), History(self.trainer), None

    def close(self) -> None:
        self._batch_end_arguments, self.facade.logs.data_wait = (None, None, 0), None
        if self.loaders is not None:
            self.fetcher.close()

    def _run(self) -> None:
        trainer, resumption = self.trainer, self.resumption
        if resumption:
            resumption.locate(self)
        self.set_up_data()
        if trainer.limit_train_batches == 0 or (not (resumption and resumption.has_work(self)) and self._is_done()):
            if resumption:
                resumption.restore_plugin(trainer.strategy)  # or a checkpoint saved after this fit would lack it
            self.resumption = None
            return
        self._check_loaders_and_module()
        torch.set_grad_enabled(True)
        if resumption:
            resumption.restart(self)
        else:
            self._start_afresh()
        self.resumption = None
        self.facade.resumed()
        with self._saving():
            while self.stage is not Stage.BETWEEN_EPOCHS or not self._is_done():
                self._run_epoch()
        self.bookmark.pin()
        Event(trainer, "on_train_end", "callbacks", "module", "strategy")()

    @contextmanager
    def _saving(self) -> Iterator[None]:
        if not self.saves_in_background or self._background:
            yield
            return
        try:
            with saving_in_background(self.trainer) as self._background:
                yield
        finally:
            self._background = None
        self.trainer.strategy.barrier("checkpoints are written")  # any rank may go on to read them

    def _start_afresh(self) -> None:
        self.set_up_validation_for_the_bar()
        self.bookmark.note_random_state("on_train_start")
        self.train_start()()

    def set_up_validation_for_the_bar(self) -> None:
        if self.facade.validates_this_epoch and self.facade.validation.loaders is None:
            self.trainer.validating = True
            self.validation.set_up_data()
            self.trainer.training = True

    def _run_epoch(self) -> None:
        if self.stage is Stage.BETWEEN_EPOCHS:
            self.set_up_data()
            self.facade.announce_epoch_to_samplers()
            self.facade.epoch_ready()
            self.bookmark.note_random_state("on_train_epoch_start")
            self.stage = Stage.EPOCH_START
        if self.stage is Stage.EPOCH_START:
            self._tell(self.epoch_start())
            if taken_over_by(self.trainer):
                position_bar(self.trainer, 0)  # the bar would take each step that is left for a batch
            self.facade.epoch_started()
            self.fetcher.start(self.trainer.current_epoch)
            self.stage = Stage.BATCH
        hooks, watch = TrainingHooks(self.facade, self._warnings), ListenerWatch(self.trainer)
        hooks.signature.warn_if_experimental()
        self.fetcher.looks_ahead = not hooks.signature.takes_iterator
        wait = DataWait(self.fetcher)
        self.facade.logs.data_wait = wait.share
        with profile(self.trainer, "run_training_epoch"):
            while self.stage is not Stage.EPOCH_END:
                if watch.has_news():
                    hooks.bar.catch_up()
                    hooks = TrainingHooks(self.facade, self._warnings)
                try:
                    if self.stage is Stage.BATCH:
                        self._train_batch(hooks)
                    if self.stage is Stage.BATCH_END:
                        self._end_batch(hooks)
                except StopIteration:  # from `next(dataloader_iter)`, or a step's or a hook's way to end the epoch
                    self.event, self._batch_end_arguments = None, (None, None, 0)
                    self._leave_batches(hooks)
                if self.stage is Stage.VALIDATION:
                    wait.pause()
                    self._validate(hooks)
                    wait.go_on()
        wait.pause()
        if self._is_first_epoch:
            self._is_first_epoch = False
            wait.hint_if_high()
        self._end_epoch(hooks)

    def _train_batch(self, hooks: TrainingHooks) -> None:
        trainer, facade, fetcher, takes_iterator = (
            self.trainer,
            self.facade,
            self.fetcher,
            hooks.signature.takes_iterator,
        )
        if facade.data_is_used_up or fetcher.done:
            return self._leave_batches(hooks)
        if self._out_of_steps() or self._told_to_stop():
            self.bookmark.note_cut()
            return self._leave_batches(hooks)
        item = fetcher.latest if takes_iterator else next(fetcher, None)
        if item is None:
            if fetcher.fetched == 0 and facade.max_epochs == -1:
                rank_zero_warn(
                    "The training data gave no batch in this epoch. With no `max_epochs`, training stops here."
                )
                trainer.should_stop = True
            return self._leave_batches(hooks)
        self.step_before_batch, self.bookmark.cut = trainer.global_step, None
        facade.mark_last_batch(fetcher.done)
        batch, batch_idx = item[:2] if takes_iterator else (hooks.transfer(item[0], 0), facade.batch_idx + 1)
        facade.batch_ready()
        facade.logs.start_training_batch(batch)
        if hooks.has_other_ranks:
            self._weigh_step(fetcher.share())
        outputs, skip_rest_of_epoch = None, False
        if batch is None and not takes_iterator:
            self._warnings.warn("train_dataloader yielded None. If this was on purpose, ignore this warning...")
            hooks.skip(batch_idx)
        elif skip_rest_of_epoch := hooks.batch_start(batch, batch_idx) == -1:
            facade.mark_last_batch(True)
        else:
            facade.batch_started()
            outputs = hooks.optimize(hooks.signature.arguments(fetcher, (batch, batch_idx)), batch_idx)
        facade.carries_gradients = False
        facade.batch_processed()
        hooks.schedulers.after_batch(plateau=False)
        if facade.data_is_used_up:
            hooks.schedulers.after_epoch(plateau=False)
        if skip_rest_of_epoch:
            return self._leave_batches(hooks)
        if takes_iterator:
            batch, batch_idx, _ = fetcher.latest
            facade.mark_last_batch(fetcher.done)
        self._batch_end_arguments = (outputs, batch, batch_idx)
        self.stage, self.step_before_batch = Stage.BATCH_END, None

    def _end_batch(self, hooks: TrainingHooks) -> None:
        trainer, facade = self.trainer, self.facade
        if self._untold is None:
            self._tell(hooks.batch_end, *self._batch_end_arguments)
        else:
            # The batch and its outputs are gone, so only listeners that do not look at them can still be told.
            event = TrainingHooks(facade, self._warnings).batch_end.where(_ignores_the_batch)
            self._tell(event, None, None, facade.batch_idx)
        self._batch_end_arguments = (None, None, 0)
        if hooks.has_other_ranks:
            self._weigh_step(1.0)
        signals_of(trainer).agree()
        facade.batch_completed()
        facade.logs.end_training_batch()
        if validation_is_due(facade, hooks.signature.takes_iterator):
            self.stage = Stage.VALIDATION
        elif trainer.should_stop and facade.can_stop_early and facade.validates_this_epoch:
            if not facade.data_is_used_up:
                self.bookmark.note_cut()  # a run that goes on would not have had this validation
            self.stage = Stage.VALIDATION
        else:
            self._close_batch(hooks)

    def _validate(self, hooks: TrainingHooks) -> None:
        trainer, facade = self.trainer, self.facade
        closing, self._closing_validation = self._closing_validation, None
        hooks.bar.catch_up()
        facade.logs.leave_training_batches()
        self.bookmark.note_validation()
        if closing is None:
            stop_if_signalled(trainer)
        trainer.validating = True
        if closing is None and not facade.accumulating:
            Event(trainer, "on_validation_model_zero_grad", "module")()
        self.validation.run(closing)
        trainer.training = True
        facade.logs.return_to_training()
        facade.seconds_since_validation = 0.0
        signals_of(trainer).agree()
        self._close_batch(hooks)

    def _close_batch(self, hooks: TrainingHooks) -> None:
        trainer, facade = self.trainer, self.facade
        hooks.schedulers.after_batch(plateau=True)
        facade.batch_closed()
        self.stage = Stage.BATCH
        if trainer.should_stop:
            for logger in trainer.loggers:
                logger.save()
        if self._background:
            self._background.after_batch()
        stop_if_signalled(trainer)

    def _weigh_step(self, share: float) -> None:
        """What a filler adds to torchmetrics is taken back when its step is over."""
        if self.metrics_before_filler is not None:
            restore_metrics(self.trainer, self.metrics_before_filler)
        self.metrics_before_filler = None if share else capture_metrics(self.trainer)
        self.trainer.strategy.share = share  # type: ignore[attr-defined]
        self.facade.logs.weigh_step(share)

    def _leave_batches(self, hooks: TrainingHooks) -> None:
        hooks.bar.catch_up()
        self.fetcher.end_pass()
        self._weigh_step(1.0)
        self.facade.logs.epoch_end_reached()
        self.facade.epoch_processed()
        self.stage, self.step_before_batch = Stage.EPOCH_END, None

    def _end_epoch(self, hooks: TrainingHooks) -> None:
        self._tell(Event(self.trainer, "on_train_epoch_end", "plain callbacks", "module", "monitors"))
        self.facade.logs.on_epoch_end()
        if self.facade.data_is_used_up:
            hooks.schedulers.after_epoch(plateau=True)
        self.facade.epoch_completed()
        self.stage = Stage.BETWEEN_EPOCHS
        agree_and_stop_if_signalled(self.trainer)

    def _tell(self, event: Event, *args: Any) -> None:
        if self._untold is not None:
            event, self._untold = event.only(self._untold), None
        self.event = event
        event(*args)
        self.event = None

    def _out_of_steps(self) -> bool:
        return -1 < self.facade.max_steps <= self.trainer.global_step

    def _told_to_stop(self) -> bool:
        if self.trainer.should_stop and not self.facade.can_stop_early:
            self.bookmark.stop_was_put_off = True
            self._warnings.info(
                f"Trainer was signaled to stop but the required `min_epochs={self.facade.min_epochs!r}` or "
                f"`min_steps={self.facade.min_steps!r}` has not been met. Training will continue..."
            )
            return False
        return self.trainer.should_stop

    def _is_done(self) -> bool:
        trainer, facade = self.trainer, self.facade
        assert facade.max_epochs is not None
        if facade.max_batches == 0:
            reason = "No training batches."
        elif self._out_of_steps():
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


def _ignores_the_batch(owner: Any) -> bool:
    return isinstance(owner, ModelCheckpoint) and type(owner).on_train_batch_end is ModelCheckpoint.on_train_batch_end
