"""Keeps the logs in step with a resumed run: all up to the checkpoint, and nothing twice."""

import csv
import io
import os
import uuid
from collections.abc import Iterator
from typing import TypeVar

import fsspec

from restrike.compat import loggers
from restrike.compat.callbacks import ModelCheckpoint, callbacks_of
from restrike.compat.lightning import pl
from restrike.compat.loggers import CSVLogger, FileLogger
from restrike.compat.trackers import Tracker, tracker_of
from restrike.data.errors import warn_resume
from restrike.durable import UNFINISHED, list_folder, write_durably
from restrike.state.component import Component
from restrike.state.fit_state import FitState
from restrike.state.log_writes import guard_writes
from restrike.state.schema import LoggerVersion

_CSV = "metrics.csv"
_HELD = "restrike_held_lines"  # on a CSVLogger: how many lines its file had before
_EVENTS = "tfevents"  # TensorBoard reads every file with this in its name


class LogPosition(LoggerVersion):
    folder: str
    sizes: dict[str, int]  # by file: the lines of `metrics.csv`, or the bytes of an event file


Saved = TypeVar("Saved", bound=LoggerVersion)


class LogFiles(Component[list[LogPosition]]):
    incidental = ""

    def __init__(self, fit: FitState) -> None:
        super().__init__(fit)
        self._counted: dict[str, tuple[bytes, int, int]] = {}  # by path: header, bytes read, lines in them

    def state_dict(self) -> list[LogPosition]:
        positions = []
        for logger in _file_loggers(self.trainer):
            loggers.flush(logger)
            folder = _folder(logger)
            sizes = self._csv_lines(folder) if isinstance(logger, CSVLogger) else _event_sizes(folder)
            positions.append(LogPosition(kind=_kind(logger), version=logger.version, folder=folder, sizes=sizes))
        return positions

    def load_state_dict(self, state: list[LogPosition]) -> None:
        """Leave in each logger's folder what had been logged by then. What came later moves to `superseded/`."""
        self._counted.clear()
        for logger, position in _pairs(self.trainer, state):
            loggers.flush(logger)
            folder, sizes = _folder(logger), position["sizes"]
            present = [_CSV] if isinstance(logger, CSVLogger) else self.fit.earlier_event_files.get(folder, [])
            for name in dict.fromkeys([*present, *sizes]):
                mine = _read(f"{folder}/{name}")
                # A folder that was moved holds its own history. A new version gets a copy of the old one's.
                source = mine if folder == position["folder"] else _read(f"{position['folder']}/{name}") or mine
                _replace(folder, name, mine, _head(source, name, sizes.get(name, 0)))
                if folder == position["folder"] and _size(source, name) < sizes.get(name, 0):
                    warn_resume(
                        f"{folder}/{name} has lost part of what was logged up to the checkpoint. Lightning deletes a "
                        "CSVLogger's file if the logger is used before the Trainer is made: use it later."
                    )

    def _csv_lines(self, folder: str) -> dict[str, int]:
        filesystem, path = fsspec.core.url_to_fs(f"{folder}/{_CSV}")
        try:
            file = filesystem.open(path, "rb")
        except FileNotFoundError:  # `isfile` would take a server's error for this
            return {}
        with file:
            header = file.readline()
            known_header, offset, lines = self._counted.get(path, (header, 0, 0))
            if header != known_header:  # a new column makes the logger rewrite the file
                offset = lines = 0
            file.seek(offset)
            added = file.read()
        self._counted[path] = (header, offset + len(added), lines + added.count(b"\n"))
        return {_CSV: self._counted[path][2]}


def saved_versions(trainer: pl.Trainer, state: list[LogPosition]) -> list[LoggerVersion]:
    versions = [LoggerVersion(kind=position["kind"], version=position["version"]) for position in state]
    return versions + [
        LoggerVersion(kind=one.kind, version=one.id, label=one.label) for one in _trackers(trainer) if one.id
    ]


def continue_versions(trainer: pl.Trainer, saved: list[LoggerVersion]) -> None:
    """Go on in the saved run's `version_N`, or its run at W&B or MLflow, instead of starting the next one."""
    for logger, position in _pairs(trainer, saved):
        filesystem, root = fsspec.core.url_to_fs(logger.root_dir)
        if filesystem.isdir(f"{root}/version_{position['version']}"):
            loggers.continue_version(logger, position["version"])
    runs = [log for log in saved if "label" in log]
    for tracker in _trackers(trainer):
        alike = [log for log in runs if log["kind"] == tracker.kind]
        if not alike:
            continue
        runs.remove(run := next((log for log in alike if log["label"] == tracker.label), alike[0]))
        if tracker.is_chosen or tracker.id == run["version"]:
            continue
        if run["label"] != tracker.label:
            reason = f"That run was {run['label']}, and this one is {tracker.label}. To go on in it, keep the names"
        elif not tracker.continue_run(str(run["version"])):
            reason = tracker.obstacle
        else:
            continue
        warn_resume(f"Training resumes, but not in the checkpoint's {tracker.kind} run {run['version']}. {reason}.")


