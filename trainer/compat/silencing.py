"""Keeps Lightning's own loggers from their folders and services, for code that uses one before or beside a Trainer.

It imports no Lightning, since it is given the loggers of whichever namespace the user's code imports.
"""

import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from types import ModuleType
from typing import Any, Protocol
from unittest.mock import patch

LOGGER_MODULES = ("pytorch_lightning.loggers", "lightning.pytorch.loggers")


class _WandbLogger(Protocol):
    _id: str | None
    _wandb_init: dict[str, Any]


class Anything:
    """Takes any call, attribute or item, and does nothing."""

    def __call__(self, *arguments: object, **options: object) -> "Anything":
        return self

    def __getattr__(self, name: str) -> "Anything":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __iter__(self) -> Iterator[object]:
        return iter(())

    def __exit__(self, *error: object) -> None:
        pass

    __enter__ = __getitem__ = __setitem__ = __call__


@contextmanager
def silenced(loggers: ModuleType, *, next_version: int) -> Iterator[None]:
    """No logger object is changed, so one that outlives the block works as before."""
    run_id, nothing = uuid.uuid4().hex, Anything()
    numbered = {"version": lambda logger: next_version if logger._version is None else logger._version}
    getters = {
        loggers.CSVLogger: numbered,
        loggers.TensorBoardLogger: numbered,
        loggers.MLFlowLogger: {"run_id": lambda logger: logger._run_id or run_id, "experiment_id": lambda _: "0"},
        loggers.WandbLogger: {"experiment": _wandb_run, "version": _wandb_id},
    }
    with ExitStack() as stack:
        for kind, own in getters.items():
            for name, getter in {"experiment": lambda _: nothing, **own}.items():
                stack.enter_context(patch.object(kind, name, property(getter)))
        build = loggers.MLFlowLogger.__init__

        @wraps(build)
        def build_without_client(*arguments: object, **options: object) -> None:
            with patch("mlflow.tracking.MlflowClient", nothing):  # it would create or upgrade the store
                build(*arguments, **options)

        stack.enter_context(patch.object(loggers.MLFlowLogger, "__init__", build_without_client))
        yield


@contextmanager
def wandb_disabled(wandb: ModuleType) -> Iterator[None]:
    """WANDB_MODE is not enough: `mode=` overrides it, and so does a WandbLogger with offline=True."""
    start = wandb.init

    @wraps(start)
    def init(*arguments: object, **options: object) -> object:
        if options.get("id"):  # a disabled run keeps no record of whether its id was given
            os.environ["WANDB_RUN_ID"] = str(options["id"])
        return start(*arguments, **{**options, "mode": "disabled"})

    with patch.dict(os.environ), patch.object(wandb, "init", init):
        try:
            yield
        finally:
            if wandb.run and wandb.run.disabled:  # or the next logger in this process would join it
                wandb.finish()
                wandb.teardown()


def _wandb_run(logger: _WandbLogger) -> object:
    import wandb

    run = wandb.run or wandb.init(**logger._wandb_init)
    return run if run.disabled else Anything()


def _wandb_id(logger: _WandbLogger) -> str | None:
    import wandb

    return logger._id or (wandb.run.id if wandb.run else None)
