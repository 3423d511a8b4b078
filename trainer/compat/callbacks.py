"""The private parts of stock callbacks: what their `state_dict` omits, and what they cannot know."""

import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from fsspec import AbstractFileSystem

from restrike.compat.lightning import CheckpointPath, pl
from restrike.compat.overrides import overriding

if TYPE_CHECKING:
    from tqdm import tqdm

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


@contextmanager
def module_callbacks_attached(trainer: pl.Trainer) -> Iterator[None]:
    """Calls the module's `configure_callbacks` now, in place of Lightning's next call."""
    connector = trainer._callback_connector
    connector._attach_model_callbacks()
    with ExitStack() as once:
        once.enter_context(overriding(connector, _attach_model_callbacks=lambda _: once.close()))
        yield


def unsaved_attributes(trainer: pl.Trainer, callback: ModelCheckpoint, saving_from: str | None) -> dict[str, object]:
    """What `state_dict` omits. If the callback is saving from a hook, the values that it will have after that save."""
    values = {name: getattr(callback, name) for name in _UNSAVED if hasattr(callback, name)}
    if saving_from is not None:
        values["_last_global_step_saved"] = trainer.global_step
        newest = next(reversed(callback.best_k_models), callback.best_model_path)  # the best may be an older one
        values[LAST_SAVED_PATH] = newest or callback.last_model_path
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


def tracked_paths(saver: ModelCheckpoint, *, rotating: bool = False) -> list[str]:
    """The files that it counts as its own. With `rotating`, only those that a later save may make it delete."""
    top = [] if rotating and saver.save_top_k == -1 else [*saver.best_k_models, saver.best_model_path]
    return [str(path) for path in (*top, saver.last_model_path) if path]


def last_path(saver: ModelCheckpoint) -> str | None:
    """Where its `last.ckpt` is, unless it has none or that name changes with each save."""
    is_fixed = saver.save_last and "{" not in saver.CHECKPOINT_NAME_LAST
    return os.path.join(str(saver.dirpath), saver.CHECKPOINT_NAME_LAST + saver.FILE_EXTENSION) if is_fixed else None


def counts_versions(saver: ModelCheckpoint) -> bool:
    return saver._enable_version_counter


def has_just_saved(trainer: pl.Trainer, saver: ModelCheckpoint) -> bool:
    return saver._last_global_step_saved == trainer.global_step


def would_remove(trainer: pl.Trainer, saver: ModelCheckpoint, name: str) -> bool:
    """Its own verdict on a file in its folder that it has given up, as if the run had not resumed from it."""
    connector = trainer._checkpoint_connector
    resumed, connector._ckpt_path = connector._ckpt_path, None
    try:
        return saver._should_remove_checkpoint(trainer, os.path.join(str(saver.dirpath), name), saver.best_model_path)
    finally:
        connector._ckpt_path = resumed


def knows_default_folder(trainer: pl.Trainer) -> bool:
    """Whether the folder of a ModelCheckpoint without a `dirpath` is settled before any logger is opened."""
    logger = trainer.logger
    has_files = isinstance(logger, pl.loggers.CSVLogger | pl.loggers.TensorBoardLogger)
    return logger is None or (has_files and getattr(logger, "_version", None) is not None)


@contextmanager
def keeping_one_last_file(
    savers: list[ModelCheckpoint], link: Callable[[ModelCheckpoint, str, str], None]
) -> Iterator[None]:
    """Each saver overwrites `last.ckpt`, where it would go on in `last-v1.ckpt`. Rank 0 makes links with `link`."""

    def save_last(saver: ModelCheckpoint, stock: Callable[..., None], *args: object, **kwargs: object) -> None:
        counted, saver._enable_version_counter = saver._enable_version_counter, False
        try:
            stock(*args, **kwargs)
        finally:
            saver._enable_version_counter = counted

    def make_link(saver: ModelCheckpoint, _: object, trainer: pl.Trainer, target: str, path: str) -> None:
        if trainer.is_global_zero:
            link(saver, target, path)
        trainer.strategy.barrier()

    resumable = [last_path(saver) for saver in savers if not saver.save_weights_only]
    with ExitStack() as stack:
        for saver in savers:
            if saver.save_last and not (saver.save_weights_only and last_path(saver) in resumable):
                stack.enter_context(overriding(saver, _save_last_checkpoint=partial(save_last, saver)))
            if saver.save_last == "link" and type(saver)._link_checkpoint is ModelCheckpoint._link_checkpoint:
                stack.enter_context(overriding(saver, _link_checkpoint=partial(make_link, saver)))
        yield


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
def without_folder_warning(ckpt_path: CheckpointPath, *, in_any_folder: bool) -> Iterator[None]:
    """ModelCheckpoint warns that its folder is not empty, which a run that resumes from there expects."""
    if not isinstance(ckpt_path, str | os.PathLike):
        yield
        return
    spellings = [os.path.dirname(ckpt_path)]
    if "://" not in str(ckpt_path):  # a logger's folder keeps the user's spelling
        spellings += [os.path.dirname(full(ckpt_path)) for full in (os.path.abspath, os.path.realpath)]
        with suppress(ValueError):  # on another drive
            spellings.append(os.path.relpath(spellings[1]))
    folder = ".*" if in_any_folder else "|".join(map(re.escape, spellings))
    # Not `catch_warnings`, which would also undo the filters that users' hooks set.
    warnings.filterwarnings("ignore", rf"Checkpoint directory (\./)?({folder}) exists")
    ours = warnings.filters[0]
    try:
        yield
    finally:
        with suppress(ValueError):
            warnings.filters.remove(ours)  # type: ignore[attr-defined]


def set_callbacks(trainer: pl.Trainer, callbacks: list[pl.Callback]) -> None:
    vars(trainer)["callbacks"] = callbacks


def training_meter(bar: pl.callbacks.TQDMProgressBar) -> "tqdm | None":
    """Its tqdm object, or None if a subclass has made none."""
    return bar._train_progress_bar


@contextmanager
def without_unknown_last_epoch(trainer: pl.Trainer) -> Iterator[None]:
    """The Rich bar takes `max_epochs=-1` for a count, and would show "Epoch 3/-2"."""

    def describe(stock: Callable[..., str], *args: object, **kwargs: object) -> str:
        return stock(*args, **kwargs).replace("/-2", "   ")  # of the same width, so that the bars stay in line

    with ExitStack() as stack:
        for bar in callbacks_of(trainer, pl.callbacks.RichProgressBar):
            stack.enter_context(overriding(bar, _get_train_description=describe))
        yield


def batch_size_attributes(trainer: pl.Trainer) -> list[str]:
    return [finder._batch_arg_name for finder in callbacks_of(trainer, pl.callbacks.BatchSizeFinder)]


def has_fired(callback: pl.callbacks.EarlyStopping) -> bool:
    reason = getattr(callback, "stopping_reason_message", None)  # from Lightning 2.6
    return bool(reason or callback.stopped_epoch or callback.wait_count >= max(callback.patience, 1))