def hold_csv_files(trainer: pl.Trainer) -> None:
    """A CSVLogger deletes its version's file at its first use, which may come before a `fit` that resumes."""
    for logger in _file_loggers(trainer):
        if isinstance(logger, CSVLogger) and loggers.has_version(logger) and loggers.is_unused(logger):
            folder = _folder(logger)
            saved = [saver.dirpath or f"{folder}/checkpoints" for saver in callbacks_of(trainer, ModelCheckpoint)]
            if (rows := _read(f"{folder}/{_CSV}")) and any(list_folder(str(path)) for path in saved):
                loggers.keep_history(logger)
                guard_writes(logger)
                vars(logger)[_HELD] = _size(rows, _CSV)


def _drop_held_rows(logger: CSVLogger, lines: int) -> None:
    """A fresh run keeps only what this logger has written."""
    folder = _folder(logger)
    old = _read(f"{folder}/{_CSV}")
    rows = old.split(b"\n")
    own = io.StringIO(b"\n".join([rows[0], *rows[lines:]]).decode(), newline="")
    _replace(folder, _CSV, old, b"")
    logger.experiment.metrics[:0] = [{name: text for name, text in row.items() if text} for row in csv.DictReader(own)]


def prepare_logs(fit: FitState, *, fitting: bool, resuming: bool, searched: bool) -> None:
    """Call it before the loggers open their files, which would delete `metrics.csv` and add an event file."""
    trainer = fit.facade.trainer
    for tracker in _trackers(trainer) if fitting else []:
        tracker.start()
        tracker.begin_fit(may_repeat=resuming or (searched and tracker.is_chosen))
    for logger in _file_loggers(trainer):
        guard_writes(logger)
        held = vars(logger).pop(_HELD, None) if fitting else None
        if held and not resuming and isinstance(logger, CSVLogger):
            _drop_held_rows(logger, held)
        elif resuming and fitting:
            loggers.keep_history(logger)
            _tidy(folder := _folder(logger))
            fit.earlier_event_files[folder] = list(_event_sizes(folder))
        elif resuming and isinstance(logger, CSVLogger) and loggers.has_version(logger):
            loggers.keep_history(logger)


def _tidy(folder: str) -> None:
    """Clear away what a kill left half written."""
    for path in list_folder(folder):
        if path.endswith(UNFINISHED) and os.path.basename(path).startswith((f".{_CSV}", ".hparams.yaml")):
            _remove(path)
    rows = _read(f"{folder}/{_CSV}")
    _replace(folder, _CSV, rows, rows[: rows.rfind(b"\n") + 1])


def _trackers(trainer: pl.Trainer) -> list[Tracker]:
    return list(filter(None, map(tracker_of, trainer.loggers if trainer.is_global_zero else [])))


def _file_loggers(trainer: pl.Trainer) -> list[FileLogger]:
    return [logger for logger in trainer.loggers if trainer.is_global_zero and isinstance(logger, FileLogger)]


def _pairs(trainer: pl.Trainer, saved: list[Saved]) -> Iterator[tuple[FileLogger, Saved]]:
    """The n-th logger of a kind, with the n-th saved position of that kind."""
    for kind in ("csv", "tensorboard"):
        present = [logger for logger in _file_loggers(trainer) if _kind(logger) == kind]
        yield from zip(present, [position for position in saved if position["kind"] == kind], strict=False)


def _kind(logger: FileLogger) -> str:
    return "csv" if isinstance(logger, CSVLogger) else "tensorboard"


def _folder(logger: FileLogger) -> str:
    return str(logger.log_dir) if "://" in str(logger.log_dir) else os.path.abspath(logger.log_dir)


def _event_sizes(folder: str) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for path, is_folder in list_folder(folder).items():
        name = os.path.basename(path)
        if is_folder:  # `add_scalars` makes them
            sizes |= {f"{name}/{inner}": size for inner, size in _event_sizes(path).items()}
        elif _EVENTS in name:
            sizes[name] = fsspec.core.url_to_fs(path)[0].size(path)
    return sizes


def _read(url: str) -> bytes:
    filesystem, path = fsspec.core.url_to_fs(url)
    try:
        return filesystem.cat_file(path)
    except FileNotFoundError:
        return b""


def _size(content: bytes, name: str) -> int:
    return content.count(b"\n") if name == _CSV else len(content)


def _head(content: bytes, name: str, size: int) -> bytes:
    if name != _CSV:
        return content[:size]
    return b"".join(line + b"\n" for line in content.split(b"\n")[:-1][:size])


def _replace(folder: str, name: str, old: bytes, new: bytes) -> None:
    if old == new:
        return
    if not new.startswith(old):
        aside = f"{folder}/superseded/{uuid.uuid4().hex[:8]}-{os.path.basename(name).replace(_EVENTS, 'events')}"
        header = old.partition(b"\n")[0] + b"\n" if name == _CSV and new and old.startswith(new) else b""
        write_durably(aside, lambda file: file.write(header + old.removeprefix(new)))
    if new:
        write_durably(f"{folder}/{name}", lambda file: file.write(new))
    else:
        _remove(f"{folder}/{name}")


def _remove(url: str) -> None:
    filesystem, path = fsspec.core.url_to_fs(url)
    filesystem.rm_file(path)
