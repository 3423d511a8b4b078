"""What the facades of all four loops have in common."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Protocol

from restrike.compat import lightning
from restrike.compat.compiler import logging_outside_graphs
from restrike.compat.lightning import CombinedLoader, RunningStage, TrainerFn, pl
from restrike.compat.logger_connector import LoggerConnector
from restrike.compat.signals import SignalConnector


class Loop(Protocol):
    """One of our loops, as its facade calls it."""

    def run(self) -> object: ...

    def set_up_data(self) -> None: ...

    def start_pass(self) -> None:
        """For Lightning's `reset`."""

    def close(self) -> None: ...


class LoopFacade:
    trainer: pl.Trainer
    loop: Loop
    stage: RunningStage
    trainer_fn: TrainerFn
    batch_progress: Any  # its counters are of another type in each loop
    _data_source: lightning.DataSource
    _combined_loader: CombinedLoader | None

    def run(self) -> Any:
        with logging_outside_graphs(self.trainer.lightning_module):
            return self.loop.run()

    def setup_data(self) -> None:
        self.loop.set_up_data()

    def reset(self) -> None:
        self.loop.start_pass()

    @property
    def data_source(self) -> lightning.DataSource:
        return self._data_source

    @property
    def loaders(self) -> CombinedLoader | None:
        """None when they are to be set up again: each entry point and the Tuner clear them."""
        return self._combined_loader

    @loaders.setter
    def loaders(self, loaders: CombinedLoader) -> None:
        self._combined_loader = loaders

    @cached_property
    def logs(self) -> LoggerConnector:
        return self.trainer._logger_connector  # type: ignore[return-value]

    @cached_property
    def signals(self) -> SignalConnector:
        return self.trainer._signal_connector  # type: ignore[return-value]

    @contextmanager
    def as_in_epoch(self, epoch: int) -> Iterator[None]:
        counter = self.trainer.fit_loop.epoch_progress.current
        actual, counter.completed = counter.completed, epoch
        try:
            yield
        finally:
            counter.completed = actual

    def load_stock_loader_states(self) -> None:
        """From a checkpoint of stock Lightning, which holds them only for training."""

    def set_sampler_epochs(self) -> None:
        assert self.loaders is not None
        for loader in self.loaders.flattened:
            lightning.set_sampler_epoch(loader, self.trainer.current_epoch)

    def batch_ready(self) -> None:
        self.batch_progress.increment_ready()

    def batch_started(self) -> None:
        self.batch_progress.increment_started()

    def batch_processed(self) -> None:
        self.batch_progress.increment_processed()

    def batch_completed(self) -> None:
        self.batch_progress.increment_completed()

    def mark_last_batch(self, is_last: bool) -> None:
        self.batch_progress.is_last_batch = is_last
