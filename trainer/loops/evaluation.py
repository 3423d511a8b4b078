"""Validation and testing."""

from collections import ChainMap
from functools import partial
from typing import Any

from restrike.checkpoints.metrics import describe_collected, match_collected
from restrike.compat import ranks
from restrike.compat.access import mode_of
from restrike.compat.callbacks import callbacks_of
from restrike.compat.evaluation_loop import EvaluationFacade
from restrike.compat.lightning import (
    WEIGHT_AVERAGING,
    ModuleModes,
    TrainerFn,
    is_overridden,
    verify_dataloader_idx,
)
from restrike.loops.hooks import Event, only_displays
from restrike.loops.loaders import Loaders, set_up_loaders
from restrike.loops.preemption import agree_and_stop_if_signalled
from restrike.loops.steps import BatchEvents, StepSignature

Outputs = list[dict[str, Any]]


class EvaluationLoop:
    def __init__(self, facade: EvaluationFacade) -> None:
        self.facade = facade
        self.trainer = facade.trainer
        self.loaders: Loaders | None = None
        self.event: Event | None = None  # the closing event that is being told, if any
        self.averages_swapped_in = False
        self._word = "test" if facade.trainer_fn == TrainerFn.TESTING else "validation"
        self._outputs: Outputs = []

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "loaders": None, "event": None}  # as in `FitLoop`

    def run(self, closing: dict[str, Any] | None = None) -> Outputs:
        """One pass; or, given `closing_state()` from a checkpoint, the hooks that its pass still had to call."""
        return self.facade.without_gradients(partial(self._run, closing))

    def set_up_data(self, saved: dict[str, Any] | None = None) -> None:
        trainer, facade = self.trainer, self.facade
        fitting = facade.trainer_fn == TrainerFn.FITTING
        if fitting and facade.loaders is not None and not facade.reload_is_due:
            return
        limit = getattr(trainer, f"limit_{facade.stage.dataloader_prefix}_batches")
        if limit == 0 or not is_overridden(f"{self._word}_step", trainer.lightning_module):
            return
        if fitting and (not trainer.sanity_checking or trainer.fit_loop.validates_this_epoch):  # type: ignore[attr-defined]
            facade.note_reload()
        self.close()
        self.loaders = set_up_loaders(facade, facade.stage, facade.trainer_fn, saved)
        facade.set_limits(self.loaders.limits)

    def start_pass(self) -> None:
        assert self.loaders is not None
        self.facade.begin_pass()
        self._outputs = []
        if self.facade.trainer_fn == TrainerFn.FITTING:
            self.facade.announce_epoch_to_samplers()
        self.loaders.fetcher.limit_to(self.facade.max_batches)
        self.loaders.fetcher.start(self.trainer.current_epoch)

    def closing_state(self) -> dict[str, Any] | None:
        """What is left of this pass once its batches are done. Before that None: a partial pass is run again."""
        if self.event is None:
            return None
        return {"hook": self.event.name, "untold": self.event.untold(), "outputs": [dict(o) for o in self._outputs]}

    def close(self) -> None:
        if self.loaders is not None:
            self.loaders.fetcher.close()

    def _run(self, closing: dict[str, Any] | None) -> Outputs:
        trainer, word = self.trainer, self._word
        modes = ModuleModes()
        if closing is None:
            self.set_up_data()
            if self.facade.loaders is None or sum(self.facade.max_batches) == 0:
                return []
            self.start_pass()
            self._check_signatures()
        modes.capture(trainer.lightning_module)
        Event(trainer, f"on_{word}_model_eval", "module")()
        if closing is None:
            Event(trainer, f"on_{word}_start", "callbacks", "module", "strategy")()
            Event(trainer, f"on_{word}_epoch_start")()
            self.averages_swapped_in = bool(callbacks_of(trainer, WEIGHT_AVERAGING))
            self._run_batches()
        else:
            self._outputs = closing["outputs"]
        self._close_pass(closing)
        if is_overridden(f"on_{word}_model_train", trainer.lightning_module):
            Event(trainer, f"on_{word}_model_train", "module")()
        else:
            modes.restore(trainer.lightning_module)
        outputs, self._outputs = self._outputs, []
        if self.facade.verbose and trainer.is_global_zero:
            self.facade.print_results(outputs)
        return outputs

    def _run_batches(self) -> None:
        assert self.loaders is not None
        trainer, facade, logs, word, fetcher = (
            self.trainer,
            self.facade,
            self.facade.logs,
            self._word,
            self.loaders.fetcher,
        )
        signature = StepSignature(trainer.lightning_module, f"{word}_step")
        events = BatchEvents(trainer, word)
        step = Event(trainer, f"{word}_step", "strategy")
        width = 3 if self._numbers_its_loaders() else 2  # whether hooks get `dataloader_idx`
        previous_loader = 0
        while not fetcher.done and (item := fetcher.latest if signature.takes_iterator else next(fetcher, None)):
            events.refresh()
            if item[2] != previous_loader:
                events.bar.catch_up()
                self._close_loaders(range(previous_loader, item[2]))
                previous_loader = item[2]
            if not signature.takes_iterator:
                item = (events.transfer(item[0], item[2]), *item[1:])
            facade.mark_last_batch(fetcher.done)
            facade.batch_ready()
            logs.on_batch_start(item[0], item[2] if width == 3 else None)
            in_step = self.loaders.all_ranks_have(*item[1:])
            if trainer.world_size > 1:
                logs.weigh_step(fetcher.share(), alone=not in_step)
                trainer.strategy.steps_alone = not in_step and fetcher.length is not None  # type: ignore[attr-defined]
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
            if in_step:
                agree_and_stop_if_signalled(trainer)
        events.bar.catch_up()
        self._close_loaders(range(previous_loader, len(self.loaders.limits) if width == 3 else 1))
        fetcher.end_pass()
        logs.leave_last_loader()

    def _close_loaders(self, loaders: range) -> None:
        """All but the first gave this rank no batch. They may have given another rank some."""
        numbered = self._numbers_its_loaders()
        self.trainer.strategy.steps_alone = False  # type: ignore[attr-defined]
        for loader in loaders if self.trainer.world_size > 1 else loaders[:1]:
            if self.loaders is not None and 0 in self.loaders.common:
                match_collected(self.trainer, ranks.gather(self.trainer, describe_collected(self.trainer)))
            self._outputs.append(self.facade.logs.leave_loader(loader if numbered else None))

    def _close_pass(self, closing: dict[str, Any] | None) -> None:
        logs, word = self.facade.logs, self._word
        epoch_end = Event(self.trainer, f"on_{word}_epoch_end", "all but savers", "module", "savers")
        end = Event(self.trainer, f"on_{word}_end", "all but savers", "module", "strategy", "savers")
        if closing is not None:
            # A bar has nothing to close in this process.
            end.where(lambda owner: not only_displays(owner))
            (end if closing["hook"] == end.name else epoch_end).only(closing["untold"])
        self.averages_swapped_in = False
        if closing is None or closing["hook"] != end.name:
            self.event = epoch_end
            epoch_end()
            logs.on_epoch_end()
            overall = logs.update_eval_epoch_metrics()
            logs.log_eval_end_metrics({**ChainMap(*self._outputs), **overall})
            for outputs in self._outputs:
                outputs.update(overall)
        self.event = end
        end()
        self.event = None
        logs.reset_results()

    def _numbers_its_loaders(self) -> bool:
        loaders = self.facade.loaders
        return loaders is not None and mode_of(loaders) == "sequential" and len(loaders.flattened) > 1

    def _check_signatures(self) -> None:
        module, word, numbered = self.trainer.lightning_module, self._word, self._numbers_its_loaders()
        signature = StepSignature(module, f"{word}_step")
        signature.warn_if_experimental()
        verify_dataloader_idx((f"{word}_step",), numbered and not signature.takes_iterator, self.facade.stage, module)
        verify_dataloader_idx((f"on_{word}_batch_start", f"on_{word}_batch_end"), numbered, self.facade.stage, module)
