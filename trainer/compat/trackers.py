"""The private parts of the W&B and MLflow loggers and libraries: which run they open, and what it holds."""

import os
import random
import time
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar

from restrike.compat.lightning import SpawnLauncher, pl
from restrike.compat.repeated_logs import MlflowBatches, WandbRows

if TYPE_CHECKING:
    from mlflow.entities import Run

_IMPORTED = time.time()


class Tracker(ABC):
    """A logger's run at a tracking service. It is made when a Trainer first meets the logger, and starts nothing."""

    kind: ClassVar[str]
    obstacle: ClassVar[str]  # why `continue_run` may fail
    label: dict[str, str]  # what the user has called the run, which tells it from other experiments' runs
    is_chosen: bool  # whether the user gave its id

    @property
    @abstractmethod
    def id(self) -> str | None:
        """None until the run is started, chosen or continued."""

    @abstractmethod
    def folder_name(self) -> str | None:
        """The logger's `name`, or None if it has none yet."""

    def has_run(self, run_id: str) -> bool:
        return True

    @abstractmethod
    def continue_run(self, run_id: str) -> bool:
        """Returns whether it could."""

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def begin_fit(self, *, may_repeat: bool) -> None:
        """With `may_repeat`, leave out from now on each value that the run already has at the same step."""


class WandbTracker(Tracker):
    kind = "wandb"
    obstacle = (
        'A new run was started before `fit`, or asked for with resume="never". To keep one run, give it an `id` that '
        "stays the same, or leave `wandb.init` to the logger and use it no earlier than in the module's `setup`"
    )

    def __init__(self, logger: pl.loggers.WandbLogger) -> None:
        import wandb

        self._logger = logger
        label = {
            "project": logger.name,
            "entity": self._given("entity", "entity", "WANDB_ENTITY"),
            "name": self._given("name", "run_name", "WANDB_NAME"),
            "group": self._given("group", "run_group", "WANDB_RUN_GROUP"),
            "job_type": self._given("job_type", "run_job_type", "WANDB_JOB_TYPE"),
        }
        options = logger._wandb_init
        picks_run = options.get("resume") in ("auto", "must", True) or options.get("resume_from")
        self.is_chosen = bool(picks_run or self._given("id", "run_id", "WANDB_RUN_ID"))
        if run := logger._experiment or wandb.run:
            if run.disabled:
                is_named = not str(run.name).startswith("dummy")
            else:
                given = run._telemetry_obj.feature  # the only record of what `wandb.init` did not make up
                is_named = given.set_init_name
                self.is_chosen |= given.set_init_id
            label |= {"project": run.project or label["project"], "group": run.group, "job_type": run.job_type}
            label["name"] = label["name"] or (run.name if is_named else None)
        self.label = {key: str(value) for key, value in label.items() if value}

    def _given(self, option: str, setting: str, variable: str) -> str | None:
        options = self._logger._wandb_init
        settings = options.get("settings")
        value = settings.get(setting) if isinstance(settings, dict) else getattr(settings, setting, None)
        return options.get(option) or value or os.environ.get(variable)

    @property
    def id(self) -> str | None:
        import wandb

        return wandb.run.id if wandb.run and not self._logger._experiment else self._logger.version

    def folder_name(self) -> str:
        return str(self._logger.name)

    def continue_run(self, run_id: str) -> bool:
        """A run that is open stays, since its owner may hold it: after `finish`, each use of it is an error."""
        import wandb

        if (run := self._logger._experiment or wandb.run) and run.disabled:
            return True  # it records nothing
        if self.id is not None or self._logger._wandb_init.get("resume") == "never":
            return False
        self._logger._id = run_id
        self._logger._wandb_init.update(id=run_id, resume="allow", fork_from=None)
        return True

    def start(self) -> None:
        self._logger.experiment  # noqa: B018

    def begin_fit(self, *, may_repeat: bool) -> None:
        if isinstance(vars(self._logger).get("log_metrics"), WandbRows | None):  # or the user has replaced it
            rows = vars(self._logger)["log_metrics"] = WandbRows(self._logger)
            if may_repeat:
                rows.recall()


