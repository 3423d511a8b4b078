"""The private parts of the CSV and TensorBoard loggers: their versions, writers and files."""

import csv
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from fsspec import AbstractFileSystem

from restrike.compat import lightning
from restrike.compat.lightning import pl

CSVLogger = pl.loggers.CSVLogger
TensorBoardLogger = pl.loggers.TensorBoardLogger
CSVWriter = lightning.CSVWriter
FileLogger = CSVLogger | TensorBoardLogger


def numbers_versions(logger: pl.loggers.Logger) -> bool:
    """Whether its version is the user's, or else the next free number."""
    return getattr(type(logger), "version", None) in (CSVLogger.version, TensorBoardLogger.version)


def may_have_earlier_versions(logger: pl.loggers.Logger, existing: list[int]) -> tuple[bool, bool]:
    """Whether the logger numbered its version by itself, as far as can be told, and whether it has done so yet."""
    if isinstance(logger, FileLogger) and numbers_versions(logger) and not has_version(logger):
        return True, False
    version = logger.version
    following = 1 + max((number for number in existing if number != version), default=-1)
    return version is not None and version in (following, lightning.SLURMEnvironment.job_id()), True


def continue_version(logger: FileLogger, version: int | str) -> None:
    """Have a logger that has not chosen its version take an earlier one."""
    if logger._version is None:
        logger._version = version


def has_version(logger: FileLogger) -> bool:
    return logger._version is not None


def is_unused(logger: FileLogger) -> bool:
    return logger._experiment is None


class _AppendingWriter(lightning.CSVWriter):
    def _check_log_dir_exists(self) -> None:
        """Lightning's deletes `metrics.csv` here."""

    def save(self) -> None:
        if self.hparams or self.metrics:  # else Lightning 2.3 would empty `hparams.yaml` when a resume is refused
            super().save()


def keep_history(logger: FileLogger) -> None:
    if isinstance(logger, TensorBoardLogger):
        logger._default_hp_metric = False  # the run that is resumed has logged it
    elif logger._experiment is None and type(logger).experiment is CSVLogger.experiment:
        logger._fs.makedirs(logger.log_dir, exist_ok=True)
        logger._experiment = _AppendingWriter(log_dir=logger.log_dir)


def read_columns(writer: lightning.CSVWriter) -> None:
    """Have the rows that wait to be saved follow the file's header."""
    if writer.metrics and type(writer).save in (CSVWriter.save, _AppendingWriter.save):
        writer.metrics_keys = []
        with suppress(FileNotFoundError), writer._fs.open(writer.metrics_file_path, "rb") as file:
            writer.metrics_keys = next(csv.reader(io.TextIOWrapper(file, newline="")), [])


@contextmanager
def wrapping_filesystem(writer: lightning.CSVWriter, wrap: Callable[[AbstractFileSystem], object]) -> Iterator[None]:
    filesystem = writer._fs
    writer._fs = wrap(filesystem)
    try:
        yield
    finally:
        writer._fs = filesystem


def uploads_checkpoints(logger: pl.loggers.Logger) -> bool:
    """Whether it may read a file as soon as ModelCheckpoint has saved it. W&B and MLflow do with `log_model`."""
    idle = (pl.loggers.Logger.after_save_checkpoint, TensorBoardLogger.after_save_checkpoint)
    return type(logger).after_save_checkpoint not in idle and bool(getattr(logger, "_log_model", True))


def flush(logger: FileLogger) -> None:
    if logger._experiment is not None:
        logger.experiment.flush() if isinstance(logger, TensorBoardLogger) else logger.save()
