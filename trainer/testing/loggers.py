"""The logger that a Trainer gets under the check, in place of each of the user's."""

import inspect
import os

from restrike.compat.lightning import pl
from restrike.compat.loggers import FileLogger
from restrike.compat.silencing import Anything
from restrike.compat.trackers import tracker_of
from restrike.data.sources import random_state
from restrike.testing.run import Job


class SilentLogger(pl.loggers.logger.DummyLogger):
    """Takes any call and does nothing. It names the folder that the real one would, but in the scratch folder."""

    def __init__(self, real: pl.loggers.Logger, job: Job) -> None:
        super().__init__()
        self.unknown_kind: str | None = None  # the real one's class, if its folder could not be learnt
        self._job, self._starts_wandb = job, real if isinstance(real, pl.loggers.WandbLogger) else None
        try:
            self._folder, self._name, self._version = _address(real)
        except LookupError:
            self._folder, self._name, self._version, self.unknown_kind = None, "", "", type(real).__name__

    @classmethod
    def replacing(cls, logger: pl.loggers.Logger, job: Job) -> "SilentLogger":
        return logger if isinstance(logger, cls) else cls(logger, job)

    def start(self) -> None:
        """Does what the user's hooks may count on: the folder is there, and `wandb.log` finds a run."""
        os.makedirs(self.log_dir, exist_ok=True)
        if self._starts_wandb is not None:
            self._starts_wandb.experiment  # noqa: B018

    @property
    def experiment(self) -> Anything:  # type: ignore[override]
        return Anything()

    @property
    def name(self) -> str:
        return os.path.relpath(self.root_dir, self.save_dir)

    @property
    def version(self) -> int | str:  # type: ignore[override]
        return os.path.relpath(self.log_dir, self.root_dir) if isinstance(self._version, str) else self._version

    @property
    def save_dir(self) -> str:
        return self._redirected()

    @property
    def root_dir(self) -> str:
        return self._redirected(self._name)

    @property
    def log_dir(self) -> str:
        version = self._version
        return self._redirected(self._name, version if isinstance(version, str) else f"version_{version}")

    def _redirected(self, *parts: str) -> str:
        """As a whole, since a name or a version may be a path that leads out of `save_dir`."""
        return self._job.redirected(os.path.join(self._folder or os.getcwd(), *parts))


def _address(logger: pl.loggers.Logger) -> tuple[str | None, str, int | str]:
    """Its `save_dir`, `name` and `version`, as far as they decide where "auto" looks."""
    if isinstance(logger, FileLogger):
        return logger.save_dir, str(logger.name), logger.version
    if tracker := tracker_of(logger):  # "auto" finds an earlier run by the id that it was given, or else by its names
        known_by = str(tracker.id if tracker.is_chosen else sorted(tracker.label.items()))
        return logger.save_dir, tracker.kind, f"run-{random_state.mix(known_by):x}"
    folder, name, version = (_stored(logger, name) for name in ("save_dir", "name", "version"))
    version = version if isinstance(version, int | str) else f"version_{version}"
    return str(folder) if folder else None, str(name), version


def _stored(logger: pl.loggers.Logger, name: str) -> int | str | None:
    """Raises LookupError for a property that does more than read attributes, as it may start a run at a service."""
    getter = getattr(inspect.getattr_static(logger, name), "fget", None)
    if getter and not set(getter.__code__.co_names) <= set(vars(logger)):
        raise LookupError(name)
    return getattr(logger, name)
