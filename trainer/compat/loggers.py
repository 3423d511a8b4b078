"""The private parts of the CSV and TensorBoard loggers: their versions, writers and files."""

import csv
import io

import fsspec

from restrike.compat import lightning
from restrike.compat.lightning import pl

CSVLogger = pl.loggers.CSVLogger
TensorBoardLogger = pl.loggers.TensorBoardLogger
FileLogger = CSVLogger | TensorBoardLogger


def may_have_earlier_versions(logger: pl.loggers.Logger, existing: list[int]) -> tuple[bool, bool]:
    """Whether the logger numbered its version by itself, as far as can be told, and whether it has done so yet."""
    version = logger._version if isinstance(logger, FileLogger) else logger.version
    following = 1 + max((number for number in existing if number != version), default=-1)
    return version in (None, following, lightning.SLURMEnvironment.job_id()), version is not None


def continue_version(logger: FileLogger, version: int | str) -> None:
    """Have a logger that has not chosen its version take an earlier one."""
    if logger._version is None:
        logger._version = version


class _AppendingWriter(lightning.CSVWriter):
    def _check_log_dir_exists(self) -> None:
        """Lightning's deletes `metrics.csv` here."""
        read_columns(self)


def keep_history(logger: FileLogger) -> None:
    if isinstance(logger, TensorBoardLogger):
        logger._default_hp_metric = False  # the run that is resumed has logged it
    elif logger._experiment is None and type(logger).experiment is CSVLogger.experiment:
        logger._fs.makedirs(logger.log_dir, exist_ok=True)
        logger._experiment = _AppendingWriter(log_dir=logger.log_dir)


def read_columns(writer: lightning.CSVWriter) -> None:
    filesystem, path = fsspec.core.url_to_fs(writer.metrics_file_path)
    if filesystem.isfile(path):
        with filesystem.open(path, "rb") as file:
            writer.metrics_keys = next(csv.reader(io.TextIOWrapper(file, newline="")), [])


def uploads_checkpoints(logger: pl.loggers.Logger) -> bool:
    """Whether it may read a file as soon as ModelCheckpoint has saved it. W&B and MLflow do with `log_model`."""
    idle = (pl.loggers.Logger.after_save_checkpoint, TensorBoardLogger.after_save_checkpoint)
    return type(logger).after_save_checkpoint not in idle and bool(getattr(logger, "_log_model", True))


def flush(logger: FileLogger) -> None:
    if logger._experiment is not None:
        logger.experiment.flush() if isinstance(logger, TensorBoardLogger) else logger.save()
