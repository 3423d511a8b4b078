"""The part of the facade that deals with Lightning's logger connector, which hands logged values on."""

from typing import Any

from restrike import _lightning, ranks
from restrike._results import Results

_VIEWS = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")


class Logs(_lightning.StockLoggerConnector):
    @property
    def should_update_logs(self) -> bool:
        trainer: Any = self.trainer
        steps, interval = trainer.fit_loop.epoch_loop, trainer.log_every_n_steps
        updates = steps.plugin_updates or 1
        if updates > 1 and trainer.training and interval:  # several updates in one batch can jump across a multiple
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
            setattr(self, name, _lightning.move_data_to_device(dict(view), self.trainer.strategy.root_device))
        self._first_loop_iter, self._current_fx = state["first_batch"], state["hook"]

    @property
    def _present_results(self) -> Results:
        return _lightning.results_of(self.trainer)

    def _fit_results(self) -> dict[str, Any]:
        epochs = self.trainer.fit_loop.epoch_loop
        return {"training": epochs._results, "validation": epochs.val_loop._results}
