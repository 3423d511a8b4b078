"""Base classes that turn the private methods which our Trainer and its checkpoint connector need into hooks."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from restrike.compat.evaluation_loop import EvaluationFacade, PredictionFacade
from restrike.compat.fit_loop import FitFacade
from restrike.compat.lightning import CheckpointDict, CheckpointPath, RunningStage, StockCheckpointConnector, pl
from restrike.compat.logger_connector import LoggerConnector
from restrike.compat.signals import SignalConnector

Outputs = list[Mapping[str, float]] | list[object] | list[list[object]] | None  # of evaluation, or of prediction


class BaseCheckpointConnector(StockCheckpointConnector):
    @property
    def loaded(self) -> CheckpointDict:
        """What the `restore_*` methods read."""
        return self._loaded_checkpoint

    @loaded.setter
    def loaded(self, checkpoint: CheckpointDict) -> None:
        self._loaded_checkpoint = checkpoint

    def install(self) -> None:
        self.trainer._checkpoint_connector = self


class BaseTrainer(pl.Trainer):
    """Lightning's Trainer, with our facades and connectors in place of its loops and connectors."""

    fit_loop: FitFacade
    validate_loop: EvaluationFacade
    test_loop: EvaluationFacade
    predict_loop: PredictionFacade
    known_log_dir: str | None = None  # rank 0's, in a step that some ranks lack

    def _install_facades(self) -> None:
        self._logger_connector = LoggerConnector(self)
        self._signal_connector = SignalConnector(self)
        self.fit_loop = FitFacade(self.fit_loop)
        self.validate_loop = EvaluationFacade(self.validate_loop)
        self.test_loop = EvaluationFacade(self.test_loop)
        self.predict_loop = PredictionFacade(self, self.predict_loop.inference_mode)

    @property
    def log_dir(self) -> str | None:
        return self.known_log_dir or super().log_dir

    @property
    def is_resuming(self) -> bool:
        raise NotImplementedError

    @property
    def _is_called_by_tuner(self) -> bool:
        """The Tuner runs a search by calling `fit` with a finder that ends it."""
        return any(getattr(callback, "_early_exit", False) for callback in self.callbacks)  # type: ignore[attr-defined]

    def _around_run(self, model: pl.LightningModule, path: CheckpointPath) -> AbstractContextManager[CheckpointPath]:
        """Encloses `fit`, `validate`, `test` and `predict` in each rank, and gives the checkpoint to load."""
        raise NotImplementedError

    def _run(
        self, model: pl.LightningModule, ckpt_path: CheckpointPath = None, *args: object, **kwargs: object
    ) -> Outputs:
        with self.fit_loop.signals.during_run(), self._around_run(model, ckpt_path) as path:
            run: Callable[..., Outputs] = super()._run
            return run(model, path, *args, **kwargs)

    def _run_stage(self) -> Outputs:
        results = super()._run_stage()
        self.fit_loop.signals.agree_and_stop()  # or a signal during the last hooks would be lost
        return results

    def _before_any_step(self) -> None:
        """In `fit`, after `on_fit_start` and before the sanity check."""
        raise NotImplementedError

    def _run_sanity_check(self) -> None:
        self._before_any_step()
        if not self.is_resuming:  # the saved run has had its own
            super()._run_sanity_check()

    @property
    def _results(self) -> Any:
        # Read several times a step, and Lightning finds it through a chain of slow comparisons.
        return self.fit_loop.epoch_loop._results if self.state.stage is RunningStage.TRAINING else super()._results
