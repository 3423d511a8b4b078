"""Which checkpoint `ckpt_path="auto"` takes."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace

from restrike.checkpoints.files import FileStore
from restrike.checkpoints.finite import FiniteCheck
from restrike.checkpoints.logger_folders import logger_folders
from restrike.checkpoints.logger_folders import save_folder as save_folder
from restrike.checkpoints.sharded import ShardedStore
from restrike.checkpoints.shards import layout
from restrike.checkpoints.store import Checkpoint, CheckpointStore, DamagedCheckpointError, NoIntactCheckpointError
from restrike.compat.callbacks import ModelCheckpoint, callbacks_of
from restrike.compat.lightning import pl
from restrike.data.errors import warn_resume
from restrike.durable import full_name, is_inside
from restrike.state.schema import KEY, LoggerVersion
from restrike.state.setup import early_differences

STORES: list[CheckpointStore] = [FileStore()]  # one of each kind, for reading without a Trainer
_ATTEMPTS = 10


@dataclass(frozen=True, kw_only=True)
class Candidate:
    path: str
    folder: str = ""  # the one in which it was found
    written: float = 0.0
    run: str | None
    progress: tuple[int, ...]
    logs: list[LoggerVersion]
    can_resume: bool = True  # False if it holds only weights, or was saved after an error
    after_error: bool = False
    after_evaluation: bool = False
    is_finite: bool | None = None  # None if the file does not say
    rotates: bool = False
    replaces: dict[str, list[str]] = field(default_factory=dict)


def store_of(trainer: pl.Trainer) -> CheckpointStore:
    """The one that its plugin has chosen. What a plain `CheckpointIO` writes is searched as ordinary files."""
    chosen = trainer.strategy.checkpoint_io
    chosen = getattr(chosen, "checkpoint_io", chosen)  # inside Lightning's AsyncCheckpointIO
    return chosen if isinstance(chosen, CheckpointStore) else FileStore()


def shared_store(trainer: pl.Trainer) -> ShardedStore | None:
    """The plugin's store, if several ranks write and read its checkpoints."""
    store = store_of(trainer)
    return store if isinstance(store, ShardedStore) and trainer.world_size > 1 else None


def store_holding(path: str) -> CheckpointStore:
    """The one that can read `path`. If none can, the default one, whose error then says why."""
    return next((store for store in STORES if store.holds(path)), FileStore())


def explicit_folders(trainer: pl.Trainer) -> list[str]:
    """Each ModelCheckpoint's `dirpath`. Call it before `setup`, in which those without one choose their own."""
    return list(dict.fromkeys(str(saver.dirpath) for saver in callbacks_of(trainer, ModelCheckpoint) if saver.dirpath))


def depth_of(trainer: pl.Trainer) -> int:
    """A slash in a file name makes a folder. Any deeper one holds somebody else's files."""
    return 1 + max(((saver.filename or "").count("/") for saver in callbacks_of(trainer, ModelCheckpoint)), default=0)


