"""Adds the "restrike" key to Lightning's checkpoint, and hands it to the fit loop on resume."""

import contextlib
import os
import uuid
import warnings
from collections.abc import Callable
from typing import Any, cast

from restrike.checkpoints import discovery
from restrike.checkpoints.after_error import is_after_error, save_after_error
from restrike.checkpoints.background import wait_for_files
from restrike.checkpoints.folders import Folders
from restrike.checkpoints.logger_folders import DefaultFolders
from restrike.checkpoints.reload import Reload
from restrike.checkpoints.retention import SIGNAL_FILE
from restrike.checkpoints.safety import unsafe_objects
from restrike.compat.callbacks import FINDERS, all_callbacks, callbacks_of
from restrike.compat.compiler import reached_recompile_limit, uncompiled
from restrike.compat.lightning import (
    CheckpointDict,
    CheckpointPath,
    TrainerFn,
    WarningCache,
    is_overridden,
    pl,
    rank_zero_info,
)
from restrike.compat.trackers import starts_run_at_launch
from restrike.compat.trainer import BaseCheckpointConnector
from restrike.data.errors import ResumeError, ResumeWarning
from restrike.data.sources.cursor import ResumeData
from restrike.state.component import Restore
from restrike.state.data import check_resume_data
from restrike.state.fit_state import LoadedCheckpoint
from restrike.state.log_files import continue_versions, hold_csv_files, prepare_logs
from restrike.state.manager import StateManager
from restrike.state.migrations import migrate
from restrike.state.optimizers import place_settings
from restrike.state.schema import FORMAT, KEY, RankState, RunState
from restrike.state.setup import Setup

AUTO = "auto"


