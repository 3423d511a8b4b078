"""Prediction."""

import torch

from restrike.compat.callbacks import callbacks_of
from restrike.compat.evaluation_loop import PredictionFacade
from restrike.compat.lightning import ModuleModes, WarningCache, move_data_to_device, pl
from restrike.compat.loaders import mode_of
from restrike.data.sources.fetcher import Fetched
from restrike.loops.hooks import Event
from restrike.loops.inference import InferenceLoop
from restrike.loops.loaders import set_up_loaders
from restrike.loops.steps import StepSignature


class PredictionLoop(InferenceLoop):
    facade: PredictionFacade

    def __init__(self, facade: PredictionFacade) -> None:
        super().__init__(facade, "predict")
        self._warnings = WarningCache()
        self._has_writers = self._writes_at_end = False

    def set_up_data(self) -> None:
        if self.trainer.limit_predict_batches != 0:
            self.close()
            self.state.loaders = set_up_loaders(self.facade)
            self.facade.max_batches = self.loaders.limits

    def start_pass(self) -> None:
        assert self.facade.loaders is not None
        if mode_of(self.facade.loaders) != "sequential":
            raise ValueError('`trainer.predict()` only supports the `CombinedLoader(mode="sequential")` mode.')
        self.facade.begin_pass()
        self.loaders.fetcher.start(self.trainer.current_epoch)

    def _run(self) -> object:
        trainer, facade, module = self.trainer, self.facade, self.trainer.lightning_module
        if not self._prepare_pass():
            return None
        modes = ModuleModes()
        modes.capture(module)
        Event(trainer, "on_predict_model_eval", "module")()
        Event(trainer, "on_predict_start", "callbacks", "module", "strategy")()
        Event(trainer, "on_predict_epoch_start")()
        takes_iterator = StepSignature(module, "predict_step").takes_iterator
        writers = [] if takes_iterator else callbacks_of(trainer, pl.callbacks.BasePredictionWriter)
        self._has_writers, self._writes_at_end = bool(writers), any(writer.interval.on_epoch for writer in writers)
        self._run_batches()
        Event(trainer, "on_predict_epoch_end")()
        predictions = facade.predictions if facade.return_predictions else None
        facade.end_pass()
        Event(trainer, "on_predict_end", "callbacks", "module", "strategy")()
        modes.restore(module)
        return predictions

    def _before_transfer(self, item: Fetched) -> None:
        """Prediction writers get the places of the batch's rows in the data."""
        if not self._has_writers:
            return
        batch, batch_idx, dataloader_idx = item
        indices = self.loaders.fetcher.sample_indices(batch, dataloader_idx)
        if indices is None:
            if not (recorded := self.facade.recorded_indices(dataloader_idx)):
                return
            indices = recorded[batch_idx]
        self.facade.current_batch_indices = indices
        if self._writes_at_end:
            self.facade.epoch_batch_indices[dataloader_idx].append(indices)

    def _after_hooks(self, item: Fetched, output: object) -> None:
        if output is None:
            self._warnings.warn("predict returned None if it was on purpose, ignore this warning...")
        if self.facade.return_predictions or self._writes_at_end:
            self.facade.keep(move_data_to_device(output, torch.device("cpu")), item[2])