class Search:
    """It only reads, and a live job may be writing and deleting files meanwhile."""

    def __init__(self, trainer: pl.Trainer, module: pl.LightningModule, explicit: list[str]) -> None:
        self._trainer, self._module, self._explicit, self._store = trainer, module, explicit, store_of(trainer)
        savers = callbacks_of(trainer, ModelCheckpoint)
        self._endings = (".ckpt", *(saver.FILE_EXTENSION for saver in savers))
        self._folders: list[str] = []
        self._kept, self._kept_path = ExitStack(), ""
        self._is_finite: dict[str, bool] = {}  # by the path of a folder, as the ranks have found
        self.files: list[Candidate] = []
        self.damaged: dict[str, str] = {}  # the problem, by path

    def choose(self, stack: ExitStack) -> Candidate | None:
        """This run's most advanced intact checkpoint, if it has any. It stays open until `stack` is closed."""
        stack.enter_context(self._kept)
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                self.read_folders(keeps_only_file=True)
                found = self._best_intact()
                break
            except FileNotFoundError:  # a live job has replaced it with a newer one
                if not attempts_left:
                    raise
        return self._reported(found, list(self.damaged.values()))

    def choose_again(self, path: str, damage: DamagedCheckpointError | None) -> Candidate | None:
        """The ranks have read the folder that was chosen, and found `damage` or else weights that are not finite."""
        known = set(self.damaged)
        if damage is None:
            self._is_finite[path] = False
        else:
            self.files, self.damaged[path] = [file for file in self.files if file.path != path], damage.problem
        found = self._best_intact()
        return self._reported(found, [problem for one, problem in self.damaged.items() if one not in known])

    def _reported(self, found: Candidate | None, problems: list[str]) -> Candidate | None:
        if found is None and self.damaged:
            raise NoIntactCheckpointError(list(self.damaged.values()))
        later = [one for one in self.files if one.after_error and (not found or one.progress[0] > found.progress[0])]
        if later:
            warn_resume(
                f'ckpt_path="auto" {f"takes {found.path}" if found else "starts afresh"}, since {later[-1].path} was '
                "saved after an error and lacks the ranks' state. To go on from it, not bit for bit, pass its path."
            )
        elif found is None and self.files:
            warn_resume(f"The checkpoints in {', '.join(self._folders)} hold only weights, so training starts afresh.")
        for problem in problems:
            warn_resume(f"{problem}. It is skipped.")
        if found is not None:
            _explain(found, [file for file in self.files if file.can_resume])
        return found

    def logs_of_this_run(self) -> list[LoggerVersion]:
        """It reads no file whole."""
        self.read_folders()
        files = self._resumable(self._this_run())
        return max(files, key=_preference).logs if files else []

    def has_gone_on_from(self, path: str, checkpoint: Checkpoint) -> bool:
        """Whether the folders hold a later, finite file of the run that saved `checkpoint` at `path`."""
        start = _describe(path, checkpoint)
        times = {file: time for folder in self._explicit for file, time in self._checkpoints_in(folder).items()}
        since = next((time for file, time in times.items() if os.path.basename(file) == os.path.basename(path)), 0)
        for file in sorted((file for file in times if times[file] >= since), key=times.__getitem__, reverse=True):
            with suppress(DamagedCheckpointError):
                other = read_candidate(self._store, file)
                if other.run == start.run and other.progress[0] > start.progress[0] and not _flaw(other):
                    return True
        return False

    def read_folders(self, *, keeps_only_file: bool = False) -> None:
        self._folders = list(self._explicit)
        if not self._explicit or not all(saver.dirpath for saver in callbacks_of(self._trainer, ModelCheckpoint)):
            defaults = logger_folders(self._trainer, self._checkpoints_in, self._logs_of)
            self._folders += [one for one in defaults if full_name(one) not in map(full_name, self._explicit)]
        listed = [(folder, *file) for folder in self._folders for file in self._checkpoints_in(folder).items()]
        self.files, self.damaged = [], {}
        for folder, path, written in listed:
            with self._noting_damage(path):
                if keeps_only_file and len(listed) == 1:
                    self._keep_open(path)
                self.files.append(replace(read_candidate(self._store, path), folder=folder, written=written))
        if self._explicit:
            self._leave_out_other_experiments()

    def file_at(self, path: str) -> Candidate | None:
        return next((file for file in self.files if full_name(file.path) == full_name(path)), None)

    def _leave_out_other_experiments(self) -> None:
        """Experiments may share the logger's folders, and be told apart only by another callback's `dirpath`."""
        runs = {file.run for file in self.files if file.run and file.folder in self._explicit}
        others = {(file.folder, file.run): file for file in self.files if file.can_resume and file.run not in runs}
        folders = {*self._explicit, *(file.folder for file in self.files if file.run in runs)}
        folders |= {one.folder for one in others.values() if one.folder not in folders and self._names_our_folder(one)}
        self.files = [file for file in self.files if file.folder in folders]
        self.damaged = {
            path: problem for path, problem in self.damaged.items() if any(is_inside(path, one) for one in folders)
        }

    def _names_our_folder(self, file: Candidate) -> bool:
        with suppress(DamagedCheckpointError), self._store.open(file.path) as contents:
            states = [one for one in contents.checkpoint.get("callbacks", {}).values() if isinstance(one, dict)]
            return any(state.get("dirpath") in self._explicit for state in states)
        return False

    def _checkpoints_in(self, folder: str) -> dict[str, float]:
        listed = self._store.list_checkpoints(folder, endings=self._endings, depth=depth_of(self._trainer))
        return {path: written for path, written in listed.items() if not os.path.basename(path).startswith(".")}

    def _logs_of(self, path: str) -> list[LoggerVersion]:
        with suppress(DamagedCheckpointError):
            return read_candidate(self._store, path).logs
        return []

    def _resumable(self, run: str | None) -> list[Candidate]:
        return [file for file in self.files if file.can_resume and file.run == run]

    def _best_intact(self) -> Candidate | None:
        run = self._this_run()
        while options := self._resumable(run):
            best = max(options, key=_preference)
            self.files.remove(best)
            with self._noting_damage(best.path):
                self._keep_open(best.path)
                # One rank would take long to read all shards, so all ranks do that once they are connected.
                is_left_to_ranks = shared_store(self._trainer) is not None and layout.is_at(best.path)
                if not is_left_to_ranks:
                    self._store.verify(best.path)
                # Its notes may be missing, or somebody may have edited the rest.
                with self._store.open(best.path) as contents:
                    read = _describe(best.path, contents.checkpoint)
                    if read.is_finite is None and is_left_to_ranks:
                        read = replace(read, is_finite=self._is_finite.get(best.path))
                    elif read.is_finite is None and read.can_resume:
                        bad = FiniteCheck(self._module).first_bad(contents.checkpoint["state_dict"])
                        read = replace(read, is_finite=bad is None)
                self.files.append(read := replace(read, folder=best.folder, written=best.written))
                if read.can_resume and _preference(read) >= _preference(best):
                    return read
        return None

    def _this_run(self) -> str | None:
        """The most advanced one, unless it had another set-up and a run with this one has written since.

        If it had another module class, an earlier run with this set-up will do too.
        """
        files = sorted((file for file in self.files if file.can_resume), key=_preference)
        if not files:
            return None
        first, *others = sorted({file.run: file for file in files}.values(), key=_preference, reverse=True)
        others = [file for file in others if not file.after_evaluation]
        if others and (differences := self._differences(first)):
            rivals = (file for file in others if file.written >= first.written or "module" in differences)
            first = next((file for file in rivals if not self._differences(file)), first)
        return first.run

    def _differences(self, file: Candidate) -> set[str]:
        with suppress(DamagedCheckpointError), self._store.open(file.path) as contents:
            return early_differences(self._module, contents.checkpoint)
        return set()

    def _keep_open(self, path: str) -> None:
        if path != self._kept_path:
            self._kept_path = ""
            self._kept.close()
            self._kept.enter_context(self._store.keeping_open(path))
            self._kept_path = path

    @contextmanager
    def _noting_damage(self, path: str) -> Iterator[None]:
        try:
            yield
        except DamagedCheckpointError as error:
            self.damaged[path] = error.problem


