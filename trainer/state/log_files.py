"""Keeps the CSV and TensorBoard logs in step with a resumed run: all up to the checkpoint, and nothing twice."""

import os
import uuid
from collections.abc import Iterator
from typing import TypeVar

import fsspec

from restrike.compat import loggers
from restrike.compat.lightning import pl
from restrike.compat.loggers import CSVLogger, FileLogger
from restrike.durable import write_durably
from restrike.state.component import Component
from restrike.state.fit_state import FitState
from restrike.state.schema import LoggerVersion

_CSV = "metrics.csv"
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
            if isinstance(logger, CSVLogger):
                loggers.read_columns(logger.experiment)

    @staticmethod
    def versions(state: list[LogPosition]) -> list[LoggerVersion]:
        return [LoggerVersion(kind=position["kind"], version=position["version"]) for position in state]

    def _csv_lines(self, folder: str) -> dict[str, int]:
        filesystem, path = fsspec.core.url_to_fs(f"{folder}/{_CSV}")
        if not filesystem.isfile(path):
            return {}
        with filesystem.open(path, "rb") as file:
            header = file.readline()
            known_header, offset, lines = self._counted.get(path, (header, 0, 0))
            if header != known_header:  # a new column makes the logger rewrite the file
                offset = lines = 0
            file.seek(offset)
            added = file.read()
        self._counted[path] = (header, offset + len(added), lines + added.count(b"\n"))
        return {_CSV: self._counted[path][2]}


def continue_versions(trainer: pl.Trainer, saved: list[LoggerVersion]) -> None:
    """Go on in the saved run's `version_N`, instead of starting the next one."""
    for logger, position in _pairs(trainer, saved):
        filesystem, root = fsspec.core.url_to_fs(logger.root_dir)
        if filesystem.isdir(f"{root}/version_{position['version']}"):
            loggers.continue_version(logger, position["version"])


def keep_existing_logs(fit: FitState) -> None:
    """Call it before the loggers open their files, which would delete `metrics.csv` and add an event file."""
    for logger in _file_loggers(fit.facade.trainer):
        loggers.keep_history(logger)
        fit.earlier_event_files[_folder(logger)] = list(_event_sizes(_folder(logger)))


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
    filesystem, root = fsspec.core.url_to_fs(folder)
    files = filesystem.find(root, detail=True) if filesystem.isdir(root) else {}  # `add_scalars` makes sub-folders
    return {path[len(root) + 1 :]: about["size"] for path, about in files.items() if _EVENTS in os.path.basename(path)}


def _read(url: str) -> bytes:
    filesystem, path = fsspec.core.url_to_fs(url)
    return filesystem.cat_file(path) if filesystem.isfile(path) else b""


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
        filesystem, path = fsspec.core.url_to_fs(f"{folder}/{name}")
        filesystem.rm_file(path)
