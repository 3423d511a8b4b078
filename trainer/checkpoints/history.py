"""Keeps the CSV and TensorBoard logs in step with a resumed run: all up to the checkpoint, and nothing twice."""

import os
import uuid
from typing import Any

import fsspec

from restrike.compat import loggers
from restrike.compat.lightning import pl
from restrike.compat.loggers import CSVLogger, TensorBoardLogger
from restrike.durable import write_durably

_CSV = "metrics.csv"
_EVENTS = "tfevents"  # TensorBoard reads every file with this in its name


class History:
    """A position is how many lines `metrics.csv` had, or how many bytes each event file had."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer = trainer
        self._counted: dict[str, tuple[bytes, int, int]] = {}  # by path: header, bytes read, lines in them
        self._earlier_events: dict[str, list[str]] = {}

    def position(self) -> list[dict[str, Any]]:
        positions = []
        for logger in self._loggers():
            loggers.flush(logger)
            folder = _folder(logger)
            sizes = self._csv_lines(folder) if isinstance(logger, CSVLogger) else _event_sizes(folder)
            positions.append({"kind": _kind(logger), "version": logger.version, "folder": folder, "sizes": sizes})
        return positions

    def continue_in_place(self, saved: list[dict[str, Any]]) -> None:
        """Go on in the saved run's `version_N`, instead of starting the next one."""
        for logger, position in self._pairs(saved):
            filesystem, root = fsspec.core.url_to_fs(logger.root_dir)
            if position is not None and filesystem.isdir(f"{root}/version_{position['version']}"):
                loggers.continue_version(logger, position["version"])

    def protect(self) -> None:
        """Before the loggers open their files."""
        for logger in self._loggers():
            loggers.keep_history(logger)
            self._earlier_events[_folder(logger)] = list(_event_sizes(_folder(logger)))

    def rewind(self, saved: list[dict[str, Any]]) -> None:
        """Leave in each logger's folder what had been logged at `saved`. What came later moves to `superseded/`."""
        self._counted.clear()
        for logger, position in self._pairs(saved):
            if position is None:
                continue
            loggers.flush(logger)
            folder, sizes = _folder(logger), position["sizes"]
            present = [_CSV] if isinstance(logger, CSVLogger) else self._earlier_events.get(folder, [])
            for name in dict.fromkeys([*present, *sizes]):
                mine = _read(f"{folder}/{name}")
                # A folder that was moved holds its own history. A new version gets a copy of the old one's.
                source = mine if folder == position["folder"] else _read(f"{position['folder']}/{name}") or mine
                _replace(folder, name, mine, _head(source, name, sizes.get(name, 0)))
            if isinstance(logger, CSVLogger):
                loggers.read_columns(logger.experiment)

    def _loggers(self) -> list[Any]:
        present = self._trainer.loggers if self._trainer.is_global_zero else []
        return [logger for logger in present if isinstance(logger, CSVLogger | TensorBoardLogger)]

    def _pairs(self, saved: list[dict[str, Any]]) -> list[tuple[Any, dict[str, Any] | None]]:
        by_kind = {kind: iter([one for one in saved if one["kind"] == kind]) for kind in ("csv", "tensorboard")}
        return [(logger, next(by_kind[_kind(logger)], None)) for logger in self._loggers()]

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


def _kind(logger: Any) -> str:
    return "csv" if isinstance(logger, CSVLogger) else "tensorboard"


def _folder(logger: Any) -> str:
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
