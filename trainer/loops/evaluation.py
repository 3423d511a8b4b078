"""Validation and testing."""

from collections import ChainMap
from functools import partial

from restrike.compat.callbacks import callbacks_of
from restrike.compat.evaluation_loop import EvaluationFacade
from restrike.compat.fit_loop import FitFacade
from restrike.compat.lightning import WEIGHT_AVERAGING, ModuleModes, TrainerFn, is_overridden
from restrike.compat.logger_connector import Metrics
from restrike.data.sources.fetcher import Fetched
from restrike.loops.hooks import Event, only_displays
from restrike.loops.inference import InferenceLoop
from restrike.loops.loaders import set_up_loaders
from restrike.state.data import LoadersState
from restrike.state.fit_state import ValidationEnd
from restrike.state.metrics import align_list_states


class EvaluationLoop(InferenceLoop):
    facade: EvaluationFacade

    def __init__(self, facade: EvaluationFacade) -> None:
        super().__init__(facade, "test" if facade.trainer_fn == TrainerFn.TESTING else "validation")
        self._dataloader_idx = 0  # of the loader whose results are not yet collected

    def set_up_data(self, saved: LoadersState | None = None) -> None:
        trainer, facade = self.trainer, self.facade
        fitting = facade.trainer_fn == TrainerFn.FITTING
        if fitting and facade.loaders is not None and not facade.reload_is_due:
            return
        limit = getattr(trainer, f"limit_{facade.stage.dataloader_prefix}_batches")
        if limit == 0 or not is_overridden(f"{self._prefix}_step", trainer.lightning_module):
            return
        if fitting and (not trainer.sanity_checking or trainer.fit_loop.validates_this_epoch):  # type: ignore[attr-defined]
            facade.record_reload()
        self.close()
        self.state.loaders = set_up_loaders(facade, saved)
        facade.set_limits(self.loaders.limits)

    def set_up_during_training(self, saved: LoadersState | None = None) -> None:
        self.trainer.validating = True
        self.set_up_data(saved)
        self.trainer.training = True

    def set_up_for_bar(self, fit: FitFacade) -> None:
        """Ahead of the first epoch, as in Lightning, so that the bar knows the number of batches."""
        if fit.validates_this_epoch and self.facade.loaders is None:
            self.set_up_during_training()

    def start_pass(self) -> None:
        self.facade.begin_pass()
        self.state.outputs = []
        if self.facade.trainer_fn == TrainerFn.FITTING:
            self.facade.set_sampler_epochs()
        self.loaders.fetcher.limit_to(self.facade.max_batches)
        self.loaders.fetcher.start(self.trainer.current_epoch)

    def finish(self, pending: ValidationEnd) -> None:
        """After a resume from the last hooks of a pass, call those of them that were pending."""
        self.state.outputs = pending["outputs"]
        self.facade.without_gradients(partial(self._run, pending))

    def _run(self, pending: ValidationEnd | None = None) -> list[Metrics]:
        trainer, prefix = self.trainer, self._prefix
        modes = ModuleModes()
        if pending is None and not self._prepare_pass():
            return []
        modes.capture(trainer.lightning_module)
        Event(trainer, f"on_{prefix}_model_eval", "module")()
        if pending is None:
            Event(trainer, f"on_{prefix}_start", "callbacks", "module", "strategy")()
            Event(trainer, f"on_{prefix}_epoch_start")()
            self.state.uses_averaged_weights = bool(callbacks_of(trainer, WEIGHT_AVERAGING))
            self._run_batches()
        self._end_pass(pending)
        if is_overridden(f"on_{prefix}_model_train", trainer.lightning_module):
            Event(trainer, f"on_{prefix}_model_train", "module")()
        else:
            modes.restore(trainer.lightning_module)
        outputs, self.state.outputs = self.state.outputs, []
        if self.facade.verbose and trainer.is_global_zero:
            self.facade.print_results(outputs)
        return outputs

    def _run_batches(self) -> None:
        self._dataloader_idx = 0
        super()._run_batches()
        self._end_loaders(len(self.loaders.limits) if self._passes_dataloader_idx() else 1)
        self.loaders.fetcher.end_pass()
        self.facade.logs.end_last_loader()

    def _before_transfer(self, item: Fetched) -> None:
        if item[2] != self._dataloader_idx:
            self._end_loaders(item[2])

    def _before_loader(self, dataloader_idx: int) -> None:
        self._end_loaders(dataloader_idx)

    def _before_hooks(self, item: Fetched) -> None:
        fetcher, logs = self.loaders.fetcher, self.facade.logs
        self.facade.mark_last_batch(fetcher.done)
        logs.on_batch_start(item[0], item[2] if self._passes_dataloader_idx() else None)
        if self.trainer.world_size > 1:
            uneven = not self.loaders.all_ranks_have(*item[1:])
            logs.set_loss_weight(fetcher.loss_weight(), uneven=uneven)

    def _after_hooks(self, item: Fetched, output: object) -> None:
        self.facade.logs.on_batch_end()
        if not self.trainer.sanity_checking:
            self.facade.log_step(item[2])

    def _end_loaders(self, stop: int) -> None:
        """Collect the results of loaders before `stop`, also of those that had batches only for other ranks."""
        loaders, self._dataloader_idx = range(self._dataloader_idx, stop), stop
        for loader in loaders if self.trainer.world_size > 1 else loaders[:1]:
            if 0 in self.loaders.min_lengths:
                align_list_states(self.trainer)
            self.state.outputs.append(self.facade.logs.end_loader(loader if self._passes_dataloader_idx() else None))

    def _end_pass(self, pending: ValidationEnd | None) -> None:
        logs, prefix = self.facade.logs, self._prefix
        epoch_end = Event(self.trainer, f"on_{prefix}_epoch_end", "non-savers", "module", "savers")
        end = Event(self.trainer, f"on_{prefix}_end", "non-savers", "module", "strategy", "savers")
        if pending is not None:
            # The bar of this pass was never opened in this process.
            end.where(lambda owner: not only_displays(owner))
            (end if pending["hook"] == end.name else epoch_end).only(pending["pending_hooks"])
        self.state.uses_averaged_weights = False
        if pending is None or pending["hook"] != end.name:
            self.state.event = epoch_end
            epoch_end()
            logs.on_epoch_end()
            overall = logs.update_eval_epoch_metrics()
            logs.log_eval_end_metrics({**ChainMap(*self.state.outputs), **overall})
            for outputs in self.state.outputs:
                outputs.update(overall)
        self.state.event = end
        end()
        self.state.event = None
        logs.reset_results()
