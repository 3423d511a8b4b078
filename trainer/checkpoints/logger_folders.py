"""The folders in which a run's checkpoints are, as its logger decides them."""

import contextlib
import os
import re
from collections.abc import Callable

from restrike.compat.callbacks import ModelCheckpoint, callbacks_of
from restrike.compat.lightning import pl
from restrike.compat.loggers import may_have_earlier_versions, numbers_versions
from restrike.compat.trackers import Tracker, tracker_of
from restrike.data.errors import warn_resume
from restrike.durable import list_folder
from restrike.state.schema import LoggerVersion

Listing = Callable[[str], dict[str, float]]  # a folder's checkpoints, each with the time at which it was written
# A UUID, a date, a clock's seconds, or a hash.
_MADE_UP = re.compile(
    r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?<![\d.])\d\d([-_:.T ]?\d\d){3,}[\d.]*"
    r"|(?<![a-z0-9])[0-9a-f]{8,}(?![a-z0-9])"
)


class DefaultFolders:
    """A ModelCheckpoint without a `dirpath` gets one in its first `setup`, as in a `validate` before `fit`."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer = trainer
        self._savers: list[ModelCheckpoint] = []

    def note(self, *, choose_again: bool) -> None:
        """Call it before each run. With `choose_again`, such a folder does not pass for the user's choice."""
        for saver in callbacks_of(self._trainer, ModelCheckpoint):
            if saver not in self._savers:
                self._savers += [] if saver.dirpath else [saver]
            elif choose_again and saver.dirpath and saver.dirpath == save_folder(self._trainer, []):
                saver.dirpath = None


def save_folder(trainer: pl.Trainer, explicit: list[str]) -> str:
    """Where this run's checkpoints go, as `ModelCheckpoint` would have it. It starts a W&B or MLflow run."""
    if explicit:
        return explicit[0]
    if trainer.logger is None:
        return os.path.join(trainer.default_root_dir, "checkpoints")
    if tracker := tracker_of(trainer.logger):
        tracker.start()
    elif trainer.logger.version is None:
        getattr(trainer.logger, "experiment", None)  # Lightning opens it before `setup`, which may set the version
    version = trainer.logger.version
    root = _root(trainer, str(trainer.logger.name))
    return os.path.join(root, version if isinstance(version, str) else f"version_{version}", "checkpoints")


def logger_folders(
    trainer: pl.Trainer, checkpoints_in: Listing, logs_of: Callable[[str], list[LoggerVersion]]
) -> list[str]:
    """The folders that "auto" searches when no ModelCheckpoint has a `dirpath`."""
    logger = trainer.logger
    if logger is None:
        return [save_folder(trainer, [])]
    if tracker := tracker_of(logger):
        return _tracker_folders(trainer, tracker, checkpoints_in, logs_of)
    name = str(logger.name)
    folders = _versions(trainer, name)
    numbers = [int(match[1]) for version in folders if (match := re.fullmatch(r"version_(\d+)", version))]
    search_all, version_is_set = may_have_earlier_versions(logger, numbers)
    if version_is_set and checkpoints_in(own := save_folder(trainer, [])):
        return [own]
    # A logger that has its own idea of a version may make up any version at each start, and a name to go with it.
    unknown = not numbers_versions(logger)
    if search_all:
        chosen, others = [folders[f"version_{number}"] for number in numbers], []
    else:
        shape = _shape(os.path.basename(os.path.dirname(own)))
        chosen, others = [own], [folder for version, folder in folders.items() if unknown or _shape(version) == shape]
    any_name = unknown and _is_random_id(str(logger.version))
    if (any_name or _shape(name) != name) and not any(map(checkpoints_in, chosen)):
        for other in _subfolders(_root(trainer, "")):
            if _shape(other) == _shape(name):
                others += _versions(trainer, other).values()
            elif any_name:
                with contextlib.suppress(PermissionError):  # the root may hold anybody's folders
                    others += [one for version, one in _versions(trainer, other).items() if _is_random_id(version)]
    _warn_of(others, checkpoints_in, logger, "Give it a name and a version that stay the same")
    return chosen


def _tracker_folders(
    trainer: pl.Trainer, tracker: Tracker, checkpoints_in: Listing, logs_of: Callable[[str], list[LoggerVersion]]
) -> list[str]:
    """Those of the earlier runs that the user has called the same."""
    if (tracker.is_chosen or tracker.id) and checkpoints_in(own := save_folder(trainer, [])):
        return [own]
    name = tracker.folder_name()
    found: list[str] = []
    doubtful: list[str] = []
    unlabelled, latest = {}, 0.0
    for run_id, folder in ({} if name is None else _versions(trainer, name)).items():
        if not (files := checkpoints_in(folder)):
            continue
        saved = (log for path in sorted(files, key=files.__getitem__, reverse=True) for log in logs_of(path))
        label = next((log["label"] for log in saved if log["kind"] == tracker.kind), None)
        if label is None:
            unlabelled[folder] = max(files.values())
            continue
        latest = max(latest, *files.values())
        if _shapes(label) != _shapes(tracker.label) or not tracker.has_run(run_id):
            continue
        if not tracker.is_chosen:
            (found if label == tracker.label else doubtful).append(folder)
        elif _is_random_id(run_id) and _is_random_id(str(tracker.id)):
            doubtful.append(folder)
    if not found:
        doubtful += [folder for folder, written in unlabelled.items() if written > latest]
        _warn_of(doubtful, checkpoints_in, trainer.logger, "Give it the earlier run's id, or no id and a fixed name")
    return found


def _warn_of(folders: list[str], checkpoints_in: Listing, logger: object, cure: str) -> None:
    written = {folder: max(files.values()) for folder in folders if (files := checkpoints_in(folder))}
    if written:
        warn_resume(
            f'ckpt_path="auto" leaves out {max(written, key=written.__getitem__)}, as it cannot tell whether those '
            f"checkpoints are this run's: the {type(logger).__name__} now has another id or name. If that is new at "
            f"each start, the job will never resume. {cure}, or set ModelCheckpoint(dirpath=...)."
        )


def _shape(name: str) -> str:
    """Equal for names that differ only in what a script may make up anew at each start."""
    return _MADE_UP.sub("*", name)


def _shapes(label: dict[str, str]) -> dict[str, str]:
    return {key: _shape(value) for key, value in label.items()}


def _is_random_id(run_id: str) -> bool:
    return _shape(run_id) != run_id or bool(re.fullmatch("[a-z0-9]{8}", run_id))  # as W&B makes them


def _versions(trainer: pl.Trainer, name: str) -> dict[str, str]:
    root = _root(trainer, name)
    return {version: os.path.join(root, version, "checkpoints") for version in _subfolders(root)}


def _subfolders(folder: str) -> list[str]:
    return [os.path.basename(path) for path, is_folder in list_folder(folder).items() if is_folder]


def _root(trainer: pl.Trainer, name: str) -> str:
    assert trainer.logger is not None
    save_dir = trainer.logger.save_dir
    return os.path.join(trainer.default_root_dir if save_dir is None else save_dir, name)
