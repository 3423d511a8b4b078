"""The hooks of training. Those of a batch are resolved once for many batches."""

from functools import partial

from restrike.compat.callbacks import ModelCheckpoint, save_if_stepped_over
from restrike.compat.fit_loop import FitFacade
from restrike.compat.lightning import WarningCache, pl
from restrike.loops.bars import ThrottledBar
from restrike.loops.hooks import Event, Listener, is_profiled, profile
from restrike.loops.optimization import AutomaticOptimization, PluginOptimization, optimize_manually, taken_over_by
from restrike.loops.schedulers import Schedulers
from restrike.loops.steps import StepSignature, batch_transfer


def train_start(trainer: pl.Trainer) -> Event:
    return Event(trainer, "on_train_start", "callbacks", "module", "strategy")


def epoch_start(trainer: pl.Trainer) -> Event:
    return Event(trainer, "on_train_epoch_start")


class TrainingHooks:
    def __init__(self, facade: FitFacade, warnings: WarningCache) -> None:
        trainer = facade.trainer
        self.signature = StepSignature(trainer.lightning_module, "training_step")
        self.transfer = batch_transfer(trainer)
        self.schedulers = Schedulers(facade)
        self.batch_start = Event(trainer, "on_train_batch_start", "callbacks", "module", "strategy")
        self.batch_end = Event(trainer, "on_train_batch_end", "non-savers", "module", "savers")
        self.bar = ThrottledBar(self.batch_end)
        self.has_other_ranks = trainer.world_size > 1
        self._profiled = partial(profile, trainer, "run_training_batch") if is_profiled(trainer) else None
        self._automatic = AutomaticOptimization(facade, warnings)
        self._manual = partial(optimize_manually, facade, Event(trainer, "training_step", "strategy"))
        self._module = trainer.lightning_module
        self._by_plugin = None
        if plugin := taken_over_by(trainer):
            self._by_plugin = PluginOptimization(facade, plugin).run
            self.batch_end.listeners = [
                _with_multiple_updates(facade, listener) for listener in self.batch_end.listeners
            ]

    def optimize(self, arguments: tuple[object, ...], batch_idx: int) -> object:
        optimization = self._by_plugin or (self._automatic.run if self._module.automatic_optimization else self._manual)
        if self._profiled is None:
            return optimization(arguments, batch_idx)
        with self._profiled():
            return optimization(arguments, batch_idx)

    def skip(self, batch_idx: int) -> None:
        """In place of `optimize`, for a batch that is None."""
        if self._by_plugin is None and self._module.automatic_optimization:
            self._automatic.skip(batch_idx)


def _with_multiple_updates(facade: FitFacade, listener: Listener) -> Listener:
    """Makes a ModelCheckpoint also save when a batch of several updates steps over its interval."""
    if not isinstance(callback := listener.owner, ModelCheckpoint):
        return listener

    def call_and_save(*args: object) -> None:
        listener.call(*args)
        save_if_stepped_over(facade.trainer, callback, facade.steps_in_batch)

    return Listener(callback, call_and_save)
