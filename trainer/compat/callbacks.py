"""The private parts of stock callbacks: what their `state_dict` omits, and what they cannot know."""

import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from fsspec import AbstractFileSystem

from restrike.compat.lightning import CheckpointPath, pl

ModelCheckpoint = pl.callbacks.ModelCheckpoint
STOCK_BARS = (pl.callbacks.TQDMProgressBar, pl.callbacks.RichProgressBar)
FINDERS = (pl.callbacks.BatchSizeFinder, pl.callbacks.LearningRateFinder)
LAST_SAVED_PATH = "_last_checkpoint_saved"  # an attribute of ModelCheckpoint
_UNSAVED = ("_last_global_step_saved", LAST_SAVED_PATH, "_defer_save_until_validation", "current_score")

C = TypeVar("C", bound=pl.Callback)


def all_callbacks(trainer: pl.Trainer) -> list[pl.Callback]:
    return list(trainer.callbacks)  # type: ignore[attr-defined]


def callbacks_of(trainer: pl.Trainer, kind: type[C] | tuple[type[C], ...]) -> list[C]:
    return [callback for callback in all_callbacks(trainer) if isinstance(callback, kind)]


def unsaved_attributes(trainer: pl.Trainer, callback: ModelCheckpoint, saving_from: str | None) -> dict[str, object]:
    """What `state_dict` omits. If the callback is saving from a hook, the values that it will have after that save."""
    values = {name: getattr(callback, name) for name in _UNSAVED if hasattr(callback, name)}
    if saving_from is not None:
        values["_last_global_step_saved"] = trainer.global_step
        values[LAST_SAVED_PATH] = callback.best_model_path or callback.last_model_path
        if saving_from == "on_validation_end" and "_defer_save_until_validation" in values:
            values["_defer_save_until_validation"] = False
    return values


def save_if_stepped_over(trainer: pl.Trainer, callback: ModelCheckpoint, updates: int) -> None:
    """ModelCheckpoint tests `global_step % n`, which several updates in one batch can jump across."""
    every = callback._every_n_train_steps
    if every and 0 < trainer.global_step % every < updates and not callback._should_skip_saving_checkpoint(trainer):
        candidates = callback._monitor_candidates(trainer)
        callback._save_topk_checkpoint(trainer, candidates)
        callback._save_last_checkpoint(trainer, candidates)


def reads_file_after_saving(trainer: pl.Trainer, path: str | os.PathLike[str]) -> bool:
    """Whether a ModelCheckpoint may be about to link `last.ckpt` to `path`, or a subclass of it to read the file."""
    return any(
        callback.save_last == "link" or type(callback)._save_checkpoint is not ModelCheckpoint._save_checkpoint
        for callback in callbacks_of(trainer, ModelCheckpoint)
        if os.fspath(path).startswith(str(callback.dirpath))
    )


class _FileSystemWithPendingWrites:
    def __init__(self, filesystem: AbstractFileSystem, will_exist: Callable[[str], bool | None]) -> None:
        self._filesystem, self._will_exist = filesystem, will_exist

    def exists(self, path: str) -> bool:
        outcome = self._will_exist(path)
        return self._filesystem.exists(path) if outcome is None else outcome

    def __getattr__(self, name: str) -> object:
        return getattr(self._filesystem, name)

    def __reduce__(self) -> str | tuple[object, ...]:
        return self._filesystem.__reduce__()


@contextmanager
def counting_pending_writes(trainer: pl.Trainer, will_exist: Callable[[str], bool | None]) -> Iterator[None]:
    """ModelCheckpoint numbers a file whose name is taken, so it must count those that are still being written."""
    originals = [(callback, callback._fs) for callback in callbacks_of(trainer, ModelCheckpoint)]
    for callback, filesystem in originals:
        callback._fs = _FileSystemWithPendingWrites(filesystem, will_exist)
    try:
        yield
    finally:
        for callback, filesystem in originals:
            callback._fs = filesystem


@contextmanager
def without_folder_warning(ckpt_path: CheckpointPath) -> Iterator[None]:
    """ModelCheckpoint warns that its folder is not empty, which a run that resumes from there expects."""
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


def batch_size_attributes(trainer: pl.Trainer) -> list[str]:
    return [finder._batch_arg_name for finder in callbacks_of(trainer, pl.callbacks.BatchSizeFinder)]


def has_fired(callback: pl.callbacks.EarlyStopping) -> bool:
    reason = getattr(callback, "stopping_reason_message", None)  # from Lightning 2.6
    return bool(reason or callback.stopped_epoch or callback.wait_count >= max(callback.patience, 1))
