"""Makes the CSV and TensorBoard loggers replace a file in one step. Lightning empties it first, and then writes."""

import contextlib
import io
import os
from collections.abc import Iterator
from functools import partial
from typing import IO

import fsspec

from restrike.compat import loggers
from restrike.compat.loggers import CSVLogger, FileLogger
from restrike.durable import UNFINISHED, write_durably


def guard_writes(logger: FileLogger) -> None:
    for method in ("save", "log_hyperparams"):  # every write goes through one of them
        vars(logger).setdefault(method, partial(_guarded, logger, method))


def _guarded(logger: FileLogger, method: str, /, *args: object, **kwargs: object) -> None:
    with contextlib.ExitStack() as stack:
        if not isinstance(logger, CSVLogger):
            if not os.path.exists(os.path.join(logger.log_dir, logger.NAME_HPARAMS_FILE)):  # it is written only once
                stack.enter_context(_renaming_hparams(logger))
        elif isinstance(writer := logger.experiment, loggers.CSVWriter):
            stack.enter_context(_renaming_hparams(writer))
            stack.enter_context(loggers.wrapping_filesystem(writer, _DurableFileSystem))
            loggers.read_columns(writer)  # a resume, or an evaluation in another process, may have changed them
        getattr(type(logger), method)(logger, *args, **kwargs)


@contextlib.contextmanager
def _renaming_hparams(owner: loggers.CSVWriter | loggers.TensorBoardLogger) -> Iterator[None]:
    name = owner.NAME_HPARAMS_FILE
    if "://" in owner.log_dir or name.endswith(UNFINISHED):  # an upload is whole or absent; the calls may nest
        yield
        return
    owner.NAME_HPARAMS_FILE = f".{name}.{os.getpid()}{UNFINISHED}"
    unfinished = os.path.join(owner.log_dir, owner.NAME_HPARAMS_FILE)
    try:
        yield
    finally:
        owner.NAME_HPARAMS_FILE = name
    with contextlib.suppress(FileNotFoundError):
        os.replace(unfinished, os.path.join(owner.log_dir, name))


class _DurableFileSystem:
    def __init__(self, filesystem: fsspec.AbstractFileSystem) -> None:
        self._filesystem = filesystem

    def __getattr__(self, name: str) -> object:
        return getattr(self._filesystem, name)

    def open(self, path: str, mode: str = "rb", **options: str) -> contextlib.AbstractContextManager[IO[str]]:
        return _replacing(path, options) if mode == "w" else self._filesystem.open(path, mode, **options)


@contextlib.contextmanager
def _replacing(path: str, options: dict[str, str]) -> Iterator[IO[str]]:
    content = io.BytesIO()
    with io.TextIOWrapper(content, options.get("encoding"), newline=options.get("newline")) as text:
        yield text
        text.flush()
        write_durably(path, lambda file: file.write(content.getvalue()))
