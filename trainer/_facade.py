"""What stock callbacks and the Tuner see of our loops, and what our loops see of Lightning's internals.

Each facade is a stock loop object that keeps Lightning's counters under Lightning's names, and hands the running to
one of our loops. Those loops use only the public names here.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import itemgetter
from typing import Any

import torch

from restrike import _lightning
from restrike._lightning import CombinedLoader, RunningStage, TrainerFn, pl
from restrike._logs import Logs
from restrike._results import Results
from restrike._signals import Signals

HOOK_NAME_ATTRIBUTE = "_current_fx_name"  # on the module; `self.log` reads it


@contextmanager
def _logging_outside_graphs(module: pl.LightningModule) -> Iterator[None]:
    """Lightning puts a compiled module's steps on the instance. Its `log` goes there too: tracing that fails."""
    needed = module._compiler_ctx is not None and hasattr(torch, "compiler")
    names = [name for name in ("log", "log_dict") if needed and name not in vars(module)]
    vars(module).update({name: torch.compiler.disable(getattr(module, name)) for name in names})
    try:
        yield
    finally:
        for name in names:
            del vars(module)[name]


class LoopFacade:
    trainer: pl.Trainer
    loop: Any
    _data_source: Any
    _combined_loader: CombinedLoader | None

    def run(self) -> Any:
        with _logging_outside_graphs(self.trainer.lightning_module):
            return self.loop.run()

    def setup_data(self) -> None:
        self.loop.set_up_data()

    @property
    def loader_origin(self) -> Any:
        return self._data_source

    @property
    def loaders(self) -> CombinedLoader | None:
        """None when they are to be set up again: each entry point and the Tuner clear them."""
        return self._combined_loader

    @loaders.setter
    def loaders(self, loaders: CombinedLoader) -> None:
        self._combined_loader = loaders

    @property
    def logs(self) -> Logs:
        return self.trainer._logger_connector  # type: ignore[return-value]

    @contextmanager
    def as_in_epoch(self, epoch: int) -> Iterator[None]:
        counter = self.trainer.fit_loop.epoch_progress.current
        actual, counter.completed = counter.completed, epoch
        try:
            yield
        finally:
            counter.completed = actual

    def load_stock_loader_states(self) -> None:
        """Only the fit loop is given any."""

    def announce_epoch_to_samplers(self) -> None:
        assert self.loaders is not None
        for loader in self.loaders.flattened:
            _lightning.set_sampler_epoch(loader, self.trainer.current_epoch)


class _BatchCounting:
    batch_progress: Any

    def batch_ready(self) -> None:
        self.batch_progress.increment_ready()

    def batch_started(self) -> None:
        self.batch_progress.increment_started()

    def batch_processed(self) -> None:
        self.batch_progress.increment_processed()

    def batch_completed(self) -> None:
        self.batch_progress.increment_completed()

    def mark_last_batch(self, is_last: bool) -> None:
        self.batch_progress.is_last_batch = is_last


