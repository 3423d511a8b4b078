"""Calls the user's code for one run, and ends the run before that code changes a real checkpoint or log.

It loads no Lightning, because that code's imports choose the namespace.
"""

import hashlib
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from types import FrameType
from typing import Any
from unittest.mock import patch

from restrike.compat.silencing import LOGGER_MODULES, silenced, wandb_disabled
from restrike.imports import on_import
from restrike.interceptor import Interceptor, intercepting
from restrike.testing.run import Job, Record, Run, RunIsOver, explain

# Turns experiment trackers off, for code that starts one without going through the Trainer's loggers.
_OFFLINE = {"WANDB_MODE": "disabled", "NEPTUNE_MODE": "debug", "COMET_START_ONLINE": "0", "CLEARML_OFFLINE_MODE": "1"}
_NO_SLURM = {"SLURM_JOB_NAME": "bash"}  # Lightning takes this for an interactive job, and neither joins nor requeues it
_STOCK_TRAINERS = ("pytorch_lightning.trainer.trainer", "lightning.pytorch.trainer.trainer")
_PROTECTED = re.compile(r"\.(ckpt|pt|pth|pth\.tar|safetensors|log)$|^metrics\.csv$|^hparams\.yaml$|\.tfevents\.")
_ZONE, _ZONE_SECONDS = "23:29", (23 * 60 + 29) * 60  # this far east or west of UTC, the date is not the local one
_WRITING = os.O_WRONLY | os.O_RDWR


def perform(run: Run, train: Callable[[], object]) -> Record:
    """Call `train` up to the end of its first `fit`. Leaves the environment and the generators as they were."""
    from restrike.data.sources import random_state

    job, record, tracer = run.job, run.record, sys.gettrace()
    try:
        seed = job.seed + int(os.environ.get("LOCAL_RANK", 0))
        with _isolated(job), intercepting(cache(partial(_interceptor, run))), random_state.Stream.seeded(seed):
            if job.saves:  # only a run that saves is traced, since those that follow it make the same calls
                sys.settrace(partial(_trace, run))
            train()
        record.error = "It ended without calling `fit` on a restrike.Trainer. The check needs that call."
    except RunIsOver:
        pass
    except SystemExit as stop:
        if record.random_state_at_fit:  # a signal has stopped `fit`, and so it stops the check
            raise
        record.error, record.exited = f"It called exit({stop.code!r}) before `fit`.", True
    except Exception as error:
        record.error = explain(error)
    finally:
        sys.settrace(tracer)
    run.leave(record)
    return record


@contextmanager
def _isolated(job: Job) -> Iterator[None]:
    variables = {**_OFFLINE, **_NO_SLURM, "MLFLOW_TRACKING_URI": (job.outputs / "mlruns").as_uri()}
    with ExitStack() as stack:
        if job.searches and hasattr(time, "tzset"):  # a restart may come on another day; Windows cannot pretend so
            stack.callback(time.tzset)
            is_tomorrow = time.gmtime(time.time() + _ZONE_SECONDS)[:3] > time.localtime()[:3]
            stack.enter_context(patch.dict(os.environ, TZ=f"FAR{'-' if is_tomorrow else '+'}{_ZONE}"))
            time.tzset()
        stack.enter_context(patch.dict(os.environ, variables))
        silence = partial(silenced, next_version=int(job.searches))  # the stopped run has taken version 0
        stack.enter_context(on_import(LOGGER_MODULES, lambda module: stack.enter_context(silence(module))))
        stack.enter_context(on_import(["wandb"], lambda module: stack.enter_context(wandb_disabled(module))))
        yield


def _interceptor(run: Run) -> Interceptor:
    from restrike.testing.short_fit import ShortFit

    return ShortFit(run)


def _trace(run: Run, frame: FrameType, event: str, argument: object) -> None:
    """Stops Lightning's own `Trainer.fit` and `torch.save` before they overwrite the user's real files."""
    name = frame.f_code.co_name
    if name == "fit" and frame.f_globals.get("__name__") in _STOCK_TRAINERS:
        if not run.record.random_state_at_fit and not hasattr(frame.f_locals["self"], "is_resuming"):
            run.end("It calls `fit` on Lightning's own Trainer. Use restrike.Trainer, or call restrike.install().")
    elif name == "save" and frame.f_globals.get("__name__") == "torch.serialization":
        file = frame.f_locals["f"]
        if isinstance(file, str | os.PathLike):
            _before_change(run, file)


def audit(run: Run, event: str, arguments: tuple[Any, ...]) -> None:
    """For `sys.addaudithook`, which does not see the files that native code opens."""
    if event in ("open", "os.remove", "os.rename", "os.truncate", "shutil.rmtree"):
        for path in _changed_by(event, arguments):
            if _PROTECTED.search(os.path.basename(os.path.realpath(path))):
                _before_change(run, path)


def _before_change(run: Run, name: str | os.PathLike[str]) -> None:
    path = os.path.realpath(name)
    if Path(path).is_relative_to(run.job.folder):
        return
    # A marker file, so that a later run may replace a file that an earlier run of the check created.
    made_by_the_check = run.job.folder / f"made-{hashlib.sha256(os.fsencode(path)).hexdigest()}"
    if not os.path.exists(path):
        made_by_the_check.touch()
    elif os.path.isfile(path) and not made_by_the_check.exists():
        run.end(
            f"Its own code was about to overwrite or delete {path}, and was stopped. Move that file, or give the run "
            "another output folder for the check."
        )


def _changed_by(event: str, arguments: tuple[Any, ...]) -> Iterator[str]:
    if event == "open":
        adds_to_a_log = arguments[2] & os.O_APPEND and str(arguments[0]).endswith(".log")
        if adds_to_a_log or not arguments[2] & _WRITING:
            return
    for path in arguments[: 2 if event == "os.rename" else 1]:
        if not isinstance(path, int):
            yield os.fsdecode(path)
            if event in ("shutil.rmtree", "os.rename"):
                yield from (os.path.join(root, name) for root, _, names in os.walk(os.fsdecode(path)) for name in names)
