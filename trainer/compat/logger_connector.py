"""Replaces Lightning's logger connector, which hands logged values to callbacks, loggers and the bar."""

from collections import deque
from collections.abc import Callable
from functools import cached_property
from typing import Any, Protocol, TypedDict

import torch

from restrike.compat import lightning, ranks
from restrike.compat.lightning import pl
from restrike.compat.placement import host_names, placed
from restrike.compat.results import EntryState, Results

_VIEWS = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
_MAX_PENDING = 100

Metrics = dict[str, torch.Tensor]


class _Placement(TypedDict, total=False):
    on_host: dict[str, list[str]]  # for each view, see `host_names`


class LoggedState(_Placement):
    results: dict[str, dict[str, EntryState]]  # for training, and for validation
    views: dict[str, Metrics]
    first_batch: bool | None
    hook: str | None


class PendingValues(Protocol):
    """Values of one or more steps, which a device may still be computing."""

    def is_ready(self) -> bool: ...

    def log_to(self, results: Results) -> None: ...


class LoggerConnector(lightning.StockLoggerConnector):
    def __init__(self, trainer: pl.Trainer) -> None:
        super().__init__(trainer)
        self._pending: deque[tuple[Results, PendingValues]] = deque()
        self._views_are_stale = False  # they do not yet show the latest training step
        self.data_wait: Callable[[], float] | None = None  # during an epoch
        self._bar_only: dict[str, float] = {}

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "data_wait": None}

    def log_later(self, values: PendingValues) -> None:
        """Log the present step's values once somebody reads them. The bar shows only those that are ready."""
        self._pending.append((self._active_results, values))
        if len(self._pending) > _MAX_PENDING:
            self._log_pending(wait=False)

    @property
    def callback_metrics(self) -> Metrics:
        self._log_pending()
        return super().callback_metrics

    @property
    def logged_metrics(self) -> Metrics:
        self._log_pending()
        return super().logged_metrics

    @property
    def progress_bar_metrics(self) -> dict[str, float]:
        self._log_pending(wait=False)
        metrics = _as_numbers(super().progress_bar_metrics)
        return {**self._bar_only, **metrics} if self._bar_only else metrics

    def show_data_wait(self, bar_hook: Callable[..., object], *args: object) -> None:
        """Call the bar with `data_wait` among the metrics. Nothing else sees it, as it differs in every run."""
        self._bar_only = {} if self.data_wait is None else {"data_wait": round(self.data_wait(), 2)}
        try:
            bar_hook(*args)
        finally:
            self._bar_only = {}

    def start_training_batch(self, batch: object) -> None:
        self._first_loop_iter = self._first_loop_iter is None
        results = self._training_results
        results.batch, results.batch_size, results.dataloader_idx = batch, None, None

    def end_training_batch(self) -> None:
        """Leaves the step's values where they are: reading them costs time, and on a GPU a wait."""
        trainer: Any = self.trainer
        results = self._training_results
        results.batch = results.batch_size = None
        self._views_are_stale = True
        if trainer.loggers and (self.should_update_logs or trainer.fast_dev_run):
            self._log_pending()
            self.update_train_step_metrics()

    def flush_training_step(self) -> None:
        """Update the views now. Once another stage runs, they would be updated from that stage's results."""
        self._log_pending()
        if self._views_are_stale:
            self._views_are_stale = False
            self._update_views(self._training_results)

    def epoch_end_reached(self) -> None:
        self.flush_training_step()
        super().epoch_end_reached()

    def teardown(self) -> None:
        self._pending.clear()  # any that are left belong to a run that failed
        self.flush_training_step()
        super().teardown()

    @property
    def should_update_logs(self) -> bool:
        trainer: Any = self.trainer
        steps, interval = trainer.fit_loop.epoch_loop, trainer.log_every_n_steps
        updates = steps.plugin_updates or 1
        if interval and trainer.state.stage is lightning.RunningStage.TRAINING:
            # Several updates in one batch can jump across a multiple.
            return bool((steps._batches_that_stepped + 1) % interval < updates or trainer.should_stop)
        return super().should_update_logs

    def set_loss_weight(self, weight: float, *, uneven: bool = False) -> None:
        results = self._active_results
        results.loss_weight, results.uneven = weight, uneven

    def end_loader(self, dataloader_idx: int | None) -> Metrics:
        """The epoch's values for the evaluation loader that has just ended."""
        self.epoch_end_reached()
        if self.trainer.world_size > 1:
            self.set_loss_weight(1.0)
            results = self._active_results
            results.dataloader_idx = dataloader_idx
            results.align(ranks.gather(self.trainer, results.active_options()))
        return self.update_eval_epoch_metrics()

    def end_last_loader(self) -> None:
        self._evaluation_epoch_end()

    def return_to_training(self) -> None:
        self._first_loop_iter = False

    def state_dict(self) -> LoggedState:
        self.flush_training_step()
        _as_numbers(self._progress_bar_metrics)
        state: LoggedState = {
            "results": {stage: results.state_dict() for stage, results in self._fit_results().items()},
            "views": {name: dict(getattr(self, name)) for name in _VIEWS},
            "first_batch": self._first_loop_iter,
            "hook": self._current_fx,
        }
        on_host = {name: host_names(view, self.trainer.strategy.root_device) for name, view in state["views"].items()}
        if any(on_host.values()):
            state["on_host"] = on_host
        return state

    def load_state_dict(self, state: LoggedState) -> None:
        for stage, results in self._fit_results().items():
            results.load_state_dict(state["results"][stage])
        for name, view in state["views"].items():
            setattr(self, name, placed(view, state.get("on_host", {}).get(name, []), self.trainer.strategy.root_device))
        self._first_loop_iter, self._current_fx = state["first_batch"], state["hook"]

    def _log_pending(self, *, wait: bool = True) -> None:
        results = None
        while self._pending and (wait or self._pending[0][1].is_ready()):
            results, values = self._pending.popleft()
            values.log_to(results)
        if results is not None:
            self._update_views(results)

    def _update_views(self, results: Results) -> None:
        views = results.metrics(on_step=True)
        self._callback_metrics.update(views["callback"])
        self._logged_metrics.update(views["log"])
        self._progress_bar_metrics.update(views["pbar"])  # type: ignore[arg-type]  # see `_as_numbers`

    @cached_property
    def _training_results(self) -> Results:
        return self.trainer.fit_loop.epoch_loop._results  # type: ignore[return-value]

    @property
    def _active_results(self) -> Results:
        return lightning.results_of(self.trainer)

    def _fit_results(self) -> dict[str, Results]:
        validation = self.trainer.fit_loop.epoch_loop.val_loop._results
        return {"training": self._training_results, "validation": validation}  # type: ignore[dict-item]


def _as_numbers(shown: dict[str, Any]) -> dict[str, Any]:
    """In place. The bar's values stay tensors until they are read, since on a GPU that means a wait."""
    for name, value in shown.items():
        if isinstance(value, torch.Tensor):
            if value.numel() != 1:
                raise ValueError(f"The metric `{value}` does not contain a single element, so the bar cannot show it.")
            shown[name] = value.item()
    return shown
