"""What a Trainer does differently under the check: it trains briefly, and writes only to a scratch folder."""

import os
import re
import warnings
import weakref
from pathlib import Path
from typing import Any

from restrike.compat.callbacks import FINDERS, callbacks_of
from restrike.compat.lightning import SpawnLauncher, pl
from restrike.data.sources import ResumeWarning, random_state
from restrike.interceptor import FilePath, Fit, Flags, Interceptor
from restrike.loops.hooks import only_displays
from restrike.testing.recorder import InputRecorder, Recorder
from restrike.testing.run import Run, RunIsOver, explain
from restrike.testing.values import describe

_VALIDATION_BATCHES = 2


class ShortFit(Interceptor):
    def __init__(self, run: Run) -> None:
        self._run, self._outputs = run, run.job.outputs
        # What the user built each Trainer with.
        self._validates_inside_epochs: weakref.WeakKeyDictionary[pl.Trainer, bool] = weakref.WeakKeyDictionary()
        self._finders: weakref.WeakKeyDictionary[pl.Trainer, list[pl.Callback]] = weakref.WeakKeyDictionary()

    def flags(self, trainer: pl.Trainer, flags: Flags) -> Flags:
        interval, strategy = flags.get("val_check_interval"), flags["strategy"]
        self._validates_inside_epochs[trainer] = interval != 1 if isinstance(interval, float) else interval is not None
        if isinstance(strategy, str):  # the check starts the ranks itself
            strategy = re.sub("^ddp_(spawn|fork|notebook)", "ddp", strategy)
        given = flags.get("plugins") or []
        plugins = given if isinstance(given, list | tuple) else [given]
        remote = (pl.plugins.CheckpointIO, pl.plugins.ClusterEnvironment)  # these may reach other machines
        return {
            **flags,
            "strategy": strategy,
            "plugins": [one for one in plugins if not isinstance(one, remote)],
            "default_root_dir": self._outputs,
            "val_check_interval": None,
            "check_val_every_n_epoch": 1,
            "fast_dev_run": False,
            "max_time": None,
            "num_nodes": 1,
            "profiler": None,
        }

    def after_init(self, trainer: Any) -> None:
        trainer.loggers = [_SilentLogger(self._outputs) for _ in trainer.loggers]
        measuring = (pl.callbacks.DeviceStatsMonitor, pl.callbacks.Timer)
        trainer.callbacks = [one for one in trainer.callbacks if not (only_displays(one) or isinstance(one, measuring))]
        self._finders[trainer] = callbacks_of(trainer, FINDERS)
        self._move_checkpoints(trainer)

    def save_path(self, path: FilePath) -> FilePath:
        """Where a file or folder that is meant for `path` goes instead."""
        if Path(os.path.abspath(path)).is_relative_to(self._run.job.folder):
            return path
        return str(self._outputs / f"{random_state.mix(str(path)):x}" / Path(path).name)

    def fit(self, trainer: Any, model: pl.LightningModule, fit: Fit, ckpt_path: FilePath | None) -> None:
        """Ends the run. It returns only from a `fit` that the Tuner makes."""
        run, job = self._run, self._run.job
        if trainer not in self._finders:  # it would train in full, over the user's real files
            run.end("It fits with a Trainer that was built earlier. Build the Trainer inside the function.")
        if callbacks_of(trainer, FINDERS) != self._finders[trainer]:
            return fit(None)
        self._refuse_what_cannot_be_checked(trainer, model)
        self.after_init(trainer)  # again, for the loggers and callbacks that were put in since
        self._shorten(trainer)
        run.record.random_state_at_fit = describe(random_state.capture()["torch"])
        inputs, results = InputRecorder(run.record, self._move_checkpoints), Recorder(job, run.record)
        trainer.callbacks = [inputs, *trainer.callbacks, results]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", ResumeWarning)
            try:
                fit(job.resumes.checkpoint if job.resumes else None)
            except RunIsOver:
                pass
            except Exception as error:
                run.record.error = explain(error)
        run.record.warnings = [str(warning.message) for warning in caught if warning.category is ResumeWarning]
        run.end()

    def _refuse_what_cannot_be_checked(self, trainer: pl.Trainer, model: pl.LightningModule) -> None:
        run = self._run
        if any(model is earlier() for earlier in run.earlier_modules):
            run.end(f"It fits the same {type(model).__name__} every time. Build the module inside the function.")
        run.earlier_modules.append(weakref.ref(model))
        if isinstance(trainer.strategy.launcher, SpawnLauncher):
            run.end(f'Its {type(trainer.strategy).__name__} spawns the ranks. For the check, pass strategy="ddp".')
        if trainer.strategy.launcher is not None and trainer.num_devices > run.ranks:
            run.record.ranks_needed = trainer.num_devices
            run.end(
                f"It trains on {trainer.num_devices} ranks, and a function is checked in this one process. Pass "
                "the path of a script instead, or use devices=1."
            )

    def _shorten(self, trainer: pl.Trainer) -> None:
        batches = self._run.job.batches or 2 * trainer.accumulate_grad_batches + 2
        trainer.limit_train_batches = _at_most(batches, trainer.limit_train_batches)
        trainer.limit_val_batches = _at_most(_VALIDATION_BATCHES, trainer.limit_val_batches)
        trainer.val_check_interval = 0.5 if self._validates_inside_epochs[trainer] else 1.0

    def _move_checkpoints(self, trainer: pl.Trainer) -> None:
        for saver in callbacks_of(trainer, pl.callbacks.Checkpoint):
            if folder := getattr(saver, "dirpath", None):
                saver.dirpath = self.save_path(folder)  # type: ignore[attr-defined]


class _SilentLogger(pl.loggers.logger.DummyLogger):
    """Takes any call, also on its `experiment`, and does nothing."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = str(folder)

    @property
    def save_dir(self) -> str:
        return self._folder

    log_dir = root_dir = save_dir


def _at_most(batches: int, limit: int | float) -> int:
    return min(batches, int(limit)) if isinstance(limit, int) or limit == 0 else batches