class EvaluationFacade(LoopFacade, _BatchCounting, _lightning.StockEvaluationLoop):
    def __init__(self, stock: _lightning.StockEvaluationLoop) -> None:
        super().__init__(stock.trainer, stock._trainer_fn, stock._stage, stock.verbose, stock.inference_mode)
        self._results = Results(stock.trainer, training=False)  # type: ignore[assignment]
        self.stage, self.trainer_fn = stock._stage, stock._trainer_fn

    def reset(self) -> None:
        self.loop.start_pass()

    def teardown(self) -> None:
        self.loop.close()
        self._results.cpu()

    @_lightning.no_grad_as_lightning_does
    def without_gradients(self, work: Callable[[], Any]) -> Any:
        return work()

    def set_limits(self, limits: list[int | float]) -> None:
        self._max_batches = limits
        self._seen_batches_per_dataloader.clear()

    @property
    def reload_is_due(self) -> bool:
        return self._should_reload_val_dl

    def note_reload(self) -> None:
        self._last_val_dl_reload_epoch = self.trainer.current_epoch

    def begin_pass(self) -> None:
        self._has_run = False
        self.batch_progress.reset_on_run()

    def log_step(self, dataloader_idx: int) -> None:
        self._has_run = True
        self.logs.update_eval_step_metrics(self._seen_batches_per_dataloader[dataloader_idx])
        self._seen_batches_per_dataloader[dataloader_idx] += 1

    def print_results(self, results: list[dict[str, Any]]) -> None:
        self._print_results(results, self.stage.value)

    def memory(self) -> dict[str, Any]:
        return {
            "has_run": self._has_run,
            "logged_batches": dict(self._seen_batches_per_dataloader),
            "reload_epoch": self._last_val_dl_reload_epoch,
        }

    def recall(self, memory: dict[str, Any]) -> None:
        self._has_run, self._last_val_dl_reload_epoch = memory["has_run"], memory["reload_epoch"]
        self._seen_batches_per_dataloader.update(memory["logged_batches"])


class PredictionFacade(LoopFacade, _BatchCounting, _lightning.StockPredictionLoop):
    stage, trainer_fn = RunningStage.PREDICTING, TrainerFn.PREDICTING

    def reset(self) -> None:
        self.loop.start_pass()

    def teardown(self) -> None:
        self.loop.close()

    @_lightning.no_grad_as_lightning_does
    def without_gradients(self, work: Callable[[], Any]) -> Any:
        return work()

    def begin_pass(self) -> None:
        self.batch_progress.reset_on_run()
        self.epoch_batch_indices = [[] for _ in range(self.num_dataloaders)]
        self._predictions = [[] for _ in range(self.num_dataloaders)]

    def end_pass(self) -> None:
        self.epoch_batch_indices = []
        if not self.return_predictions:
            self._predictions = []

    def keep(self, prediction: Any, dataloader_idx: int) -> None:
        self._predictions[dataloader_idx].append(prediction)

    def recorded_indices(self, dataloader_idx: int) -> list[list[int]]:
        assert self.loaders is not None
        return self._get_batch_indices(self.loaders.flattened[dataloader_idx])


class _EpochFacade(_lightning.StockEpochLoop):
    plugin_updates: int | None = None  # for the latest batch, if a plugin does the optimization

    def _should_accumulate(self) -> bool:
        if self.plugin_updates is not None:
            return self.plugin_updates == 0
        return self.trainer.accumulate_grad_batches != 1 and super()._should_accumulate()


