"""The part of the facade that deals with Lightning's logger connector, which hands logged values on."""

from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

import torch

from restrike.compat import lightning, ranks
from restrike.compat.results import Results

_VIEWS = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
_MOST_AWAITED = 100


class Awaited(Protocol):
    """Values of one or more steps, which a device may still be computing."""

    def is_ready(self) -> bool: ...

    def log_to(self, results: Results) -> None: ...


class Logs(lightning.StockLoggerConnector):
    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self._awaited: deque[tuple[Results, Awaited]] = deque()
        self._is_behind = False  # whether the latest training step's values have yet to reach the views
        self.data_wait: Callable[[], float] | None = None  # during an epoch
        self._for_the_bar: dict[str, float] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "data_wait": None}

    def log_later(self, values: Awaited) -> None:
        """Log the present step's values once somebody reads them. The bar alone makes do with those that are ready."""
        self._awaited.append((self._present_results, values))
        if len(self._awaited) > _MOST_AWAITED:
            self._catch_up(wait=False)

    @property
    def callback_metrics(self) -> dict[str, Any]:
        self._catch_up()
        return super().callback_metrics

    @property
    def logged_metrics(self) -> dict[str, Any]:
        self._catch_up()
        return super().logged_metrics

    @property
    def progress_bar_metrics(self) -> dict[str, Any]:
        self._catch_up(wait=False)
        metrics = _as_numbers(super().progress_bar_metrics)
        return {**self._for_the_bar, **metrics} if self._for_the_bar else metrics

    def show_data_wait(self, bar_hook: Callable[..., Any], *args: Any) -> None:
        """Only the bar sees it among the metrics: it is no result of the run, and differs in every one."""
        self._for_the_bar = {} if self.data_wait is None else {"data_wait": round(self.data_wait(), 2)}
        try:
            bar_hook(*args)
        finally:
            self._for_the_bar = {}

    def start_training_batch(self, batch: Any) -> None:
        self._first_loop_iter = self._first_loop_iter is None
        results = self._training_results
        results.batch, results.batch_size, results.dataloader_idx = batch, None, None

    def end_training_batch(self) -> None:
        """Leaves the step's values where they are: reading them costs time, and on a GPU a wait."""
        trainer: Any = self.trainer
        results = self._training_results
        results.batch = results.batch_size = None
        self._is_behind = True
        if trainer.loggers and (self.should_update_logs or trainer.fast_dev_run):
            self._catch_up()
            self.update_train_step_metrics()

    def leave_training_batches(self) -> None:
        """Before another stage takes over: from there, the last step's values could no longer be reached."""
        self._catch_up()
        if self._is_behind:
            self._is_behind = False
            self._show(self._training_results)

    def epoch_end_reached(self) -> None:
        self.leave_training_batches()
        super().epoch_end_reached()

    def teardown(self) -> None:
        self._awaited.clear()  # any that are left belong to a run that failed
        self.leave_training_batches()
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

    def weigh_step(self, share: float, *, alone: bool = False) -> None:
        results = self._present_results
        results.share, results.alone = share, alone

    def leave_loader(self, dataloader_idx: int | None) -> dict[str, Any]:
        """The epoch's values for the evaluation loader that has just ended."""
        self.epoch_end_reached()
        if self.trainer.world_size > 1:
            self.weigh_step(1.0)
            results = self._present_results
            results.dataloader_idx = dataloader_idx
            results.align(ranks.gather(self.trainer, results.present_options()))
        return self.update_eval_epoch_metrics()

    def leave_last_loader(self) -> None:
        self._evaluation_epoch_end()

    def return_to_training(self) -> None:
        self._first_loop_iter = False

    def state_dict(self) -> dict[str, Any]:
        self.leave_training_batches()
        _as_numbers(self._progress_bar_metrics)
        return {
            "results": {stage: results.state_dict() for stage, results in self._fit_results().items()},
            "views": {name: dict(getattr(self, name)) for name in _VIEWS},
            "first_batch": self._first_loop_iter,
            "hook": self._current_fx,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for stage, results in self._fit_results().items():
            results.load_state_dict(state["results"][stage])
        for name, view in state["views"].items():
            setattr(self, name, lightning.move_data_to_device(dict(view), self.trainer.strategy.root_device))
        self._first_loop_iter, self._current_fx = state["first_batch"], state["hook"]

    def _catch_up(self, *, wait: bool = True) -> None:
        results = None
        while self._awaited and (wait or self._awaited[0][1].is_ready()):
            results, values = self._awaited.popleft()
            values.log_to(results)
        if results is not None:
            self._show(results)

    def _show(self, results: Results) -> None:
        views = results.metrics(on_step=True)
        self._callback_metrics.update(views["callback"])
        self._logged_metrics.update(views["log"])
        self._progress_bar_metrics.update(views["pbar"])

    @property
    def _training_results(self) -> Results:
        return self.trainer.fit_loop.epoch_loop._results  # type: ignore[return-value]

    @property
    def _present_results(self) -> Results:
        return lightning.results_of(self.trainer)

    def _fit_results(self) -> dict[str, Any]:
        epochs = self.trainer.fit_loop.epoch_loop
        return {"training": epochs._results, "validation": epochs.val_loop._results}


def _as_numbers(shown: dict[str, Any]) -> dict[str, Any]:
    """In place. The bar's values stay tensors until they are read, since on a GPU that means a wait."""
    for name, value in shown.items():
        if isinstance(value, torch.Tensor):
            if value.numel() != 1:
                raise ValueError(f"The metric `{value}` does not contain a single element, so the bar cannot show it.")
            shown[name] = value.item()
    return shown
