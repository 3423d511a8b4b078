"""Refuses values of the Trainer's flags that Lightning takes, and later fails on or trains wrongly with."""

import math
from collections.abc import Mapping
from datetime import timedelta

from restrike.compat.lightning import MisconfigurationException, pl
from restrike.interceptor import Flags

_NUMBERS = (
    *("max_epochs", "min_epochs", "max_steps", "min_steps", "num_sanity_val_steps", "log_every_n_steps"),
    *("limit_train_batches", "limit_val_batches", "limit_test_batches", "limit_predict_batches", "overfit_batches"),
    "accumulate_grad_batches",
)


def check_types(flags: Flags) -> None:
    for name in _NUMBERS:
        if isinstance(value := flags.get(name), str | list | tuple | Mapping):
            raise TypeError(f"{name}={value!r} is a {type(value).__name__}. Pass a number.")
    limit, interval = flags.get("max_time"), flags.get("val_check_interval")
    if limit is not None:
        _check_duration("max_time", limit)
    if isinstance(interval, dict):
        _check_duration("val_check_interval", interval)


def check_before_fit(trainer: pl.Trainer) -> None:
    """Not in the constructor: the values may be assigned later, and only `fit` reads them."""
    count, limit = trainer.accumulate_grad_batches, trainer.gradient_clip_val
    if count is None or not count >= 1 or count % 1:
        raise MisconfigurationException(
            f"accumulate_grad_batches={count!r} is out of range. Pass an integer of at least 1; 1 turns it off."
        )
    if limit is not None and math.isnan(limit):
        raise MisconfigurationException("gradient_clip_val=nan is no limit. Pass a number, or None for no clipping.")


def check_validation_intervals(trainer: pl.Trainer) -> None:
    """Once the data is attached: with no validation, 0 does no harm."""
    for name in ("val_check_interval", "check_val_every_n_epoch"):
        value = getattr(trainer, name, None)
        if isinstance(value, int) and value == 0 and trainer.enable_validation:
            raise MisconfigurationException(
                f"{name}=0 is out of range. Pass an integer of at least 1, or for no validation, limit_val_batches=0."
            )


def _check_duration(name: str, value: object) -> None:
    try:
        if not isinstance(value, str | timedelta):
            timedelta(**value)  # type: ignore[arg-type]
    except (TypeError, OverflowError):
        raise TypeError(
            f'{name}={value!r} is no duration. Pass "DD:HH:MM:SS", a timedelta, or its arguments, as in {{"hours": 2}}.'
        ) from None