class FitFacade(LoopFacade, _BatchCounting, _lightning.StockFitLoop):
    stage, trainer_fn = RunningStage.TRAINING, TrainerFn.FITTING
    epoch_loop: _EpochFacade
    carries_gradients = False  # restored ones, which the next batch must add to whatever its number

    def __init__(self, stock: _lightning.StockFitLoop) -> None:
        super().__init__(stock.trainer, stock.min_epochs, stock.max_epochs)
        self.epoch_loop = _EpochFacade(stock.trainer, stock.min_steps, stock.max_steps)
        self.epoch_loop._results = Results(stock.trainer, training=True)  # type: ignore[assignment]
        self.epoch_loop.val_loop = EvaluationFacade(stock.epoch_loop.val_loop)

    def reset(self) -> None:
        """The Tuner calls this; each run of our loop starts clean anyway."""

    def teardown(self) -> None:
        self.loop.close()
        self.epoch_loop.teardown()

    def on_save_checkpoint(self) -> dict[str, Any]:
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

    def note_reload(self, epoch: int) -> None:
        self._last_train_dl_reload_epoch = epoch

    def ignore_validation_data(self, module: pl.LightningModule) -> None:
        self.validation.loader_origin.instance = module  # as when there is no data module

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
        return self.epoch_progress.current.processed  # type: ignore[attr-defined]

    @property
    def can_stop_early(self) -> bool:
        return self._can_stop_early

    @property
    def validates_this_epoch(self) -> bool:
        return self.epoch_loop._should_check_val_epoch()

    # Batches.

    @property
    def batch_progress(self) -> Any:
        return self.epoch_loop.batch_progress

    def batch_ready(self) -> None:
        steps = self.epoch_loop
        if steps.plugin_updates is not None and not getattr(self.trainer.strategy, "takes_over_optimization", False):
            steps.plugin_updates = None  # a checkpoint may be from a plugin that did
        steps.batch_progress.increment_ready()

    @property
    def data_is_used_up(self) -> bool:
        batches = self.epoch_loop.batch_progress
        return batches.is_last_batch or batches.current.ready == self.max_batches

    @property
    def accumulating(self) -> bool:
        return self.epoch_loop._should_accumulate()

    @property
    def skips_backward(self) -> bool:
        return self._skip_backward

    @property
    def steps_in_batch(self) -> int:
        """How far the latest batch moves step schedulers and the loggers' step."""
        updates = self.epoch_loop.plugin_updates
        return int(not self.accumulating) if updates is None else updates

    def batch_closed(self) -> None:
        self.epoch_loop._batches_that_stepped += not self.accumulating

    def count_updates(self, updates: int) -> None:
        automatic = self.trainer.lightning_module.automatic_optimization
        steps = self.epoch_loop.automatic_optimization.optim_progress.optimizer.step
        progress = steps if automatic else self.epoch_loop.manual_optimization.optim_step_progress
        for counter in (progress.total, progress.current):
            counter.ready += updates
            counter.completed += updates

    def count_plugin_updates(self, updates: int) -> None:
        self.count_updates(updates)
        self.epoch_loop.plugin_updates = updates
        self.epoch_loop._batches_that_stepped += max(updates - 1, 0)  # `batch_closed` adds the last

    def count_zero_grad(self) -> None:
        progress: Any = self.epoch_loop.automatic_optimization.optim_progress.optimizer.zero_grad
        for counter in (progress.total, progress.current):
            counter.ready = counter.started = counter.completed = counter.completed + 1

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

    def counters(self, *, without_open_batch: bool = False) -> dict[str, Any]:
        counters = self.state_dict()
        if without_open_batch:
            batches = counters["epoch_loop.batch_progress"]
            batches["is_last_batch"] = False
            for scope in ("total", "current"):
                batches[scope] = dict.fromkeys(batches[scope], batches[scope]["completed"])
        return {"stock": counters, "plugin_updates": self.epoch_loop.plugin_updates}

    def load_counters(self, counters: dict[str, Any]) -> None:
        self.load_state_dict(counters["stock"])
        self._restarting = True
        self.epoch_loop.plugin_updates = counters["plugin_updates"]

    def resumed(self) -> None:
        for loop in (self, self.epoch_loop, self.validation):
            loop._restarting = loop._resuming_from_checkpoint = False

    def renumber_batches(self, shift: int) -> None:
        for name, value in vars(self.batch_progress.current).items():
            setattr(self.batch_progress.current, name, value + shift)

    def abandon_open_epoch(self) -> None:
        """Make the counters say that the present epoch has not begun."""
        self.epoch_progress.total.reset_on_restart()
        self.epoch_progress.current.reset_on_restart()
        self.batch_progress.total.completed = self.batch_progress.total.ready = self.batch_progress.total.processed
        self._catch_up_logger_step()

    def settle_stock_counters(self) -> str:
        """Read from a stock checkpoint's counters where it was saved: "batch end", "batch" or "between epochs"."""
        epochs: Any = self.epoch_progress.current
        batches = self.batch_progress.current
        if epochs.started > epochs.processed and batches.completed < batches.processed:
            return "batch end"
        if epochs.started > epochs.processed and not self.data_is_used_up:
            self.batch_progress.reset_on_restart()
            self._catch_up_logger_step()
            return "batch"
        for counter in (epochs, self.epoch_progress.total):
            counter.completed = max(counter.started, counter.processed, counter.completed)  # type: ignore[union-attr]
        self.abandon_open_epoch()
        return "between epochs"

    def _catch_up_logger_step(self) -> None:
        if self.trainer.lightning_module.automatic_optimization:
            self.epoch_loop._batches_that_stepped = max(self.epoch_loop._batches_that_stepped, self.trainer.global_step)


