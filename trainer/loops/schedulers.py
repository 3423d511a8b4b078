"""Steps the learning-rate schedulers under automatic optimization."""

from typing import Literal

import torch

from restrike.compat.fit_loop import FitFacade
from restrike.compat.lightning import MisconfigurationException, pl, rank_zero_warn
from restrike.loops.hooks import Event


class Schedulers:
    def __init__(self, facade: FitFacade) -> None:
        self._facade = facade
        self._trainer, self._strategy = facade.trainer, facade.trainer.strategy
        self._step = Event(facade.trainer, "lr_scheduler_step", "module")

    def after_batch(self, *, plateau: bool) -> None:
        """Those that need no metric take their epoch's step here too, after its last batch."""
        if self._strategy.lr_scheduler_configs:
            updates = self._facade.steps_in_batch
            for update in range(updates):
                self._advance("step", self._facade.batch_idx * updates + update + 1, plateau)
            if not plateau and self._facade.is_exhausted:
                self.after_epoch(plateau=False)

    def after_epoch(self, *, plateau: bool) -> None:
        self._advance("epoch", self._trainer.current_epoch + 1, plateau)

    def _advance(self, interval: Literal["step", "epoch"], count: int, plateau: bool) -> None:
        if not self._trainer.lightning_module.automatic_optimization:
            return
        for config in self._trainer.lr_scheduler_configs:
            if config.interval != interval or config.reduce_on_plateau != plateau or count % config.frequency:
                continue
            monitored = self._monitored_value(config) if plateau else None
            if not plateau or monitored is not None:
                self._step(config.scheduler, monitored)
                self._facade.count_scheduler_step()

    def _monitored_value(self, config: pl.utilities.types.LRSchedulerConfig) -> torch.Tensor | None:
        metrics = self._trainer.callback_metrics
        if (value := metrics.get(str(config.monitor))) is not None:
            return value
        missing = f"ReduceLROnPlateau conditioned on metric {config.monitor} which is not available"
        if config.strict:
            raise MisconfigurationException(
                f"{missing}. Available metrics are: {list(metrics)}. Condition can be set using `monitor` key in lr "
                "scheduler dict"
            )
        rank_zero_warn(
            f"{missing} but strict is set to `False`. Skipping learning rate update.", category=RuntimeWarning
        )
        return None
