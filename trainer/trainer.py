"""The Trainer: Lightning's, with our loops, plugins and checkpoints put in."""

import inspect
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial, wraps
from typing import TypeVar

from restrike.checkpoints import ray_train
from restrike.checkpoints.background import check_can_save_in_background, wait_for_files
from restrike.checkpoints.connector import AUTO, CheckpointConnector
from restrike.checkpoints.files import FileStore
from restrike.checkpoints.safety import has_own_rules
from restrike.checkpoints.saved_config import replacing_config
from restrike.checkpoints.sharded import ShardedStore
from restrike.compat.callbacks import without_folder_warning, without_unknown_last_epoch
from restrike.compat.compiler import uncompiled
from restrike.compat.deadline import Deadline, PreemptionTimeout
from restrike.compat.lightning import CheckpointPath, check_namespace, flags_from_environment, is_overridden, pl
from restrike.compat.plugins import install_checkpoint_io
from restrike.compat.trainer import BaseTrainer
from restrike.data.datamodule import PipelineDataModule
from restrike.data.sources.cursor import ResumeData
from restrike.flags import check_before_fit, check_types, check_validation_intervals
from restrike.hardware import adopt_hardware, resolve_flags, use_module_plugin
from restrike.interceptor import FilePath, current_interceptor
from restrike.loops.evaluation import EvaluationLoop
from restrike.loops.fit import FitLoop
from restrike.loops.optimization import taken_over_by
from restrike.loops.prediction import PredictionLoop
from restrike.plugins.fsdp.sharded import ShardedPlugin
from restrike.state.log_files import hold_csv_files
from restrike.state.lost_attributes import LostAttributes
from restrike.state.setup import Setup

T = TypeVar("T")


