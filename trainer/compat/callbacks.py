"""The part of the facade that deals with stock callbacks: what their `state_dict` omits, and what they cannot know."""

import copy
import math
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from restrike.compat.lightning import pl

ModelCheckpoint = pl.callbacks.ModelCheckpoint
STOCK_BARS = (pl.callbacks.TQDMProgressBar, pl.callbacks.RichProgressBar)
FINDERS = (pl.callbacks.BatchSizeFinder, pl.callbacks.LearningRateFinder)
_UNSAVED = ("_last_global_step_saved", "_last_checkpoint_saved", "_defer_save_until_validation", "current_score")


def callbacks_of(trainer: pl.Trainer, kind: Any = object) -> list[Any]:
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]  # type: ignore[attr-defined]


def model_checkpoint_memory(trainer: pl.Trainer, saver: Any, hook: str | None) -> dict[str, Any]:
    """What each ModelCheckpoint will remember once `saver`, which is saving from `hook`, has finished."""
    memory = {}
    for callback in callbacks_of(trainer, ModelCheckpoint):
        values = {name: getattr(callback, name) for name in _UNSAVED if hasattr(callback, name)}
        if callback is saver:
            values["_last_global_step_saved"] = trainer.global_step
            values["_last_checkpoint_saved"] = callback.best_model_path or callback.last_model_path
            if hook == "on_validation_end" and "_defer_save_until_validation" in values:
                values["_defer_save_until_validation"] = False
        memory[callback.state_key] = {"dirpath": str(callback.dirpath), "values": values}
    return memory


def recall_model_checkpoint_memory(trainer: pl.Trainer, memory: dict[str, Any]) -> None:
    for callback in callbacks_of(trainer, ModelCheckpoint):
        if saved := memory.get(callback.state_key):
            vars(callback).update(saved["values"])
            if saved["dirpath"] != str(callback.dirpath):
                callback._last_checkpoint_saved = ""


def monitor_states(trainer: pl.Trainer) -> dict[str, Any]:
    """These differ from rank 0's, which the checkpoint holds, when a monitored value is not synced."""
    monitors = callbacks_of(trainer, (ModelCheckpoint, pl.callbacks.EarlyStopping))
    return {monitor.state_key: monitor.state_dict() for monitor in monitors}


def load_callback_states(trainer: pl.Trainer, states: dict[str, Any]) -> None:
    for callback in callbacks_of(trainer):
        if state := states.get(callback.state_key):
            callback.load_state_dict(copy.deepcopy(state))


def save_if_stepped_over(trainer: pl.Trainer, callback: ModelCheckpoint, updates: int) -> None:
    """ModelCheckpoint tests `global_step % n`, which several updates in one batch can jump across."""
    every = callback._every_n_train_steps
    if every and 0 < trainer.global_step % every < updates and not callback._should_skip_saving_checkpoint(trainer):
        candidates = callback._monitor_candidates(trainer)
        callback._save_topk_checkpoint(trainer, candidates)
        callback._save_last_checkpoint(trainer, candidates)


def saver_needs_file_at_once(trainer: pl.Trainer, path: Any) -> bool:
    """Whether a ModelCheckpoint may be about to point `last.ckpt` at `path`, or a subclass of it to read the file."""
    return any(
        saver.save_last == "link" or type(saver)._save_checkpoint is not ModelCheckpoint._save_checkpoint
        for saver in callbacks_of(trainer, ModelCheckpoint)
        if os.fspath(path).startswith(str(saver.dirpath))
    )


class _Foreseeing:
    def __init__(self, filesystem: Any, will_exist: Callable[[Any], bool | None]) -> None:
        self._filesystem, self._will_exist = filesystem, will_exist

    def exists(self, path: Any) -> bool:
        outcome = self._will_exist(path)
        return self._filesystem.exists(path) if outcome is None else outcome

    def __getattr__(self, name: str) -> Any:
        return getattr(self._filesystem, name)

    def __reduce__(self) -> Any:
        return self._filesystem.__reduce__()


@contextmanager
def foreseeing_files(trainer: pl.Trainer, will_exist: Callable[[Any], bool | None]) -> Iterator[None]:
    """ModelCheckpoint numbers a file whose name is taken, so it must count those that are still being written."""
    savers = [(saver, saver._fs) for saver in callbacks_of(trainer, ModelCheckpoint)]
    for saver, filesystem in savers:
        saver._fs = _Foreseeing(filesystem, will_exist)
    try:
        yield
    finally:
        for saver, filesystem in savers:
            saver._fs = filesystem


@contextmanager
def expecting_files_beside(ckpt_path: Any) -> Iterator[None]:
    """ModelCheckpoint warns that its folder is not empty, which is no news to a run that resumes from there."""
    if not isinstance(ckpt_path, str | os.PathLike):
        yield
        return
    folder = os.path.dirname(ckpt_path if "://" in str(ckpt_path) else os.path.realpath(ckpt_path))
    # Not `catch_warnings`, which would also undo the filters that users' hooks set.
    warnings.filterwarnings("ignore", re.escape(f"Checkpoint directory {folder} exists"))
    ours = warnings.filters[0]
    try:
        yield
    finally:
        with suppress(ValueError):
            warnings.filters.remove(ours)  # type: ignore[attr-defined]


def found_batch_sizes(trainer: pl.Trainer) -> dict[str, Any]:
    """By the name of the attribute that each BatchSizeFinder sets. A found learning rate is in the optimizer."""
    names = [finder._batch_arg_name for finder in callbacks_of(trainer, pl.callbacks.BatchSizeFinder)]
    return {name: pl.utilities.parsing.lightning_getattr(trainer.lightning_module, name) for name in names}


def set_finders_aside(trainer: pl.Trainer, batch_sizes: dict[str, Any]) -> list[Any]:
    """Their search in `on_fit_start` would throw the checkpoint away. Returns them, to be put back at the front."""
    finders = callbacks_of(trainer, FINDERS)
    trainer.callbacks = [callback for callback in callbacks_of(trainer) if callback not in finders]  # type: ignore[attr-defined]
    for name, size in batch_sizes.items():
        pl.utilities.parsing.lightning_setattr(trainer.lightning_module, name, size)
    return finders


def has_fired(callback: pl.callbacks.EarlyStopping) -> bool:
    reason = getattr(callback, "stopping_reason_message", None)  # from Lightning 2.6
    return bool(reason or callback.stopped_epoch or callback.wait_count >= max(callback.patience, 1))


def position_bar(trainer: pl.Trainer, batches_done: int) -> None:
    """Start the bar at `batches_done`, with a rate that counts only the batches run from here on."""
    bar = trainer.progress_bar_callback
    if not isinstance(bar, STOCK_BARS) or not bar.is_enabled:
        return
    left = bar.total_train_batches
    if trainer.max_epochs == -1 and trainer.max_steps > 0:  # then Lightning's total is the steps that are left
        takes_over = getattr(trainer.strategy, "takes_over_optimization", False)
        rate = trainer.strategy.updates_per_batch if takes_over else 1 / trainer.accumulate_grad_batches  # type: ignore[attr-defined]
        left = math.ceil(round((trainer.max_steps - trainer.global_step) / rate, 6))
    total = min(trainer.num_training_batches, batches_done + left)
    if isinstance(bar, pl.callbacks.TQDMProgressBar):
        meter = bar.train_progress_bar
        meter.total = None if total == float("inf") else total
        meter.n = meter.initial = meter.last_print_n = batches_done
        meter.refresh()
    elif bar.progress is not None and bar.train_progress_bar_id is not None:
        bar.progress.reset(bar.train_progress_bar_id, total=total, completed=batches_done)
