"""What a Trainer does differently under the check: it trains briefly, and writes only to a scratch folder."""

import os
import re
import sys
import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

from restrike.checkpoints.connector import AUTO
from restrike.checkpoints.saved_config import config_savers
from restrike.compat.callbacks import FINDERS, ModelCheckpoint, all_callbacks, callbacks_of, set_callbacks
from restrike.compat.compiler import uncompiled
from restrike.compat.lightning import SpawnLauncher, is_overridden, pl
from restrike.compat.overrides import overriding
from restrike.data.sources import ResumeWarning, random_state
from restrike.interceptor import FilePath, Fit, Flags, Interceptor
from restrike.loops.hooks import only_displays
from restrike.testing.loggers import SilentLogger
from restrike.testing.long_recorder import LongRecorder
from restrike.testing.recorder import InputRecorder, Recorder
from restrike.testing.run import VALIDATION_BATCHES, Run, RunIsOver, explain
from restrike.testing.values import describe


class ShortFit(Interceptor):
    def __init__(self, run: Run) -> None:
        self._run = run
        # What the user built each Trainer with.
        self._validates_inside_epochs: weakref.WeakKeyDictionary[pl.Trainer, bool] = weakref.WeakKeyDictionary()
        self._finders: weakref.WeakKeyDictionary[pl.Trainer, list[pl.Callback]] = weakref.WeakKeyDictionary()
        self._savers: list[ModelCheckpoint] = []

    def flags(self, trainer: pl.Trainer, flags: Flags) -> Flags:
        interval, strategy = flags.get("val_check_interval"), flags["strategy"]
        self._validates_inside_epochs[trainer] = interval != 1 if isinstance(interval, float) else interval is not None
        if isinstance(strategy, str):  # the check starts the ranks itself
            strategy = re.sub("^ddp_(spawn|fork|notebook)", "ddp", strategy)
        given = flags.get("plugins") or []
        plugins = given if isinstance(given, list | tuple) else [given]
        remote = (pl.plugins.CheckpointIO, pl.plugins.ClusterEnvironment)  # these may reach other machines
        os.makedirs(root := self.save_path(flags.get("default_root_dir") or os.getcwd()), exist_ok=True)
        keeps_schedule = self._run.job.span == "whole epochs" and isinstance(interval, int | float | None)  # no clock
        return {
            **flags,
            **({} if keeps_schedule else {"val_check_interval": None, "check_val_every_n_epoch": 1}),
            "strategy": strategy,
            "plugins": [one for one in plugins if not isinstance(one, remote)],
            "default_root_dir": root,
            "fast_dev_run": False,
            "max_time": None,
            "num_nodes": 1,
            "profiler": None,
        }

    def after_init(self, trainer: pl.Trainer) -> None:
        trainer.loggers = [SilentLogger.replacing(logger, self._run.job) for logger in trainer.loggers]
        measuring = (pl.callbacks.DeviceStatsMonitor, pl.callbacks.Timer)
        kept = [one for one in all_callbacks(trainer) if not (only_displays(one) or isinstance(one, measuring))]
        set_callbacks(trainer, kept)
        self._finders[trainer] = callbacks_of(trainer, FINDERS)
        self._move_checkpoints(trainer)

    def save_path(self, path: FilePath) -> FilePath:
        return self._run.job.redirected(path)

    def fit(self, trainer: pl.Trainer, model: pl.LightningModule, fit: Fit, ckpt_path: FilePath | None) -> None:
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
        run.record.uses_auto = isinstance(ckpt_path, str) and ckpt_path == AUTO
        loggers = [logger for logger in trainer.loggers if isinstance(logger, SilentLogger)]  # all, by now
        if loggers and not any(saver.dirpath for saver in callbacks_of(trainer, ModelCheckpoint)):
            run.record.unknown_logger = loggers[0].unknown_kind
        for logger in loggers:
            logger.start()
        for saver in config_savers(trainer):
            saver.overwrite = True  # as under "auto", though the check resumes by path
        results = (Recorder if job.span == "brief" else LongRecorder)(job, run.record)
        inputs = InputRecorder(run.record, results, self._move_checkpoints)
        set_callbacks(trainer, [inputs, *all_callbacks(trainer), results])
        with warnings.catch_warnings(record=True) as caught, self._moving_module_checkpoints(model):
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", ResumeWarning)
            try:
                fit(AUTO if job.searches else job.resumes.checkpoint if job.resumes else None)
            except RunIsOver:
                pass
            except Exception as error:
                run.record.error = explain(error)
        run.record.resumed_from = str(trainer.ckpt_path) if trainer.ckpt_path else None
        run.record.save_folders = [str(saver.dirpath) for saver in self._savers if _saves_whole_state(saver)]
        texts = [str(warning.message) for warning in caught if warning.category is ResumeWarning]
        run.record.warnings = [text.replace(SilentLogger.__name__, "logger") for text in texts]
        run.end()

    def _refuse_what_cannot_be_checked(self, trainer: pl.Trainer, model: pl.LightningModule) -> None:
        run = self._run
        if any(model is earlier() for earlier in run.earlier_modules):
            run.end(f"It fits the same {type(model).__name__} every time. Build the module inside the function.")
        run.earlier_modules.append(weakref.ref(model))
        if isinstance(trainer.strategy.launcher, SpawnLauncher):
            name = "fsdp2" if getattr(trainer.strategy, "shards_parameters", False) else "ddp"
            run.end(f'Its {type(trainer.strategy).__name__} spawns the ranks. For the check, pass strategy="{name}".')
        if trainer.strategy.launcher is not None and trainer.num_devices > run.ranks:
            run.record.ranks_needed = trainer.num_devices
            run.end(
                f"It trains on {trainer.num_devices} ranks, and a function is checked in this one process. Pass "
                "the path of a script instead, or use devices=1."
            )

    def _shorten(self, trainer: pl.Trainer) -> None:
        job, record = self._run.job, self._run.record
        record.epoch_batches = job.batches or 2 * trainer.accumulate_grad_batches + 2
        trainer.limit_val_batches = _at_most(VALIDATION_BATCHES, trainer.limit_val_batches)
        if job.span != "whole epochs":
            trainer.limit_train_batches = _at_most(record.epoch_batches, trainer.limit_train_batches)
            trainer.val_check_interval = 0.5 if self._validates_inside_epochs[trainer] else 1.0
        if job.span != "brief":  # EarlyStopping sees too little here, and would end the run sooner than the real one
            trainer.fit_loop.min_epochs = sys.maxsize

    def _move_checkpoints(self, trainer: pl.Trainer) -> None:
        self._savers = callbacks_of(trainer, ModelCheckpoint)
        self._move(all_callbacks(trainer))

    def _moving_module_checkpoints(self, model: pl.LightningModule) -> AbstractContextManager[None]:
        """At once, because "auto" searches their folders before any other hook is called."""
        if not is_overridden("configure_callbacks", module := uncompiled(model)):
            return nullcontext()
        return overriding(module, configure_callbacks=self._configure_callbacks)

    def _configure_callbacks(self, configure: Callable[[], object]) -> object:
        callbacks = configure()
        self._move(callbacks if isinstance(callbacks, Sequence) else [callbacks])
        return callbacks

    def _move(self, callbacks: Sequence[object]) -> None:
        for saver in callbacks:
            if isinstance(saver, pl.callbacks.Checkpoint) and (folder := getattr(saver, "dirpath", None)):
                saver.dirpath = self.save_path(folder)  # type: ignore[attr-defined]


def _saves_whole_state(saver: ModelCheckpoint) -> bool:
    return bool(saver.dirpath and not saver.save_weights_only and (saver.save_top_k or saver.save_last))


def _at_most(batches: int, limit: int | float) -> int:
    return min(batches, int(limit)) if isinstance(limit, int) or limit == 0 else batches