class Trainer(BaseTrainer):
    """Takes every argument of Lightning's Trainer, and resumes bit for bit.

        trainer = Trainer(max_epochs=10, callbacks=[ModelCheckpoint(every_n_train_steps=100, save_last=True)])
        trainer.fit(model, datamodule=data, ckpt_path="auto")

    Args:
        gpus: A count, -1 for all, or a list of indices. The same as `accelerator="gpu", devices=gpus`.
        ipus: How many IPUs hold a replica of the model. The same as `accelerator="ipu", devices=ipus`.
        resume_from_checkpoint: What the first `fit` resumes from, unless it is given a `ckpt_path`.
        resume_data: With False, a resume keeps the model, the optimizer and the step, and starts the data afresh.
            "replay" fast-forwards every loader; "quick" uses a loader's own state also where that is not exact.
        async_checkpoints: With True, a save during training copies the state, and a thread writes the file.
        preemption_timeout: Seconds after SIGTERM or SLURM's warning until a process that has not stopped is killed, or
            None. "auto" kills only one that makes no progress: for 90 seconds or more, or in a save for 10 minutes.
        weights_only: Only with False may loading a checkpoint run code from it. It applies to each `fit`, `validate`,
            `test` and `predict` that is not given its own.
        **kwargs: Lightning's arguments. A training-type plugin may be given in `plugins=` as well as `strategy=`.
    """

    def __init__(
        self,
        *,
        gpus: int | str | list[int] | None = None,
        ipus: int | None = None,
        resume_from_checkpoint: str | os.PathLike[str] | None = None,
        resume_data: ResumeData = True,
        async_checkpoints: bool = False,
        preemption_timeout: PreemptionTimeout = "auto",
        weights_only: bool | None = None,
        **kwargs: object,
    ) -> None:
        for argument in kwargs.values():
            for thing in argument if isinstance(argument, list | tuple) else [argument]:
                check_namespace(thing)
        flags = resolve_flags({**vars(flags_from_environment(pl.Trainer)), **kwargs}, gpus, ipus)
        check_types(flags)
        flags = current_interceptor().flags(self, flags)
        super().__init__(**flags)
        adopt_hardware(self, flags)
        # As they were given: Lightning resolves "auto" by what torch can see, which is not what JAX can.
        self._hardware_flags = {name: flags[name] for name in ("accelerator", "devices", "strategy")}
        self._install_facades()
        self.fit_loop.signals.deadline = Deadline(preemption_timeout)
        self._training = FitLoop(self.fit_loop, saves_in_background=async_checkpoints)
        others = EvaluationLoop(self.validate_loop), EvaluationLoop(self.test_loop), PredictionLoop(self.predict_loop)
        self._loops = (self._training, self._training.validation, *others)
        self._checkpoints = CheckpointConnector(self, self._training.components, resume_data=resume_data)
        self._checkpoints.install()
        self._files, self._weights_only = _install_store(self), weights_only
        self.resume_from_checkpoint = resume_from_checkpoint
        if async_checkpoints:
            check_can_save_in_background(self.strategy)
        current_interceptor().after_init(self)
        hold_csv_files(self)

    @property
    def training_type_plugin(self) -> pl.strategies.Strategy:
        """The plugin in use. It is the same object as `strategy`."""
        return self.strategy

    @property
    def is_resuming(self) -> bool:
        """True from the loading of a checkpoint until training goes on, so also while start hooks are repeated."""
        return self._training.state.checkpoint is not None

    @property
    def estimated_stepping_batches(self) -> int | float:
        """How many times `global_step` will advance in `fit`, after the plugin has reshaped the loaders."""
        estimate, plugin = super().estimated_stepping_batches, taken_over_by(self)
        if plugin is None or math.isinf(estimate) or estimate == -1:
            return estimate
        rate, updates = plugin.updates_per_batch, math.inf
        if self.max_epochs is not None and self.max_epochs != -1 and not math.isinf(self.num_training_batches):
            updates = math.ceil(self.num_training_batches * rate) * max(self.max_epochs, 1)
        # The last batch may step over `max_steps`.
        return updates if self.max_steps == -1 else min(updates, int(math.ceil(self.max_steps / rate) * rate))

    def fit(
        self,
        model: pl.LightningModule,
        train_dataloaders: object = None,
        val_dataloaders: object = None,
        datamodule: pl.LightningDataModule | None = None,
        ckpt_path: CheckpointPath = None,
        weights_only: bool | None = None,
    ) -> None:
        """Train, as in Lightning. A `Pipeline` goes wherever a DataLoader does.

        Args:
            model: The module to train.
            train_dataloaders: A loader or a pipeline, or a list or dict of them. By default, the module's own.
            val_dataloaders: The same for validation.
            datamodule: A data module, in place of the two loaders.
            ckpt_path: A file, or "auto": this run's most advanced intact checkpoint, or a fresh start if it has none.
            weights_only: Only with False may loading the checkpoint run code from it.
        """
        check_before_fit(self)
        if not self._is_called_by_tuner:
            ckpt_path = self.resume_from_checkpoint if ckpt_path is None else ckpt_path
            self.resume_from_checkpoint = None
        if self.fast_dev_run and ckpt_path == AUTO:  # type: ignore[attr-defined]
            ckpt_path = None  # any checkpoint is past its limits, so it would try no batch
        self._training.reset()
        self._checkpoints.before_launch(model, ckpt_path)
        fit_from = partial(
            self._enter, super().fit, model, train_dataloaders, val_dataloaders, datamodule, weights_only=weights_only
        )
        current_interceptor().fit(self, model, fit_from, ckpt_path)
        if self.interrupted:  # Lightning 2.3 returns after Ctrl-C, and the script would go on as if it had trained
            raise SystemExit(1)

    @wraps(pl.Trainer.validate)
    def validate(self, *args: object, **kwargs: object) -> list[Mapping[str, float]]:
        return self._enter(super().validate, *args, **kwargs)

    @wraps(pl.Trainer.test)
    def test(self, *args: object, **kwargs: object) -> list[Mapping[str, float]]:
        return self._enter(super().test, *args, **kwargs)

    @wraps(pl.Trainer.predict)
    def predict(self, *args: object, **kwargs: object) -> list[object] | list[list[object]] | None:
        return self._enter(super().predict, *args, **kwargs)

    @wraps(pl.Trainer.save_checkpoint)
    def save_checkpoint(self, filepath: FilePath, *args: object, **kwargs: object) -> None:
        save: Callable[..., None] = super().save_checkpoint
        target = current_interceptor().save_path(filepath)
        with ray_train.saving(self, filepath):
            self._checkpoints.save(lambda path: save(path, *args, **kwargs), target)

    def wait_for_checkpoints(self) -> None:
        """Return once this rank's background saves are on the disk. Call it before a hook reads one of the files."""
        wait_for_files(self)

    def _enter(self, stock: Callable[..., T], *args: object, **kwargs: object) -> T:
        for thing in (*args, *kwargs.values()):
            check_namespace(uncompiled(thing))
            use_module_plugin(self, thing, self._hardware_flags, self._files)
        given = kwargs.pop("weights_only", None)
        self._files.weights_only = self._weights_only if given is None else bool(given)
        self._checkpoints.trusts_files = self._files.weights_only is False or has_own_rules(self.strategy.checkpoint_io)
        if "weights_only" in list(inspect.signature(stock).parameters)[len(args) :]:  # from Lightning 2.6
            kwargs["weights_only"] = self._files.weights_only
        with self._checkpoints.folders.during_call(), self.fit_loop.signals.during_call():
            return stock(*args, **kwargs)

    def _before_any_step(self) -> None:
        check_validation_intervals(self)
        self._training.components[LostAttributes].watch()

    @contextmanager
    def _around_run(self, model: pl.LightningModule, path: CheckpointPath) -> Iterator[CheckpointPath]:
        if _has_no_validation(getattr(self, "datamodule", None)) and not is_overridden("validation_step", model):
            self.fit_loop.ignore_validation_data(model)  # or Lightning would warn that the step is missing
        try:
            with self._checkpoints.folders.during_run(), ray_train.resolving_auto(self, path) as resolved:
                is_auto, path = path == AUTO, self._checkpoints.prepare(resolved)
                with (
                    without_folder_warning(path, in_any_folder=is_auto),
                    without_unknown_last_epoch(self),
                    replacing_config(self, is_auto=is_auto, resumes=bool(path)),
                    self._training.components[Setup].around_run(),
                ):
                    yield path
        finally:
            # After an error Lightning tears down only the active loop, and in a spawned rank none at all.
            self._training.state.checkpoint = None
            for loop in self._loops:
                loop.close()


def _install_store(trainer: pl.Trainer) -> FileStore:
    """Our store, which is the plugin's unless the user has given another."""
    plugin = trainer.strategy
    files = ShardedStore() if isinstance(plugin, ShardedPlugin) and plugin.saves_shards else FileStore()
    install_checkpoint_io(trainer, files)
    if isinstance(plugin, ShardedPlugin) and isinstance(plugin.checkpoint_io, ShardedStore):
        plugin.store = plugin.checkpoint_io
    return files


def _has_no_validation(data: pl.LightningDataModule | None) -> bool:
    if not isinstance(data, PipelineDataModule):
        return False
    overridden = any(is_overridden(hook, data, PipelineDataModule) for hook in ("val_dataloader", "val_pipeline"))
    return not overridden and data.val_pipeline() is None


def _full_signature() -> inspect.Signature:
    """For help(), editors and command-line parsers, which cannot see through **kwargs."""
    stock = inspect.signature(pl.Trainer.__init__)
    own = [p for p in inspect.signature(Trainer.__init__).parameters.values() if p.kind is p.KEYWORD_ONLY]
    return stock.replace(parameters=[*stock.parameters.values(), *own])


Trainer.__init__.__signature__ = _full_signature()  # type: ignore[attr-defined]
