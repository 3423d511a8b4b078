"""What a call of `fit` or `validate` does about its checkpoint folders: it searches, claims and tidies them."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress

from restrike.checkpoints import discovery
from restrike.checkpoints.best_files import following_moved_files
from restrike.checkpoints.claim import Claim, is_held_by_this_thread, refuse_if_in_use
from restrike.checkpoints.discovery import Candidate, Search
from restrike.checkpoints.finite import FiniteCheck
from restrike.checkpoints.retention import Retention
from restrike.checkpoints.shards.together import together
from restrike.checkpoints.store import Checkpoint, DamagedCheckpointError
from restrike.compat.callbacks import ModelCheckpoint, callbacks_of, knows_default_folder, module_callbacks_attached
from restrike.compat.lightning import CheckpointPath, SpawnLauncher, TrainerFn, pl
from restrike.compat.overrides import overriding
from restrike.durable import full_name, is_inside
from restrike.state.schema import KEY


class Folders:
    """Only a fit changes anything in them, and only once it has claimed them."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer = trainer
        self._until_end, self._until_loaded = ExitStack(), ExitStack()
        self._search: Search | None = None
        self._claims: list[Claim] = []
        self.retention: Retention | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(Folders(self._trainer))  # a copy has no call under way

    @contextmanager
    def during_call(self) -> Iterator[None]:
        """It includes the saves in `on_exception`. A hook of one call may make another."""
        outer = dict(vars(self))
        vars(self).update(vars(Folders(self._trainer)), retention=self.retention)
        try:
            with self._until_end, self._until_loaded:
                yield
        finally:
            vars(self).update(outer)

    def during_run(self) -> AbstractContextManager[None]:
        """A spawned rank has only a copy of the call."""
        return self.during_call() if isinstance(self._trainer.strategy.launcher, SpawnLauncher) else nullcontext()

    @property
    def _writes(self) -> bool:
        return self._trainer.state.fn == TrainerFn.FITTING and not self._trainer.fast_dev_run  # type: ignore[attr-defined]

    # In the order in which they are called.

    def refuse_if_in_use(self, explicit: list[str], *, searches: bool) -> None:
        """On rank 0, before the loggers open their files. A claim would be too early: Lightning expects no folder."""
        trainer = self._trainer
        if self._writes and (searches or callbacks_of(trainer, ModelCheckpoint)):
            for folder in explicit or ([discovery.save_folder(trainer, [])] if knows_default_folder(trainer) else []):
                if searches or not self._is_shared_with_outer_fit(folder, explicit):
                    refuse_if_in_use(folder)

    def search(self, explicit: list[str]) -> Candidate | None:
        """On rank 0."""
        self._search = Search(self._trainer, self._trainer.lightning_module, explicit)
        found = self._search.choose(self._until_loaded)
        if found and self._writes and found.folder not in explicit:
            refuse_if_in_use(found.folder)
        return found

    def attach_module_callbacks(self) -> list[str]:
        """On rank 0. Returns the explicit folders, with those of the module's `configure_callbacks`."""
        self._until_end.enter_context(module_callbacks_attached(self._trainer))
        return discovery.explicit_folders(self._trainer)

    def raise_once_connected(self, error: Exception | None) -> None:
        """Every rank will raise rank 0's error, before a logger is opened. Raised now, it would hang the others."""

        def connect(set_up: Callable[[], None]) -> None:
            set_up()
            self._raise_everywhere(error)

        self._until_end.enter_context(overriding(self._trainer.strategy, setup_environment=connect))

    def verified(self, path: CheckpointPath) -> CheckpointPath:
        """On every rank, with what the search has found. The ranks read a sharded one, and may come to another."""
        trainer, store, seen = self._trainer, discovery.shared_store(self._trainer), set()
        while store and isinstance(path, str) and path not in seen:
            seen.add(path)
            found, damage = self._search.file_at(path) if self._search else None, None
            is_unknown = trainer.strategy.broadcast(bool(found and found.is_finite is None))
            try:
                if store.verify_together(path, FiniteCheck(trainer.lightning_module) if is_unknown else None):
                    break
            except DamagedCheckpointError as error:
                damage = error
            with together(store.group):
                found = self._search.choose_again(path, damage) if self._search else None
            path = trainer.strategy.broadcast(found.path if found else None)
        return path

    def claim(self, explicit: list[str]) -> None:
        """On every rank, once each ModelCheckpoint has chosen its folder."""
        trainer, error = self._trainer, None
        if not self._writes:
            return
        folders = discovery.explicit_folders(trainer) if trainer.is_global_zero else []
        if self._search and not folders:
            folders = [discovery.save_folder(trainer, explicit)]  # a signal saves there
        try:
            for folder in sorted(set(map(full_name, folders))):
                if not self._search and self._is_shared_with_outer_fit(folder, explicit):
                    continue
                self._claims.append(self._until_end.enter_context(Claim(folder)))
                with suppress(PermissionError):  # a job may be allowed only to write there
                    discovery.store_of(trainer).remove_unfinished(folder, depth=discovery.depth_of(trainer))
        except Exception as raised:
            error = raised
        self._raise_everywhere(error)

    def starts_branch(self, loaded: Checkpoint) -> bool:
        """On every rank. To go back to an earlier file is to start another run, which must not replace the first."""
        trainer, path = self._trainer, str(self._trainer.ckpt_path)
        if not self._writes or KEY not in loaded:
            return False
        answer = trainer.is_global_zero and not self._search and not self._is_last_file(path)
        with suppress(OSError):  # if in doubt, it is another run
            search = Search(trainer, trainer.lightning_module, [os.path.dirname(path) or "."])
            answer = answer and search.has_gone_on_from(path, loaded)
        return trainer.strategy.broadcast(answer)

    @contextmanager
    def restoring_callbacks(self, run: str, loaded: Checkpoint) -> Iterator[None]:
        """On every rank. `loaded` is empty in a fresh run."""
        trainer, path = self._trainer, str(self._trainer.ckpt_path or "")
        with self._until_loaded:
            if not self._writes:
                yield
                return
            self.retention = Retention(trainer, self._claims)
            self._until_end.enter_context(self.retention.watching())
            self._until_end.enter_context(following_moved_files(trainer, path, loaded.get("callbacks", {})))
            yield
            is_finite = self.retention.first_bad(loaded) is None
            with self.retention.together():
                if trainer.is_global_zero:
                    self.retention.start(run, path, loaded, is_finite=is_finite)
                    if (search := self._search or self._search_beside(path)) and (resumed := search.file_at(path)):
                        self.retention.repair(resumed, search.files, list(search.damaged), was_named=not self._search)

    def _is_shared_with_outer_fit(self, folder: str, explicit: list[str]) -> bool:
        """With no logger and no `dirpath`, a fit in a hook, such as a linear probe, gets the outer one's folder."""
        return not explicit and self._trainer.logger is None and is_held_by_this_thread(folder)

    def _search_beside(self, path: str) -> Search | None:
        """To resume from `last.ckpt` is to go on from the newest file, as "auto" does."""
        if not self._is_last_file(path):
            return None
        search = Search(self._trainer, self._trainer.lightning_module, discovery.explicit_folders(self._trainer))
        search.read_folders()
        return search

    def _is_last_file(self, path: str) -> bool:
        return any(
            os.path.basename(path).startswith(saver.CHECKPOINT_NAME_LAST) and is_inside(path, str(saver.dirpath))
            for saver in callbacks_of(self._trainer, ModelCheckpoint)
        )

    def _raise_everywhere(self, error: Exception | None) -> None:
        if self._trainer.world_size > 1:
            error = self._trainer.strategy.broadcast(error)
        if error is not None:
            raise error