class CheckpointConnector(BaseCheckpointConnector):
    def __init__(self, trainer: pl.Trainer, state: StateManager, *, resume_data: ResumeData) -> None:
        super().__init__(trainer)
        self._state = state
        self._resume_data = check_resume_data(resume_data)
        self._tuning = self._was_tuned = False
        self.trusts_files = False  # by weights_only=False, or by a CheckpointIO with its own rules
        self._searched = False  # whether this run was started with ckpt_path="auto"
        self._explicit_folders: list[str] = []
        self._default_folders = DefaultFolders(trainer)
        self._run = uuid.uuid4().hex  # a resumed run takes over the saved one's
        self._search_error: Exception | None = None
        self._finders: list[pl.Callback] = []  # left out of a resumed run's `on_fit_start`
        self._warnings = WarningCache()
        self._after_evaluation = False
        self.folders = Folders(trainer)

    def before_launch(self, module: pl.LightningModule, ckpt_path: CheckpointPath) -> None:
        """Give the loggers their earlier runs now, if launching the ranks would start new ones."""
        if starts_run_at_launch(self.trainer) and ckpt_path == AUTO:
            with contextlib.suppress(ResumeError, OSError), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # rank 0 searches again, and reports
                module = cast(pl.LightningModule, uncompiled(module))
                search = discovery.Search(self.trainer, module, discovery.explicit_folders(self.trainer))
                continue_versions(self.trainer, search.logs_of_this_run())

    def prepare(self, ckpt_path: CheckpointPath) -> CheckpointPath:
        """Resolve "auto" on rank 0, and keep the existing logs. Call it before loggers and callbacks are set up."""
        trainer, fitting = self.trainer, self.trainer.state.fn == TrainerFn.FITTING
        self._searched = isinstance(ckpt_path, str) and ckpt_path == AUTO
        if fitting:
            self._state.fit.is_auto = self._searched
        self._search_error = None
        if hasattr(trainer.strategy, "set_world_ranks"):
            trainer.strategy.set_world_ranks()  # a spawned process does not know its rank yet
        self._default_folders.note(choose_again=self._searched and trainer.is_global_zero)
        self._explicit_folders = discovery.explicit_folders(trainer)
        if trainer.is_global_zero:
            try:
                self.folders.refuse_if_in_use(self._explicit_folders, searches=self._searched)
                ckpt_path = self._search(fitting) if self._searched else ckpt_path
            except Exception as error:
                if trainer.world_size == 1:
                    raise
                self._search_error = error
        if trainer.world_size > 1 and (fitting or self._searched):
            self.folders.raise_once_connected(self._search_error)
        if self._search_error is None:
            prepare_logs(self._state.fit, fitting=fitting, resuming=bool(ckpt_path), searched=self._searched)
        return ckpt_path

    def _search(self, fitting: bool) -> str | None:
        found = self._search_in(self._explicit_folders, fitting)
        # The module's own callbacks come second, since their folder may be that of the logger's earlier version.
        if is_overridden("configure_callbacks", self.trainer.lightning_module):
            if found and fitting:
                hold_csv_files(self.trainer)
            earlier, self._explicit_folders = self._explicit_folders, self.folders.attach_module_callbacks()
            if self._explicit_folders not in (earlier, [found and found.folder]):
                self.folders.refuse_if_in_use(self._explicit_folders, searches=True)
                found = self._search_in(self._explicit_folders, fitting) or found
        if found is None and not fitting:
            raise FileNotFoundError('ckpt_path="auto" found no checkpoint to evaluate. Pass the path of one.')
        if found is None:
            rank_zero_info('ckpt_path="auto" found no checkpoint, so training starts afresh.')
            return None
        return found.path

    def _search_in(self, explicit: list[str], fitting: bool) -> discovery.Candidate | None:
        if (found := self.folders.search(explicit)) and fitting:
            continue_versions(self.trainer, found.logs)
        return found

    def save(self, save: Callable[[Any], None], path: str | os.PathLike[str]) -> None:
        """Each `trainer.save_checkpoint` goes through here."""
        with self._state.fit.facade.signals.deadline.saving():
            if is_after_error(self.trainer):
                save_after_error(self.trainer, save, str(path))
            else:
                save(path)

    def save_on_signal(self) -> None:
        trainer, signals = self.trainer, self._state.fit.facade.signals
        folder = trainer.strategy.broadcast(discovery.save_folder(trainer, self._explicit_folders))
        paths = [os.path.join(folder, SIGNAL_FILE)]
        if signals.agreed == signals.requeue_signal and not self._searched:
            paths.append(self.hpc_save_path(trainer.default_root_dir))  # what a requeued job finds by itself
        for path in paths:
            trainer.save_checkpoint(path)
        wait_for_files(trainer, on_every_rank=True)
        if self.folders.retention and trainer.is_global_zero:
            self.folders.retention.update_last(paths[0])
        rank_zero_info(f'Stopped by a signal. Resume from {paths[0]}, or with ckpt_path="auto".')

    def dump_checkpoint(self, weights_only: bool | None = False) -> CheckpointDict:
        checkpoint = super().dump_checkpoint(bool(weights_only))
        self._state[Setup].correct_hyperparameters(checkpoint)
        if not weights_only:
            checkpoint[KEY] = self._run_state() | ({"after_evaluation": True} if self._after_evaluation else {})
        if self.trainer.is_global_zero and not self.trusts_files and (unsafe := unsafe_objects(checkpoint)):
            self._warnings.warn(
                f"This checkpoint will load only with weights_only=False, because it holds {', '.join(unsafe)}. Keep "
                "only tensors and plain Python values there, or allow the type: torch.serialization.add_safe_globals.",
                category=ResumeWarning,
            )
        if not weights_only and reached_recompile_limit():
            self._warnings.warn(
                "torch.compile has reached its limit of recompilations, and now runs some code eagerly. A resumed run "
                "would reach it at another step, and so not be bit for bit. Keep numbers that change, such as "
                "`global_step`, out of compiled code, or in a buffer.",
                category=ResumeWarning,
            )
        return checkpoint

    def restore(self, *args: Any, **kwargs: Any) -> None:
        """Only the Tuner calls this, to undo its trials. That is not a resume."""
        wait_for_files(self.trainer, on_every_rank=True)
        self._tuning = self._was_tuned = True
        try:
            super().restore(*args, **kwargs)
        finally:
            self._tuning, self._state.fit.checkpoint = False, None

    def resume_start(self, checkpoint_path: CheckpointPath = None, *args: Any, **kwargs: Any) -> None:
        if self._searched and not self._tuning:
            checkpoint_path = self.folders.verified(self.trainer.strategy.broadcast(checkpoint_path))
        if not self._tuning:
            self.folders.claim(self._explicit_folders)
            evaluates = self.trainer.state.fn != TrainerFn.FITTING
            self._after_evaluation = evaluates and (self._after_evaluation or bool(checkpoint_path))
        if self._tuning and "weights_only" in kwargs:
            kwargs["weights_only"] = False  # this process wrote the file a moment ago
        super().resume_start(checkpoint_path, *args, **kwargs)  # type: ignore[arg-type]
        resumes = self.loaded and not self._tuning and self.trainer.state.fn == TrainerFn.FITTING
        checkpoint = self._for_this_rank(self.loaded, str(checkpoint_path)) if resumes else None
        self._state.fit.checkpoint = checkpoint
        if checkpoint and checkpoint.components:
            self._state.edit_checkpoint()
            checkpoint.reload = Reload(self.trainer, self.loaded)
        if not self._tuning:
            self._state[Setup].before_loading(self.loaded, was_tuned=self._was_tuned)

    def restore_model(self) -> None:
        with self._state[Setup].loading():
            super().restore_model()

    def restore_callbacks(self) -> None:
        if not self._tuning and self.folders.starts_branch(self.loaded):
            self._run = uuid.uuid4().hex
        with self.folders.restoring_callbacks(self._run, self.loaded) if not self._tuning else contextlib.nullcontext():
            super().restore_callbacks()
        if self._state.fit.checkpoint:
            # Their search in `on_fit_start` would throw the checkpoint away.
            self._finders = list(callbacks_of(self.trainer, FINDERS))
            self.trainer.callbacks = [one for one in all_callbacks(self.trainer) if one not in self._finders]  # type: ignore[attr-defined]
            self._state.restore(Restore.WITH_CALLBACKS)

    def restore_training_state(self) -> None:
        self.trainer.callbacks[:0], self._finders = self._finders, []  # type: ignore[attr-defined]
        self._state[Setup].before_loading_optimizers(self.loaded)
        place_settings(self.trainer, self.loaded)
        with self._state[Setup].loading():
            super().restore_training_state()

    def _run_state(self) -> RunState:
        if is_after_error(self.trainer):  # the ranks may be at different places
            return RunState(format=FORMAT, run=self._run, progress=[], logs=[], ranks=[], after_error=True)
        if self._state.fit.loaders is None:
            return RunState(format=FORMAT, run=self._run, progress=[], logs=[], ranks=[])
        return self._state.state_dict(self._run)

    def _for_this_rank(self, checkpoint: CheckpointDict, path: str) -> LoadedCheckpoint:
        own = RankState(components={}, truncation=None)
        if KEY in checkpoint:
            saved = migrate(checkpoint[KEY], path)
            self._run = saved["run"]
            own = self._state.for_this_rank(saved["ranks"]) if saved["ranks"] else own
        return LoadedCheckpoint(path=path, resume_data=self._resume_data, contents=checkpoint, **own)