def install_facades(trainer: pl.Trainer) -> tuple[FitFacade, EvaluationFacade, EvaluationFacade, PredictionFacade]:
    trainer._logger_connector = Logs(trainer)
    trainer._signal_connector = Signals(trainer)
    fit = trainer.fit_loop = FitFacade(trainer.fit_loop)
    validate = trainer.validate_loop = EvaluationFacade(trainer.validate_loop)
    test = trainer.test_loop = EvaluationFacade(trainer.test_loop)
    predict = trainer.predict_loop = PredictionFacade(trainer, trainer.predict_loop.inference_mode)
    return fit, validate, test, predict


def install_hardware(trainer: pl.Trainer, accelerator: Any, strategy: pl.strategies.Strategy) -> list[Any]:
    """Swap in an accelerator and a strategy, and give the devices that the flags chose."""
    connector = trainer._accelerator_connector
    connector.accelerator = strategy.accelerator = accelerator
    if strategy is not connector.strategy:
        connector.strategy = strategy
        connector._lazy_init_strategy()
    return connector._parallel_devices


def install_checkpoint_io(trainer: pl.Trainer, files: Any) -> None:
    """Unless the user has given their own, or the strategy writes its files in its own way."""
    strategy = trainer.strategy
    if strategy._checkpoint_io is None and type(strategy).checkpoint_io is pl.strategies.Strategy.checkpoint_io:
        strategy.checkpoint_io = files


def ddp_arguments(stock: pl.strategies.DDPStrategy) -> dict[str, Any]:
    """What a name such as "ddp_spawn_find_unused_parameters_true" stands for."""
    return {"start_method": stock._start_method, **stock._ddp_kwargs}


def shards_loaders(trainer: pl.Trainer) -> bool:
    return trainer._accelerator_connector.use_distributed_sampler


def signals_of(trainer: pl.Trainer) -> Signals:
    return trainer._signal_connector  # type: ignore[return-value]


def awaited_signals(trainer: pl.Trainer) -> list[int]:
    return signals_of(trainer).awaited


def save_on_signal(trainer: pl.Trainer) -> None:
    trainer._checkpoint_connector.save_on_signal()  # type: ignore[attr-defined]


def mode_of(loaders: CombinedLoader) -> str:
    return loaders._mode


def assembler_of(loaders: CombinedLoader) -> Callable[[list[Any]], Any]:
    """A function that puts one batch of each loader into the structure that the user gave the loaders in."""
    if loaders.flattened and loaders.iterables is loaders.flattened[0]:
        return itemgetter(0)
    return partial(_unflatten, loaders._spec)


def _unflatten(spec: Any, batches: list[Any]) -> Any:
    return _lightning.unflatten(batches, spec)


def transfer_as_lightning_does(trainer: pl.Trainer, to_device: Callable[..., Any], batch: Any, index: int) -> Any:
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=index)
    return to_device(batch, dataloader_idx=index)


def lightning_optimizers(trainer: pl.Trainer) -> list[Any]:
    return trainer.strategy._lightning_optimizers


@contextmanager
def as_hook(trainer: pl.Trainer, name: str) -> Iterator[None]:
    attributes = vars(trainer.lightning_module)
    outer, attributes[HOOK_NAME_ATTRIBUTE] = attributes[HOOK_NAME_ATTRIBUTE], name
    yield
    attributes[HOOK_NAME_ATTRIBUTE] = outer
