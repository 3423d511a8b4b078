"""One run of the user's code. It loads no Lightning, because that code's imports choose the namespace."""

import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NoReturn

from restrike.testing.guard import Guard
from restrike.testing.records import Job, Record

# The trackers' own switches, for code that starts a run without going through the Trainer's loggers.
_OFFLINE = {"WANDB_MODE": "disabled", "NEPTUNE_MODE": "debug", "COMET_START_ONLINE": "0", "CLEARML_OFFLINE_MODE": "1"}
_NO_SLURM = {"SLURM_JOB_NAME": "bash"}  # to Lightning an interactive job, which it neither joins nor requeues
_STOCK_TRAINERS = ("pytorch_lightning.trainer.trainer", "lightning.pytorch.trainer.trainer")

_under_way: list["Run"] = []


class RunIsOver(BaseException):
    """Not an `Exception`, so that the user's handlers let it pass."""


def run_under_way() -> "Run | None":
    return _under_way[-1] if _under_way else None


@dataclass(kw_only=True)
class Run:
    job: Job
    ranks: int = 1
    leave: Callable[[Record], None] = lambda record: None  # a script's process ends here, and runs no `finally`
    earlier_modules: list[Any] = field(default_factory=list)
    record: Record = field(default_factory=Record)

    @property
    def guard(self) -> Guard:
        return Guard(self.job.folder, refuse=self.end)

    def perform(self, train: Callable[[], object]) -> Record:
        """Call `train` up to the end of its first `fit`. Leaves the environment and the generators as they were."""
        from restrike.data.sources import random_state

        environment, tracer = dict(os.environ), sys.gettrace()
        os.environ.update(_OFFLINE, **_NO_SLURM, MLFLOW_TRACKING_URI=(self.job.outputs / "mlruns").as_uri())
        _under_way.append(self)
        try:
            with random_state.Stream.seeded(self.job.seed + int(os.environ.get("LOCAL_RANK", 0))):
                if self.job.saves:  # the first run; the later ones take the same path
                    sys.settrace(self._watch)
                train()
            self.record.error = "It ended without calling `fit` on a restrike.Trainer. The check needs that call."
        except RunIsOver:
            pass
        except SystemExit as stop:
            if self.record.random_state_at_fit:  # a signal has stopped `fit`, and so it stops the check
                raise
            self.record.error, self.record.exited = f"It called exit({stop.code!r}) before `fit`.", True
        except Exception as error:
            self.record.error = explain(error)
        finally:
            sys.settrace(tracer)
            _under_way.pop()
            os.environ.clear()
            os.environ.update(environment)
        self.leave(self.record)
        return self.record

    def end(self, error: str | None = None) -> NoReturn:
        self.record.error = self.record.error or error
        self.leave(self.record)
        raise RunIsOver

    def _watch(self, frame: FrameType, event: str, argument: Any) -> None:
        """For the two calls that know nothing of the check, and would write over the user's real files."""
        name = frame.f_code.co_name
        if name == "fit" and frame.f_globals.get("__name__") in _STOCK_TRAINERS:
            if not self.record.random_state_at_fit and not hasattr(frame.f_locals["self"], "is_resuming"):
                self.end("It calls `fit` on Lightning's own Trainer. Use `from restrike import Trainer`.")
        elif name == "save" and frame.f_globals.get("__name__") == "torch.serialization":
            file = frame.f_locals["f"]
            if isinstance(file, str | os.PathLike):
                self.guard.before_change(file)


def explain(error: BaseException) -> str:
    """The error and its innermost frames."""
    return "".join(traceback.format_exception(error, limit=-4, chain=False)).rstrip()
