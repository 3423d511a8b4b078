"""The folders in which a run's checkpoints are, as its logger decides them."""

import os
import re
from collections.abc import Callable

import fsspec

from restrike.compat.lightning import pl
from restrike.compat.loggers import may_have_earlier_versions


def save_folder(trainer: pl.Trainer, explicit: list[str]) -> str:
    """Where this run's checkpoints go, as `ModelCheckpoint` would have it."""
    if explicit:
        return explicit[0]
    if trainer.logger is None:
        return os.path.join(trainer.default_root_dir, "checkpoints")
    version = trainer.logger.version
    return os.path.join(
        _versions_root(trainer), version if isinstance(version, str) else f"version_{version}", "checkpoints"
    )


def logger_folders(trainer: pl.Trainer, checkpoints_in: Callable[[str], dict[str, float]]) -> list[str]:
    """The folders that "auto" searches when no ModelCheckpoint has a `dirpath`."""
    logger = trainer.logger
    if logger is None:
        return [save_folder(trainer, [])]
    filesystem, root = fsspec.core.url_to_fs(_versions_root(trainer))
    names = filesystem.ls(root, detail=False) if filesystem.isdir(root) else []
    numbers = [int(match[1]) for name in names if (match := re.search(r"/version_(\d+)/?$", name))]
    search_all, version_is_set = may_have_earlier_versions(logger, numbers)
    if version_is_set and (not search_all or checkpoints_in(save_folder(trainer, []))):
        return [save_folder(trainer, [])]
    return [os.path.join(_versions_root(trainer), f"version_{number}", "checkpoints") for number in numbers]


def _versions_root(trainer: pl.Trainer) -> str:
    assert trainer.logger is not None
    return os.path.join(trainer.logger.save_dir or trainer.default_root_dir, str(trainer.logger.name))
