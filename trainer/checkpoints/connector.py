"""Adds the "restrike" key to Lightning's checkpoint, and hands it to the fit loop on resume."""

import copy
import os
import re
import sys
import uuid
import warnings
from functools import partial
from typing import Any

from restrike.checkpoints import discovery
from restrike.checkpoints.background import wait_for_files
from restrike.checkpoints.discovery import KEY
from restrike.checkpoints.redistribution import redistributed
from restrike.checkpoints.resumption import Resumption
from restrike.checkpoints.safety import unsafe_objects
from restrike.compat import ranks
from restrike.compat.access import signals_of
from restrike.compat.callbacks import found_batch_sizes, model_checkpoint_memory, monitor_states, set_finders_aside
from restrike.compat.lightning import StockCheckpointConnector, TrainerFn, WarningCache, pl, rank_zero_info
from restrike.data.sources import ResumeError, ResumeWarning
from restrike.loops.fit import FitLoop
from restrike.plugins import TrainingTypePlugin
from restrike.state import encoding

FORMAT = 1
AUTO = "auto"
SIGNAL_FILE = "last-interrupted.ckpt"  # `ckpt_path="last"` takes the newest file whose name starts with "last"


class CheckpointConnector(StockCheckpointConnector):
    def __init__(self, trainer: pl.Trainer, loop: FitLoop, *, resume_data: bool) -> None:
        super().__init__(trainer)
        self._loop = loop
        self._resume_data = resume_data
        self._tuning = False
        self._searched = False  # whether this run was started with ckpt_path="auto"
        self._explicit_folders: list[str] = []
        self._run = uuid.uuid4().hex  # a resumed run takes over the saved one's
        self._found_batch_sizes: dict[str, Any] | None = None
        self._finders: list[Any] = []
        self._warnings = WarningCache()

    def prepare(self, ckpt_path: Any) -> Any:
        """Resolve "auto" on rank 0, and guard the logs. To be called before the loggers and callbacks are set up."""
        trainer, fitting = self.trainer, self.trainer.state.fn == TrainerFn.FITTING
        self._searched = isinstance(ckpt_path, str) and ckpt_path == AUTO
        self._explicit_folders = discovery.explicit_folders(trainer)
        if hasattr(trainer.strategy, "set_world_ranks"):
            trainer.strategy.set_world_ranks()  # a spawned process does not know its rank yet
        if self._searched and trainer.is_global_zero:
            try:
                ckpt_path = self._search(fitting)
            except (ResumeError, OSError) as error:
                if trainer.world_size == 1:
                    raise
                ckpt_path = error  # raised on every rank once they are connected; they would wait for this one
        if ckpt_path and fitting:
            self._loop.history.protect()
        return ckpt_path

    def _search(self, fitting: bool) -> str | None:
        found = discovery.find_checkpoint(self.trainer, self._explicit_folders)
        if found is None and not fitting:
            raise FileNotFoundError('ckpt_path="auto" found no checkpoint to evaluate. Pass the path of one.')
        if found is None:
            rank_zero_info('ckpt_path="auto" found no checkpoint, so training starts afresh.')
            return None
        if fitting:
            self._loop.history.continue_in_place(found.logs)
        return found.path

    def save_on_signal(self) -> None:
        trainer = self.trainer
        folder = trainer.strategy.broadcast(discovery.save_folder(trainer, self._explicit_folders))
        paths = [os.path.join(folder, SIGNAL_FILE)]
        if signals_of(trainer).agreed == signals_of(trainer).requeue_signal and not self._searched:
            paths.append(self.hpc_save_path(trainer.default_root_dir))  # what a requeued job finds by itself
        for path in paths:
            trainer.save_checkpoint(path)
        wait_for_files(trainer, on_every_rank=True)
        rank_zero_info(f'Stopped by a signal. Resume from {paths[0]}, or with ckpt_path="auto".')

    def dump_checkpoint(self, weights_only: bool | None = False) -> dict[str, Any]:
        checkpoint = super().dump_checkpoint(bool(weights_only))
        if not weights_only:
            checkpoint[KEY] = self._our_part()
        if self.trainer.is_global_zero and (unsafe := unsafe_objects(checkpoint)):
            self._warnings.warn(
                f"This checkpoint will load only with weights_only=False, because it holds {', '.join(unsafe)}. Keep "
                "only tensors and plain Python values there, or allow the type: torch.serialization.add_safe_globals.",
                category=ResumeWarning,
            )
        if not weights_only and _compiler_gave_up():
            self._warnings.warn(
                "torch.compile has reached its limit of recompilations, and now runs some code eagerly. A resumed run "
                "would reach it at another step, and so not be bit for bit. Keep numbers that change, such as "
                "`global_step`, out of compiled code, or in a buffer.",
                category=ResumeWarning,
            )
        return checkpoint

    def restore(self, *args: Any, **kwargs: Any) -> None:
        """The Tuner's way back to the weights and counters from before its trials. That is no resume."""
        wait_for_files(self.trainer, on_every_rank=True)
        self._tuning = True
        try:
            super().restore(*args, **kwargs)
        finally:
            self._tuning, self._loop.resumption = False, None

    def resume_start(self, checkpoint_path: Any = None, *args: Any, **kwargs: Any) -> None:
        if self._searched and not self._tuning:
            checkpoint_path = self.trainer.strategy.broadcast(checkpoint_path)
            if isinstance(checkpoint_path, Exception):
                raise checkpoint_path
        if self._tuning and "weights_only" in kwargs:
            kwargs["weights_only"] = False  # this process wrote the file a moment ago
        super().resume_start(checkpoint_path, *args, **kwargs)
        checkpoint, path = self._loaded_checkpoint, str(checkpoint_path)
        self._loop.resumption = None
        if not checkpoint or self._tuning or self.trainer.state.fn != TrainerFn.FITTING:
            return
        saved = self._for_this_rank(checkpoint[KEY], path) if KEY in checkpoint else None
        self._found_batch_sizes = saved["found_batch_sizes"] if saved else {}
        restore_again = partial(self._restore_again, _untouched_copy(checkpoint) if saved else {})
        self._loop.resumption = Resumption(saved, path=path, resume_data=self._resume_data, restore_again=restore_again)

    def restore_callbacks(self) -> None:
        super().restore_callbacks()
        if self._found_batch_sizes is not None:
            self._finders = set_finders_aside(self.trainer, self._found_batch_sizes)
            self._found_batch_sizes = None

    def restore_training_state(self) -> None:
        self.trainer.callbacks[:0], self._finders = self._finders, []  # type: ignore[attr-defined]
        super().restore_training_state()

    def _restore_again(self, checkpoint: dict[str, Any]) -> None:
        self._loaded_checkpoint = checkpoint
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # all were given the first time
            self.restore_model()
            self.restore_datamodule()
            self.restore_callbacks()
        self._loaded_checkpoint = {}

    def _our_part(self) -> dict[str, Any]:
        loop, trainer = self._loop, self.trainer
        # After an error on one rank, the others are not here to be asked.
        others_are_gone = trainer.world_size > 1 and trainer.interrupted and signals_of(trainer).agreed is None
        if loop.loaders is None or others_are_gone:
            return {"format": FORMAT, "run": self._run, "progress": [], "logs": [], "ranks": []}
        event, strategy = loop.validation.event or loop.event, trainer.strategy
        saver = event.current.owner if event and event.current else None
        state = {
            **loop.bookmark.state_dict(),
            "model_checkpoints": model_checkpoint_memory(trainer, saver, event.name if event else None),
            "found_batch_sizes": found_batch_sizes(trainer),
            "monitors": {} if trainer.is_global_zero else monitor_states(trainer),
            "plugin": {
                "kind": type(strategy).__name__,
                "state": strategy.state_dict() if isinstance(strategy, TrainingTypePlugin) else {},
            },
        }
        return {
            "format": FORMAT,
            "run": self._run,
            "progress": loop.bookmark.progress(),
            "logs": [{key: one[key] for key in ("kind", "version")} for one in state["point"]["history"]],
            "ranks": ranks.gather(trainer, encoding.encode(state)),
        }

    def _for_this_rank(self, ours: dict[str, Any], path: str) -> dict[str, Any] | None:
        if ours["format"] > FORMAT:
            raise ResumeError(
                f"{path} has format {ours['format']}, from a newer Restrike; this one reads up to format {FORMAT}. "
                "Upgrade Restrike."
            )
        self._run, saved = ours["run"], ours["ranks"]
        if len(saved) == self.trainer.world_size:
            return encoding.decode(saved[self.trainer.global_rank])
        return redistributed(encoding.decode(saved), self.trainer) if saved else None


def _compiler_gave_up() -> bool:
    dynamo = sys.modules.get("torch._dynamo.utils")
    reasons = dynamo.counters.get("unimplemented", ()) if dynamo else ()
    return any(re.search("(recompile|cache_size).limit", reason) for reason in reasons)


def _untouched_copy(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Load hooks may edit the checkpoint, or keep its tensors and change them later. Weights are only read."""
    pristine = {key: value for key, value in checkpoint.items() if key not in (KEY, "state_dict", "optimizer_states")}
    return {**checkpoint, **copy.deepcopy(pristine), "state_dict": copy.copy(checkpoint.get("state_dict"))}
