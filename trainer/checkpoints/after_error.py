"""A save after an error has ended a run of several ranks. It lacks their state, so it must replace no better file."""

import contextlib
import logging
import os
from collections.abc import Callable

from restrike.checkpoints import discovery
from restrike.checkpoints.store import DamagedCheckpointError
from restrike.compat.failures import RanksGoneError, without_other_ranks
from restrike.compat.lightning import SpawnLauncher, pl
from restrike.compat.signals import SignalConnector

_log = logging.getLogger(__name__)


def is_after_error(trainer: pl.Trainer) -> bool:
    return trainer.world_size > 1 and trainer.interrupted and not _signals(trainer).has_stopped


def save_after_error(trainer: pl.Trainer, save: Callable[[str], None], path: str) -> None:
    strategy = trainer.strategy
    if isinstance(strategy.launcher, SpawnLauncher):
        _log.warning("%s is not saved: the ranks have ended, and this process has only the untrained module.", path)
    elif not _signals(trainer).is_alone:
        save(strategy.broadcast(_free_path(trainer, path) if trainer.is_global_zero else path))
    elif trainer.is_global_zero:
        with contextlib.suppress(RanksGoneError), without_other_ranks(trainer):
            if type(strategy).save_checkpoint is pl.strategies.Strategy.save_checkpoint:  # or each rank writes a part
                return save(_free_path(trainer, path))
        _log.warning("%s is not saved: that needs all ranks, and not all have had this error.", path)


def _free_path(trainer: pl.Trainer, path: str) -> str:
    store = discovery.store_of(trainer)
    with contextlib.suppress(DamagedCheckpointError):
        if store.holds(path) and not discovery.read_candidate(store, path).after_error:
            beside = "-after-error".join(os.path.splitext(path))
            _log.warning("%s is kept, and what can be saved after this error goes to %s.", path, beside)
            return beside
    return path


def _signals(trainer: pl.Trainer) -> SignalConnector:
    return trainer.fit_loop.signals  # type: ignore[attr-defined]
