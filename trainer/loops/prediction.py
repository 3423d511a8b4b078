"""Prediction."""

import torch

from restrike.compat.access import mode_of
from restrike.compat.callbacks import callbacks_of
from restrike.compat.evaluation_loop import PredictionFacade
from restrike.compat.lightning import ModuleModes, WarningCache, move_data_to_device, pl, verify_dataloader_idx
from restrike.loops.hooks import Event
from restrike.loops.loaders import set_up_loaders
from restrike.loops.preemption import agree_and_stop_if_signalled
from restrike.loops.steps import BatchEvents, StepSignature
from restrike.state.fit_state import Loaders


class PredictionLoop:
    def __init__(self, facade: PredictionFacade) -> None:
        self.facade = facade
        self.trainer = facade.trainer
        self.loaders: Loaders | None = None
        self._warnings = WarningCache()

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "loaders": None}  # running threads and workers cannot be pickled

    def run(self) -> object:
        return self.facade.without_gradients(self._run)

    def set_up_data(self) -> None:
        if self.trainer.limit_predict_batches != 0:
            self.close()
            self.loaders = set_up_loaders(self.facade, self.facade.stage, self.facade.trainer_fn)
            self.facade.max_batches = self.loaders.limits

    def start_pass(self) -> None:
        assert self.loaders is not None and self.facade.loaders is not None
        if mode_of(self.facade.loaders) != "sequential":
            raise ValueError('`trainer.predict()` only supports the `CombinedLoader(mode="sequential")` mode.')
        self.facade.begin_pass()
        self.loaders.fetcher.start(self.trainer.current_epoch)

    def close(self) -> None:
        if self.loaders is not None:
            self.loaders.fetcher.close()

    def _run(self) -> object:
        trainer, facade, module = self.trainer, self.facade, self.trainer.lightning_module
        self.set_up_data()
        if facade.loaders is None or sum(facade.max_batches) == 0:
            return None
        self.start_pass()
        signature, numbered = StepSignature(module, "predict_step"), facade.num_dataloaders > 1
        signature.warn_if_experimental()
        verify_dataloader_idx(("predict_step",), numbered and not signature.takes_iterator, facade.stage, module)
        verify_dataloader_idx(("on_predict_batch_start", "on_predict_batch_end"), numbered, facade.stage, module)
        modes = ModuleModes()
        modes.capture(module)
        Event(trainer, "on_predict_model_eval", "module")()
        Event(trainer, "on_predict_start", "callbacks", "module", "strategy")()
        Event(trainer, "on_predict_epoch_start")()
        self._run_batches(signature, width=3 if numbered else 2)
        Event(trainer, "on_predict_epoch_end")()
        predictions = facade.predictions if facade.return_predictions else None
        facade.end_pass()
        Event(trainer, "on_predict_end", "callbacks", "module", "strategy")()
        modes.restore(module)
        return predictions

    def _run_batches(self, signature: StepSignature, width: int) -> None:
        assert self.loaders is not None
        trainer, facade, fetcher = self.trainer, self.facade, self.loaders.fetcher
        events = BatchEvents(trainer, "predict")
        step = Event(trainer, "predict_step", "strategy")
        writers = [] if signature.takes_iterator else callbacks_of(trainer, pl.callbacks.BasePredictionWriter)
        written_at_end = any(writer.interval.on_epoch for writer in writers)
        while not fetcher.done and (item := fetcher.latest if signature.takes_iterator else next(fetcher, None)):
            events.refresh()
            if item[1] == 0:  # of the next loader
                events.bar.catch_up()
            if writers:
                self._note_indices(*item, written_at_end)
            if not signature.takes_iterator:
                item = (events.transfer(item[0], item[2]), *item[1:])
            facade.batch_ready()
            try:
                events.start(*item[:width])
                facade.batch_started()
                prediction = step(*signature.arguments(fetcher, item[:width]))
                if prediction is None:
                    self._warnings.warn("predict returned None if it was on purpose, ignore this warning...")
                facade.batch_processed()
                if signature.takes_iterator:
                    item = fetcher.latest
                events.end(prediction, *item[:width])
            except StopIteration:  # from `next(dataloader_iter)`, or a step's or a hook's way to end the pass
                break
            facade.batch_completed()
            if facade.return_predictions or written_at_end:
                facade.keep(move_data_to_device(prediction, torch.device("cpu")), item[2])
            if self.loaders.all_ranks_have(*item[1:]):
                agree_and_stop_if_signalled(trainer)
        events.bar.catch_up()

    def _note_indices(self, batch: object, batch_idx: int, dataloader_idx: int, keep: bool) -> None:
        assert self.loaders is not None
        indices = self.loaders.fetcher.sample_indices(batch, dataloader_idx)
        if indices is None:
            if not (recorded := self.facade.recorded_indices(dataloader_idx)):
                return
            indices = recorded[batch_idx]
        self.facade.current_batch_indices = indices
        if keep:
            self.facade.epoch_batch_indices[dataloader_idx].append(indices)
