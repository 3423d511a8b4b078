"""The facades of validation, testing and prediction."""

from collections.abc import Callable
from typing import TypedDict

from restrike.compat import lightning
from restrike.compat.lightning import RunningStage, TrainerFn
from restrike.compat.logger_connector import Metrics
from restrike.compat.loop import LoopFacade
from restrike.compat.results import Results


class EvaluationCounters(TypedDict):
    has_run: bool
    logged_batches: dict[int, int]  # the loggers' step, for each loader
    reload_epoch: float


class InferenceFacade(LoopFacade):
    max_batches: list[int | float]

    def teardown(self) -> None:
        self.loop.close()

    @lightning.no_grad_context
    def without_gradients(self, work: Callable[[], object]) -> object:
        return work()


class EvaluationFacade(InferenceFacade, lightning.StockEvaluationLoop):
    def __init__(self, stock: lightning.StockEvaluationLoop) -> None:
        super().__init__(stock.trainer, stock._trainer_fn, stock._stage, stock.verbose, stock.inference_mode)
        self._results = Results(stock.trainer, training=False)  # type: ignore[assignment]
        self.stage, self.trainer_fn = stock._stage, stock._trainer_fn

    def teardown(self) -> None:
        self.loop.close()
        self._results.cpu()

    def set_limits(self, limits: list[int | float]) -> None:
        self._max_batches = limits
        self._seen_batches_per_dataloader.clear()

    @property
    def reload_is_due(self) -> bool:
        return self._should_reload_val_dl

    def record_reload(self) -> None:
        self._last_val_dl_reload_epoch = self.trainer.current_epoch

    def begin_pass(self) -> None:
        self._has_run = False
        self.batch_progress.reset_on_run()

    def log_step(self, dataloader_idx: int) -> None:
        self._has_run = True
        self.logs.update_eval_step_metrics(self._seen_batches_per_dataloader[dataloader_idx])
        self._seen_batches_per_dataloader[dataloader_idx] += 1

    def print_results(self, results: list[Metrics]) -> None:
        self._print_results(results, self.stage.value)

    def counters(self) -> EvaluationCounters:
        return {
            "has_run": self._has_run,
            "logged_batches": dict(self._seen_batches_per_dataloader),
            "reload_epoch": self._last_val_dl_reload_epoch,
        }

    def load_counters(self, counters: EvaluationCounters) -> None:
        self._has_run, self._last_val_dl_reload_epoch = counters["has_run"], counters["reload_epoch"]
        self._seen_batches_per_dataloader.update(counters["logged_batches"])


class PredictionFacade(InferenceFacade, lightning.StockPredictionLoop):
    stage, trainer_fn = RunningStage.PREDICTING, TrainerFn.PREDICTING

    def begin_pass(self) -> None:
        self.batch_progress.reset_on_run()
        self.epoch_batch_indices = [[] for _ in range(self.num_dataloaders)]
        self._predictions = [[] for _ in range(self.num_dataloaders)]

    def end_pass(self) -> None:
        self.epoch_batch_indices = []
        if not self.return_predictions:
            self._predictions = []

    def keep(self, prediction: object, dataloader_idx: int) -> None:
        self._predictions[dataloader_idx].append(prediction)

    def recorded_indices(self, dataloader_idx: int) -> list[list[int]]:
        assert self.loaders is not None
        return self._get_batch_indices(self.loaders.flattened[dataloader_idx])