class MlflowTracker(Tracker):
    kind = "mlflow"
    obstacle = "It has been deleted, or is not in this store and experiment"

    def __init__(self, logger: pl.loggers.MLFlowLogger) -> None:
        self._logger, self._client = logger, logger._mlflow_client
        name = logger._run_name or (logger.tags or {}).get("mlflow.runName")
        self.label = {"experiment": logger._experiment_name, **({"name": str(name)} if name else {})}
        self.is_chosen = logger._run_id is not None and not self._made_its_run()
        self._draws_name = not (name or logger._run_id or logger._tracking_uri.startswith(("http", "databricks")))

    def _made_its_run(self) -> bool:
        """Once it is started, the logger no longer knows where its id came from."""
        import mlflow

        if not self._logger._initialized or ((active := mlflow.active_run()) and active.info.run_id == self.id):
            return False
        run = self._client.get_run(str(self.id))
        return run.info.start_time >= _IMPORTED * 1000 and "mlflow.source.name" in run.data.tags

    @property
    def id(self) -> str | None:
        return self._logger._run_id

    def folder_name(self) -> str | None:
        if self.id is not None:
            return self._logger.name
        experiment = self._client.get_experiment_by_name(self._logger._experiment_name)
        return experiment.experiment_id if experiment and experiment.lifecycle_stage == "active" else None

    def has_run(self, run_id: str) -> bool:
        """Two databases number their experiments alike, and so may share a folder."""
        run = self._run(run_id)
        return run is not None and (run.info.lifecycle_stage, run.info.experiment_id) == ("active", self.folder_name())

    def _run(self, run_id: str) -> "Run | None":
        from mlflow.exceptions import MlflowException

        try:
            return self._client.get_run(run_id)
        except MlflowException as error:
            if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                raise
            return None

    def continue_run(self, run_id: str) -> bool:
        if not self.has_run(run_id):
            return False
        if self.id and self._client.get_run(self.id).info.status == "RUNNING":  # started before `fit`
            self._client.set_tag(self.id, "restrike.continued_in", run_id)
            self._client.set_terminated(self.id, "KILLED")
        self._logger._run_id = run_id
        return True

    def start(self) -> None:
        """A new run's name comes from Python's generator. Draw it at each start, so that `setup` sees one state."""
        from mlflow.utils.name_utils import _generate_random_name

        state = random.getstate()
        self._logger.experiment  # noqa: B018
        random.setstate(state)
        if self._draws_name:
            self._draws_name = False
            _generate_random_name()

    def begin_fit(self, *, may_repeat: bool) -> None:
        if not may_repeat:
            return
        run = self._client.get_run(str(self.id))
        if run.info.status != "RUNNING":
            self._client.update_run(run.info.run_id, "RUNNING")
        vars(self._client)["log_batch"] = MlflowBatches(self._client, run)


def tracker_of(logger: pl.loggers.Logger) -> Tracker | None:
    """None for other loggers, and for a subclass that has its own idea of a version."""
    for stock, tracker in ((pl.loggers.WandbLogger, WandbTracker), (pl.loggers.MLFlowLogger, MlflowTracker)):
        if isinstance(logger, stock) and (type(logger).name, type(logger).version) == (stock.name, stock.version):
            if "restrike_tracker" not in vars(logger):
                vars(logger)["restrike_tracker"] = tracker(logger)  # type: ignore[arg-type]
            return vars(logger)["restrike_tracker"]
    return None


def starts_run_at_launch(trainer: pl.Trainer) -> bool:
    """A W&B logger starts its run when it is pickled, as it is for spawned ranks."""
    spawns = isinstance(trainer.strategy.launcher, SpawnLauncher) and trainer.node_rank == 0
    return spawns and any(isinstance(tracker_of(logger), WandbTracker) for logger in trainer.loggers)
