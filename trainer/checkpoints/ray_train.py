"""In a worker of Ray Train, checkpoints are saved to the worker's own disk, and Ray keeps them."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from restrike.checkpoints import discovery
from restrike.checkpoints.background import wait_for_files
from restrike.checkpoints.connector import AUTO
from restrike.compat.callbacks import all_callbacks
from restrike.compat.lightning import CheckpointPath, TrainerFn, pl, rank_zero_info
from restrike.data.errors import ResumeError
from restrike.durable import is_inside
from restrike.state.log_files import continue_versions

if TYPE_CHECKING:
    from ray.train import Checkpoint

FILE_NAME = "checkpoint.ckpt"  # as Ray's own callback calls it


def is_worker() -> bool:
    if (train := sys.modules.get("ray.train")) is None:
        return False
    try:
        train.get_context().get_world_rank()
    except (RuntimeError, DeprecationWarning):  # Ray raises the second in a trial of Tune
        return False
    return True


@contextlib.contextmanager
def saving(trainer: pl.Trainer, path: str | os.PathLike[str]) -> Iterator[None]:
    """What a callback is about to report must be complete, and each worker's shards must be in its own folder."""
    if not any(folder and is_inside(str(path), folder) for folder in _report_folders(trainer)):
        yield
        return
    if store := discovery.shared_store(trainer):
        store.separate_folders = True
    try:
        yield
        wait_for_files(trainer, on_every_rank=True)
    finally:
        if store:
            store.separate_folders = False


@contextlib.contextmanager
def resolving_auto(trainer: pl.Trainer, given: CheckpointPath) -> Iterator[CheckpointPath]:
    """On every rank. Turns "auto" into Ray's latest checkpoint, or None, unless folders are to be searched."""
    if given != AUTO or not is_worker():
        yield given
        return
    latest, explicit = sys.modules["ray.train"].get_checkpoint(), discovery.explicit_folders(trainer)
    is_reported, fitting = bool(_report_folders(trainer)), trainer.state.fn == TrainerFn.FITTING
    with latest.as_directory() if latest else contextlib.nullcontext() as folder:
        path = folder and _checkpoint_in(folder, latest, is_expected=is_reported)
        if not path and is_reported and fitting and not explicit:  # a default folder is on one node only
            rank_zero_info('ckpt_path="auto": Ray has no checkpoint of this run, so training starts afresh.')
            yield None
        elif not path or (explicit and _has_gone_on(trainer, path, explicit)):
            yield given
        else:
            if fitting and trainer.is_global_zero:
                continue_versions(trainer, discovery.read_candidate(discovery.store_of(trainer), path).logs)
            yield path


def _report_folders(trainer: pl.Trainer) -> list[str]:
    """Ray's own callback and ours both have this attribute."""
    folders = (getattr(one, "tmpdir_prefix", None) for one in all_callbacks(trainer))
    return [folder for folder in folders if isinstance(folder, str)]


def _checkpoint_in(folder: str, latest: "Checkpoint", *, is_expected: bool) -> str | None:
    names = sorted(name for name in os.listdir(folder) if name.endswith(".ckpt"))
    if FILE_NAME in names or len(names) == 1:
        return os.path.join(folder, FILE_NAME if FILE_NAME in names else names[0])
    if names or is_expected:
        raise ResumeError(
            f"Ray's latest checkpoint, {latest.path}, has no {FILE_NAME} to resume from. Pass a `ckpt_path`, or start "
            "afresh under another RunConfig(name=...)."
        )
    return None


def _has_gone_on(trainer: pl.Trainer, path: str, folders: list[str]) -> bool:
    """Whether a ModelCheckpoint has saved a later step of the same run."""
    from ray.train.collective import broadcast_from_rank_zero

    answer = False
    if trainer.is_global_zero:
        with discovery.store_of(trainer).open(path) as contents:
            search = discovery.Search(trainer, trainer.lightning_module, folders)
            answer = search.has_gone_on_from(path, contents.checkpoint)
    return bool(broadcast_from_rank_zero(answer))
