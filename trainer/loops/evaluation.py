"""Validation and testing."""

from collections import ChainMap

from restrike.compat.access import mode_of
from restrike.compat.callbacks import callbacks_of
from restrike.compat.evaluation_loop import EvaluationFacade
from restrike.compat.fit_loop import FitFacade
from restrike.compat.lightning import WEIGHT_AVERAGING, ModuleModes, TrainerFn, is_overridden, verify_dataloader_idx
from restrike.compat.logger_connector import Metrics
from restrike.loops.hooks import Event, only_displays
from restrike.loops.loaders import set_up_loaders
from restrike.loops.preemption import agree_and_stop_if_signalled
from restrike.loops.steps import BatchEvents, StepSignature
from restrike.state.data import LoadersState
from restrike.state.fit_state import EvaluationState, Loaders
from restrike.state.metrics import align_list_states


class EvaluationLoop:
    def __init__(self, facade: EvaluationFacade) -> None:
        self.facade, self.trainer, facade.loop = facade, facade.trainer, self
        self.state = EvaluationState()
        self._prefix = "test" if facade.trainer_fn == TrainerFn.TESTING else "validation"

    @property
    def loaders(self) -> Loaders:
        assert self.state.loaders is not None
        return self.state.loaders

    def run(self) -> list[Metrics]:
        """One pass; or, after a resume from its last hooks, only those of them that were pending."""
        return self.facade.without_gradients(self._run)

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
        self.state.loaders = set_up_loaders(facade, facade.stage, facade.trainer_fn, saved)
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

    def close(self) -> None:
        if self.state.loaders is not None:
            self.loaders.fetcher.close()

    def _run(self) -> list[Metrics]:
        trainer, prefix = self.trainer, self._prefix
        pending, self.state.pending_hooks, modes = self.state.pending_hooks, None, ModuleModes()
        if pending is None:
            self.set_up_data()
            if self.facade.loaders is None or sum(self.facade.max_batches) == 0:
                return []
            self.start_pass()
            self._check_signatures()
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
        trainer, facade, logs, prefix = self.trainer, self.facade, self.facade.logs, self._prefix
        fetcher = self.loaders.fetcher
        signature = StepSignature(trainer.lightning_module, f"{prefix}_step")
        events = BatchEvents(trainer, prefix)
        step = Event(trainer, f"{prefix}_step", "strategy")
        width = 3 if self._passes_dataloader_idx() else 2  # whether hooks get `dataloader_idx`
        previous_loader = 0
        while not fetcher.done and (item := fetcher.latest if signature.takes_iterator else next(fetcher, None)):
            events.refresh()
            if item[2] != previous_loader:
                events.bar.catch_up()
                self._end_loaders(range(previous_loader, item[2]))
                previous_loader = item[2]
            if not signature.takes_iterator:
                item = (events.transfer(item[0], item[2]), *item[1:])
            facade.mark_last_batch(fetcher.done)
            facade.batch_ready()
            logs.on_batch_start(item[0], item[2] if width == 3 else None)
            on_all_ranks = self.loaders.all_ranks_have(*item[1:])
            if trainer.world_size > 1:
                logs.set_loss_weight(fetcher.loss_weight(), uneven=not on_all_ranks)
                trainer.strategy.steps_alone = not on_all_ranks and fetcher.length is not None  # type: ignore[attr-defined]
            try:
                events.start(*item[:width])
                facade.batch_started()
                output = step(*signature.arguments(fetcher, item[:width]))
                facade.batch_processed()
                if signature.takes_iterator:
                    item = fetcher.latest
                events.end(output, *item[:width])
            except StopIteration:  # from `next(dataloader_iter)`, or a step's or a hook's way to end the pass
                break
            logs.on_batch_end()
            facade.batch_completed()
            if not trainer.sanity_checking:
                facade.log_step(item[2])
            if on_all_ranks:
                agree_and_stop_if_signalled(trainer)
        events.bar.catch_up()
        self._end_loaders(range(previous_loader, len(self.loaders.limits) if width == 3 else 1))
        fetcher.end_pass()
        logs.end_last_loader()

    def _end_loaders(self, loaders: range) -> None:
        """Collect their results. Only the first gave this rank batches, but the rest may have given other ranks."""
        numbered = self._passes_dataloader_idx()
        self.trainer.strategy.steps_alone = False  # type: ignore[attr-defined]
        for loader in loaders if self.trainer.world_size > 1 else loaders[:1]:
            if 0 in self.loaders.common:
                align_list_states(self.trainer)
            self.state.outputs.append(self.facade.logs.end_loader(loader if numbered else None))

    def _end_pass(self, pending: tuple[str, list[str]] | None) -> None:
        logs, prefix = self.facade.logs, self._prefix
        epoch_end = Event(self.trainer, f"on_{prefix}_epoch_end", "non-savers", "module", "savers")
        end = Event(self.trainer, f"on_{prefix}_end", "non-savers", "module", "strategy", "savers")
        if pending is not None:
            # The bar of this pass was never opened in this process.
            end.where(lambda owner: not only_displays(owner))
            (end if pending[0] == end.name else epoch_end).only(pending[1])
        self.state.uses_averaged_weights = False
        if pending is None or pending[0] != end.name:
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

    def _passes_dataloader_idx(self) -> bool:
        loaders = self.facade.loaders
        return loaders is not None and mode_of(loaders) == "sequential" and len(loaders.flattened) > 1

    def _check_signatures(self) -> None:
        module, prefix, numbered = self.trainer.lightning_module, self._prefix, self._passes_dataloader_idx()
        signature = StepSignature(module, f"{prefix}_step")
        signature.warn_if_experimental()
        verify_dataloader_idx((f"{prefix}_step",), numbered and not signature.takes_iterator, self.facade.stage, module)
        verify_dataloader_idx(
            (f"on_{prefix}_batch_start", f"on_{prefix}_batch_end"), numbered, self.facade.stage, module
        )
