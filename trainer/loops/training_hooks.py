"""Everything that a training batch calls, resolved once."""

from collections.abc import Callable
from functools import partial
from typing import Any

from restrike.compat.callbacks import ModelCheckpoint, save_if_stepped_over
from restrike.compat.fit_loop import FitFacade
from restrike.compat.lightning import WarningCache
from restrike.loops.bars import PacedBar
from restrike.loops.hooks import Event, Listener, is_profiled, profile
from restrike.loops.optimization import AutomaticOptimization, ManualOptimization, PluginOptimization, taken_over_by
from restrike.loops.schedulers import Schedulers
from restrike.loops.steps import StepSignature, batch_transfer


class TrainingHooks:
    def __init__(self, facade: FitFacade, warnings: WarningCache) -> None:
        trainer = facade.trainer
        self.signature = StepSignature(trainer.lightning_module, "training_step")
        self.transfer = batch_transfer(trainer)
        self.schedulers = Schedulers(facade)
        self.batch_start = Event(trainer, "on_train_batch_start", "callbacks", "module", "strategy")
        self.batch_end = Event(trainer, "on_train_batch_end", "all but savers", "module", "savers")
        self.bar = PacedBar(self.batch_end)
        self.has_other_ranks = trainer.world_size > 1
        self._profiled = partial(profile, trainer, "run_training_batch") if is_profiled(trainer) else None
        self._automatic = AutomaticOptimization(facade, warnings)
        self._manual = ManualOptimization(facade)
        self._module = trainer.lightning_module
        self._by_plugin = None
        if plugin := taken_over_by(trainer):
            self._by_plugin = PluginOptimization(facade, plugin)
            self.batch_end.listeners = [_minding_jumps(facade, listener) for listener in self.batch_end.listeners]

    def optimize(self, arguments: tuple[Any, ...], batch_idx: int) -> Any:
        optimization = self._by_plugin or (self._automatic if self._module.automatic_optimization else self._manual)
        if self._profiled is None:
            return optimization(arguments, batch_idx)
        with self._profiled():
            return optimization(arguments, batch_idx)

    def skip(self, batch_idx: int) -> None:
        """In place of `optimize`, for a batch that is None."""
        if self._by_plugin is None and self._module.automatic_optimization:
            self._automatic.skip(batch_idx)


def _minding_jumps(facade: FitFacade, listener: Listener) -> Listener:
    if not isinstance(listener.owner, ModelCheckpoint):
        return listener
    return Listener(listener.owner, partial(_save_also_after_jump, facade, listener.owner, listener.call))


def _save_also_after_jump(facade: FitFacade, callback: ModelCheckpoint, hook: Callable[..., Any], *args: Any) -> None:
    hook(*args)
    save_if_stepped_over(facade.trainer, callback, facade.steps_in_batch)