def read_candidate(store: CheckpointStore, path: str) -> Candidate:
    if isinstance(start := store.read_start(path), dict) and "file" in start:
        return _describe(path, {KEY: start, "global_step": start["file"]["step"], "optimizer_states": True})
    with store.open(path) as contents:
        return _describe(path, contents.checkpoint)


def _describe(path: str, checkpoint: object) -> Candidate:
    if not isinstance(checkpoint, dict):
        checkpoint = {}
    ours = checkpoint.get(KEY, {})
    notes = ours.get("file", {})
    return Candidate(
        path=path,
        run=ours.get("run"),
        progress=(checkpoint.get("global_step", 0), *ours.get("progress", ())),
        logs=ours.get("logs", []),
        can_resume="optimizer_states" in checkpoint and not ours.get("after_error"),
        after_error=ours.get("after_error", False),
        after_evaluation=ours.get("after_evaluation", not (ours.get("ranks") or checkpoint.get("optimizer_states"))),
        is_finite=notes.get("is_finite"),
        rotates=notes.get("rotates", False),
        replaces=notes.get("replaces", {}),
    )


def _preference(file: Candidate) -> tuple[object, ...]:
    return not file.after_evaluation, file.is_finite is not False, file.progress, file.written


def _flaw(file: Candidate) -> str | None:
    if file.after_evaluation:
        return "was saved after `validate`, `test` or `predict`, so its weights may not go with the rest of its state"
    return "holds NaN or infinite weights" if file.is_finite is False else None


def _explain(found: Candidate, files: list[Candidate]) -> None:
    """Warn of what the user may have expected to be taken instead."""
    taken = f'ckpt_path="auto" takes {found.path}, at step {found.progress[0]}'
    if flaw := _flaw(found):
        warn_resume(f"{taken}, although it {flaw}. This run has no better file. To start afresh, move it away.")
    rivals = [
        file
        for file in files
        if file.progress > found.progress
        or (file.run != found.run and file.written > max(one.written for one in files if one.run == found.run))
        or (file.after_evaluation and file.written > found.written)
    ]
    reasons = {_flaw(file) or "is another run's": file for file in sorted(rivals, key=_preference)}
    for reason, file in reasons.items():
        if file.run != found.run or reason != flaw:
            cure = "" if _flaw(file) else " To go on with that one, pass its path. Give each run a folder of its own."
            warn_resume(f"{taken}, and not {file.path}, at step {file.progress[0]}, which {reason}.{cure}")
