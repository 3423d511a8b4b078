"""When validation runs during `fit`."""

import math

from restrike.compat.fit_loop import FitFacade
from restrike.compat.lightning import MisconfigurationException


def set_validation_interval(facade: FitFacade) -> None:
    """Turn `val_check_interval` into `val_check_batch`, now that the epoch's batches are counted."""
    trainer, batches = facade.trainer, facade.max_batches
    if facade.seconds_between_validations is not None:
        trainer.val_check_batch = None
        facade.seconds_since_validation = 0.0
    elif isinstance(interval := trainer.val_check_interval, int):
        trainer.val_check_batch = interval
        if interval > batches and trainer.check_val_every_n_epoch is not None and trainer.limit_val_batches > 0:
            raise ValueError(
                f"`val_check_interval` ({interval}) must be less than or equal to the number of the training batches "
                f"({batches}). If you want to disable validation set `limit_val_batches` to 0.0 instead. If you want "
                "to validate based on the total training batches, set `check_val_every_n_epoch=None`."
            )
    elif not math.isinf(batches):
        trainer.val_check_batch = max(1, int(batches * interval))
    elif interval == 1.0:
        trainer.val_check_batch = math.inf
    else:
        raise MisconfigurationException(
            "When using an IterableDataset for `train_dataloader`, `Trainer(val_check_interval)` must be time based, "
            "`1.0` or an int. An int k specifies checking validation every k training batches."
        )


def validation_is_due(facade: FitFacade, step_takes_iterator: bool) -> bool:
    trainer = facade.trainer
    every = trainer.val_check_batch
    if (step_takes_iterator or every == math.inf) and trainer.is_last_batch:
        due = True
    elif every is None:
        assert facade.seconds_between_validations is not None
        due = facade.validates_this_epoch and trainer.strategy.broadcast(
            facade.seconds_since_validation >= facade.seconds_between_validations
        )
    else:
        batch_idx = facade.total_batch_idx if trainer.check_val_every_n_epoch is None else facade.batch_idx
        due = every != 0 and (batch_idx + 1) % every == 0  # 0 is allowed where there is no validation
    return due and facade.validates_this_epoch
