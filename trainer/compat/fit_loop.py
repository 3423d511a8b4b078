"""The facade of training: Lightning's counters of epochs, batches and steps."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, TypedDict

from restrike.compat import lightning
from restrike.compat.evaluation_loop import EvaluationFacade
from restrike.compat.lightning import RunningStage, TrainerFn, pl
from restrike.compat.loop import LoopFacade
from restrike.compat.results import Results


class FitCounters(TypedDict):
    stock: dict[str, Any]  # the `state_dict` of Lightning's loops
    plugin_updates: int | None


class _EpochFacade(lightning.StockEpochLoop):
    batch_progress: lightning.BatchProgress
    plugin_updates: int | None = None  # for the latest batch, if a plugin does the optimization

    def _should_accumulate(self) -> bool:
        if self.plugin_updates is not None:
            return self.plugin_updates == 0
        return self.trainer.accumulate_grad_batches != 1 and super()._should_accumulate()


def first_optimizer(strategy: pl.strategies.Strategy) -> pl.core.optimizer.LightningOptimizer:
    return strategy._lightning_optimizers[0]


class FitFacade(LoopFacade, lightning.StockFitLoop):
    stage, trainer_fn = RunningStage.TRAINING, TrainerFn.FITTING
    epoch_loop: _EpochFacade
    epoch_progress: lightning.Progress
    keeps_gradients = False  # restored ones, which the next batch must add to whatever its number

    def __init__(self, stock: lightning.StockFitLoop) -> None:
        super().__init__(stock.trainer, stock.min_epochs, stock.max_epochs)
        self.epoch_loop = _EpochFacade(stock.trainer, stock.min_steps, stock.max_steps)
        self.epoch_loop._results = Results(stock.trainer, training=True)  # type: ignore[assignment]
        self.epoch_loop.val_loop = EvaluationFacade(stock.epoch_loop.val_loop)

    def teardown(self) -> None:
        self.loop.close()
        self.epoch_loop.teardown()

    def on_save_checkpoint(self) -> dict[str, object]:
        return {}  # the loaders' states go under our own key

    def load_stock_loader_states(self) -> None:
        states, self._combined_loader_states_to_load = self._combined_loader_states_to_load, []
        assert self.loaders is not None
        self.loaders._load_state_dicts(states)

    @property
    def validation(self) -> EvaluationFacade:
        return self.epoch_loop.val_loop  # type: ignore[return-value]

    # Data.

    @property
    def reload_is_due(self) -> bool:
        return bool(self._should_reload_train_dl)

    def record_reload(self, epoch: int) -> None:
        self._last_train_dl_reload_epoch = epoch

    def ignore_validation_data(self, module: pl.LightningModule) -> None:
        self.validation.data_source.instance = module  # as when there is no data module

    # Epochs.

    def epoch_ready(self) -> None:
        self.epoch_progress.increment_ready()

    def epoch_started(self) -> None:
        self.epoch_progress.increment_started()
        self.batch_progress.reset_on_run()
        self.epoch_loop.scheduler_progress.reset_on_run()
        self.epoch_loop.automatic_optimization.optim_progress.reset_on_run()
        self.validation.batch_progress.total.reset()

    def epoch_processed(self) -> None:
        self.epoch_progress.increment_processed()

    def epoch_completed(self) -> None:
        # Loggers expect an epoch's means at the number of its last step.
        self.epoch_loop._batches_that_stepped -= 1
        self.logs.update_train_epoch_metrics()
        self.epoch_loop._batches_that_stepped += 1
        self.epoch_progress.increment_completed()

    @property
    def epochs_processed(self) -> int:
        return self.epoch_progress.current.processed

    @property
    def can_stop_early(self) -> bool:
        return self._can_stop_early

    @property
    def validates_this_epoch(self) -> bool:
        return self.epoch_loop._should_check_val_epoch()

    # Batches. These run in every step, so they go to the counters without Lightning's chains of properties.

    @property
    def batch_progress(self) -> lightning.BatchProgress:
        return self.epoch_loop.batch_progress

    @property
    def batch_idx(self) -> int:
        return self.epoch_loop.batch_progress.current.ready - 1

    def open_batch(self, *, is_last: bool) -> int:
        """Returns the index of the batch that has just been fetched."""
        batches = self.epoch_loop.batch_progress
        batches.is_last_batch = is_last
        return batches.current.ready

    def batch_ready(self) -> None:
        steps = self.epoch_loop
        if steps.plugin_updates is not None and not getattr(self.trainer.strategy, "takes_over_optimization", False):
            steps.plugin_updates = None  # restored from a run whose plugin took over optimization
        steps.batch_progress.total.ready += 1
        steps.batch_progress.current.ready += 1

    def batch_started(self) -> None:
        batches = self.epoch_loop.batch_progress
        batches.total.started += 1
        batches.current.started += 1

    def batch_processed(self) -> None:
        batches, self.keeps_gradients = self.epoch_loop.batch_progress, False
        batches.total.processed += 1
        batches.current.processed += 1

    def batch_completed(self) -> None:
        batches = self.epoch_loop.batch_progress
        batches.total.completed += 1
        batches.current.completed += 1

    @property
    def is_exhausted(self) -> bool:
        batches = self.epoch_loop.batch_progress
        return batches.is_last_batch or batches.current.ready == self.max_batches

    @property
    def is_out_of_steps(self) -> bool:
        return -1 < self.epoch_loop.max_steps <= self.trainer.global_step

    def is_at_limit(self) -> bool:
        """`is_exhausted or is_out_of_steps`, in one call."""
        steps, batches = self.epoch_loop, self.epoch_loop.batch_progress
        if batches.is_last_batch or batches.current.ready == self.max_batches:
            return True
        return steps.max_steps != -1 and self.is_out_of_steps

    def updates(self) -> int:
        """Automatic and manual ones together, of which `global_step` is one or the other."""
        steps = self.epoch_loop
        automatic = steps.automatic_optimization.optim_progress.optimizer.step
        return automatic.total.completed + steps.manual_optimization.optim_step_progress.total.completed

    @property
    def accumulating(self) -> bool:
        return self.epoch_loop._should_accumulate()

    def skips_backward(self) -> bool:
        return self.epoch_loop.automatic_optimization._skip_backward

    @property
    def steps_in_batch(self) -> int:
        """How far the latest batch moves step schedulers and the loggers' step."""
        updates = self.epoch_loop.plugin_updates
        return int(not self.accumulating) if updates is None else updates

    def batch_closed(self) -> None:
        self.epoch_loop._batches_that_stepped += not self.epoch_loop._should_accumulate()

    def count_updates(self, updates: int, *, automatic: bool = True) -> None:
        steps = self.epoch_loop.automatic_optimization.optim_progress.optimizer.step
        progress = steps if automatic else self.epoch_loop.manual_optimization.optim_step_progress
        total, current = progress.total, progress.current
        total.ready = total.completed = total.completed + updates
        current.ready = current.completed = current.completed + updates

    def count_plugin_updates(self, updates: int) -> None:
        self.count_updates(updates, automatic=self.trainer.lightning_module.automatic_optimization)
        self.epoch_loop.plugin_updates = updates
        self.epoch_loop._batches_that_stepped += max(updates - 1, 0)  # `batch_closed` adds the last

    def count_zero_grad(self) -> None:
        progress: Any = self.epoch_loop.automatic_optimization.optim_progress.optimizer.zero_grad
        total, current = progress.total, progress.current
        total.ready = total.started = total.completed = total.completed + 1
        current.ready = current.started = current.completed = current.completed + 1

    def count_scheduler_step(self) -> None:
        self.epoch_loop.scheduler_progress.increment_ready()
        self.epoch_loop.scheduler_progress.increment_completed()

    @contextmanager
    def counting_manual_steps(self) -> Iterator[None]:
        self.epoch_loop.manual_optimization.on_run_start()
        yield
        self.epoch_loop.manual_optimization.on_run_end()

    # Validation by the clock, which Lightning has from 2.6.

    @property
    def seconds_between_validations(self) -> float | None:
        return getattr(self.trainer, "_val_check_time_interval", None)

    @property
    def seconds_since_validation(self) -> float:
        return time.monotonic() - self.trainer._last_val_time  # type: ignore[attr-defined]

    @seconds_since_validation.setter
    def seconds_since_validation(self, seconds: float) -> None:
        self.trainer._last_val_time = time.monotonic() - seconds  # type: ignore[attr-defined]

    # Resuming.

    def counters(self, *, without_open_batch: bool = False) -> FitCounters:
        counters = self.state_dict()
        if without_open_batch:
            batches = counters["epoch_loop.batch_progress"]
            batches["is_last_batch"] = False
            for scope in ("total", "current"):
                batches[scope] = dict.fromkeys(batches[scope], batches[scope]["completed"])
        return {"stock": counters, "plugin_updates": self.epoch_loop.plugin_updates}

    def load_counters(self, counters: FitCounters) -> None:
        self.load_state_dict(counters["stock"])
        self._restarting = True
        self.epoch_loop.plugin_updates = counters["plugin_updates"]

    def end_restart(self) -> None:
        for loop in (self, self.epoch_loop, self.validation):
            loop._restarting = loop._resuming_from_checkpoint = False

    def renumber_batches(self, shift: int) -> None:
        for name, value in vars(self.batch_progress.current).items():
            setattr(self.batch_progress.current, name, value + shift)

    def restart_epoch(self) -> None:
        """Make the counters say that the present epoch has not begun."""
        self.epoch_progress.total.reset_on_restart()
        self.epoch_progress.current.reset_on_restart()
        self.batch_progress.total.completed = self.batch_progress.total.ready = self.batch_progress.total.processed
        self._catch_up_logger_step()

    def infer_stage(self) -> Literal["batch end", "batch", "between epochs"]:
        """Where a stock checkpoint was saved, by its counters. Those of work that was unfinished are set back."""
        epochs = self.epoch_progress.current
        batches = self.batch_progress.current
        # After its last batch Lightning goes on with the next epoch, since the file has none of this one's metrics.
        in_epoch = epochs.started > epochs.processed and not self.is_exhausted
        if in_epoch and batches.completed < batches.processed:
            return "batch end"
        if in_epoch:
            self.batch_progress.reset_on_restart()
            self._catch_up_logger_step()
            return "batch"
        for counter in (epochs, self.epoch_progress.total):
            counter.completed = max(counter.started, counter.processed, counter.completed)
        self.restart_epoch()
        return "between epochs"

    def _catch_up_logger_step(self) -> None:
        if self.trainer.lightning_module.automatic_optimization:
            self.epoch_loop._batches_that_stepped = max(self.epoch_loop._batches_that_stepped, self.trainer.global_step)
