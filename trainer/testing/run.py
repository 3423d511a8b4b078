"""The state of one run of the user's code, and the way to end it early."""

import traceback
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NoReturn

from restrike.testing.guard import Guard
from restrike.testing.records import Job, Record


class RunIsOver(BaseException):
    """Not an `Exception`, so that the user's handlers let it pass."""


@dataclass(kw_only=True)
class Run:
    job: Job
    ranks: int = 1
    leave: Callable[[Record], None] = lambda record: None  # a script's process ends here, and runs no `finally`
    earlier_modules: list[weakref.ref[object]] = field(default_factory=list)
    record: Record = field(default_factory=Record)

    @property
    def guard(self) -> Guard:
        return Guard(self.job.folder, refuse=self.end)

    def end(self, error: str | None = None) -> NoReturn:
        self.record.error = self.record.error or error
        self.leave(self.record)
        raise RunIsOver


def explain(error: BaseException) -> str:
    """The error and its innermost frames."""
    return "".join(traceback.format_exception(error, limit=-4, chain=False)).rstrip()
