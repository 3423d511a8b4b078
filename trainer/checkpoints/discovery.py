"""Which checkpoint `ckpt_path="auto"` takes."""

import contextlib
import os
from dataclasses import dataclass

from restrike.checkpoints.files import FileStore
from restrike.checkpoints.logger_folders import logger_folders
from restrike.checkpoints.logger_folders import save_folder as save_folder
from restrike.checkpoints.store import CheckpointStore, DamagedCheckpointError, NoIntactCheckpointError
from restrike.compat.callbacks import ModelCheckpoint, callbacks_of
from restrike.compat.lightning import pl
from restrike.data.errors import warn_resume
from restrike.state.schema import KEY, LoggerVersion

STORES: list[CheckpointStore] = [FileStore()]  # one of each kind, for reading without a Trainer


@dataclass(frozen=True, kw_only=True)
class Candidate:
    path: str
    written: float
    run: str | None
    progress: tuple[int, ...]
    logs: list[LoggerVersion]


def store_of(trainer: pl.Trainer) -> CheckpointStore:
    """The one that its plugin has chosen. What a plain `CheckpointIO` writes is searched as ordinary files."""
    chosen = trainer.strategy.checkpoint_io
    chosen = getattr(chosen, "checkpoint_io", chosen)  # inside Lightning's AsyncCheckpointIO
    return chosen if isinstance(chosen, CheckpointStore) else FileStore()


def store_holding(path: str) -> CheckpointStore:
    """The one that can read `path`. If none can, the default one, whose error then says why."""
    return next((store for store in STORES if store.holds(path)), FileStore())


def explicit_folders(trainer: pl.Trainer) -> list[str]:
    """Each ModelCheckpoint's `dirpath`. Call it before `setup`, in which those without one choose their own."""
    return list(dict.fromkeys(str(saver.dirpath) for saver in callbacks_of(trainer, ModelCheckpoint) if saver.dirpath))


def find_checkpoint(trainer: pl.Trainer, explicit: list[str]) -> Candidate | None:
    """The most advanced intact checkpoint of the run that wrote last, or None if there is no file at all."""
    store, savers = store_of(trainer), callbacks_of(trainer, ModelCheckpoint)
    endings = (".ckpt", *(saver.FILE_EXTENSION for saver in savers))
    # A slash in a file name makes a folder. Any deeper one holds somebody else's files.
    depth = 1 + max(((saver.filename or "").count("/") for saver in savers), default=0)

    def checkpoints_in(folder: str) -> dict[str, float]:
        listed = store.list_checkpoints(folder, endings=endings, depth=depth)
        return {path: written for path, written in listed.items() if not os.path.basename(path).startswith(".")}

    def logs_of(path: str) -> list[LoggerVersion]:
        with contextlib.suppress(DamagedCheckpointError):
            return candidate.logs if (candidate := _candidate(store, path, 0)) else []
        return []

    folders = explicit or logger_folders(trainer, checkpoints_in, logs_of)
    candidates, damaged = [], []
    for folder in folders:
        store.remove_unfinished(folder, depth=depth)
        for path, written in checkpoints_in(folder).items():
            try:
                candidates.append(_candidate(store, path, written))
            except DamagedCheckpointError as error:
                damaged.append(error.problem)
    resumable = [candidate for candidate in candidates if candidate is not None]
    last_run = max(resumable, key=lambda candidate: candidate.written).run if resumable else None
    found = None
    for candidate in sorted(resumable, key=lambda one: (one.progress, one.written), reverse=True):
        try:
            if candidate.run == last_run:
                store.verify(candidate.path)
                found = candidate
                break
        except DamagedCheckpointError as error:
            damaged.append(error.problem)
    if found is None and damaged:
        raise NoIntactCheckpointError(damaged)
    if found is None and candidates:
        warn_resume(f"The checkpoints in {', '.join(folders)} hold only weights, so training starts afresh.")
    for problem in damaged:
        warn_resume(f"{problem}. It is skipped.")
    return found


def _candidate(store: CheckpointStore, path: str, written: float) -> Candidate | None:
    """None if training cannot resume from it."""
    with store.open(path) as contents:
        checkpoint = contents.checkpoint
    if not isinstance(checkpoint, dict) or "optimizer_states" not in checkpoint:
        return None
    ours = checkpoint.get(KEY, {})
    progress = (checkpoint["global_step"], *ours.get("progress", ()))
    return Candidate(path=path, written=written, run=ours.get("run"), progress=progress, logs=ours.get("logs", []))
