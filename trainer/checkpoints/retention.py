"""Which files stay in the folder. ModelCheckpoint decides that, but it knows nothing of kills, NaNs or other runs."""

import contextlib
import os
import uuid
from collections.abc import Callable, Iterator

from restrike.checkpoints import discovery
from restrike.checkpoints.background import wait_for_files
from restrike.checkpoints.claim import Claim
from restrike.checkpoints.discovery import Candidate
from restrike.checkpoints.files import FileStore
from restrike.checkpoints.finite import FiniteCheck
from restrike.checkpoints.shards.together import together
from restrike.checkpoints.store import Checkpoint, DamagedCheckpointError
from restrike.compat import callbacks
from restrike.compat.callbacks import ModelCheckpoint, callbacks_of
from restrike.compat.lightning import pl, rank_zero_info
from restrike.compat.overrides import overriding
from restrike.compat.ranks import of_all_ranks
from restrike.data.errors import warn_resume
from restrike.durable import REPLACED, full_name, is_inside, rename, unfinished_name
from restrike.state.schema import KEY, FileNotes

SIGNAL_FILE = "last-interrupted.ckpt"  # `ckpt_path="last"` takes the newest file whose name starts with "last"
_SET_ASIDE = "kept-step="  # begins the name of a file that would have been overwritten


class Retention:
    """Watches the saves and deletions of one fit. Only rank 0 looks at the folder.

    It calls no collective, unless every rank writes a shard.
    """

    def __init__(self, trainer: pl.Trainer, claims: list[Claim]) -> None:
        self._trainer, self._claims = trainer, claims
        self._store, self._savers = discovery.store_of(trainer), callbacks_of(trainer, ModelCheckpoint)
        self._shared, self._check = discovery.shared_store(trainer), FiniteCheck(trainer.lightning_module)
        self._counts_versions = any(map(callbacks.counts_versions, self._savers))
        self._run = ""
        self._rotating: dict[str, set[str]] = {}  # by `state_key`: the files that it will delete in their turn
        self._own: set[str] = set()  # what this fit has written, or its checkpoint has named
        self._written: set[str] = set()
        self._last_finite: dict[bool, tuple[str, int]] = {}  # its path and step, by whether it can be resumed from
        self._has_diverged = False
        self._warned_of: str | None = None
        self._spare: set[str] = set()  # to be deleted once nothing needs them
        self._rewritable: set[str] = set()  # saved after the checkpoint that is resumed, so they will be saved again
        self._newest = ""  # of those that can be resumed from
        self._resumed, self._may_delete_resumed = "", False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(callbacks.keeping_one_last_file(self._savers, self._link))
            strategy = self._trainer.strategy
            if self._shared and not self._trainer.is_global_zero:
                stack.enter_context(overriding(strategy, save_checkpoint=self._save_shard))
            if self._trainer.is_global_zero:
                stack.enter_context(overriding(strategy, save_checkpoint=self._save, remove_checkpoint=self._remove))
                stack.enter_context(callbacks.counting_pending_writes(self._trainer, self._is_taken))
            yield

    def first_bad(self, checkpoint: Checkpoint) -> str | None:
        """The name of a weight that is not finite. With shards, every rank must call this."""
        if self._shared is None:
            return self._check.first_bad(checkpoint.get("state_dict")) if self._trainer.is_global_zero else None
        names = of_all_ranks(self._check.first_bad(checkpoint.get("state_dict")), self._shared.group)
        return next(filter(None, names), None)

    def together(self) -> contextlib.AbstractContextManager[None]:
        """With shards, an error inside is raised on every rank."""
        return together(self._shared.group) if self._shared else contextlib.nullcontext()

    def start(self, run: str, path: str | None, loaded: Checkpoint, *, is_finite: bool) -> None:
        """Call it on rank 0, once the callbacks are restored."""
        self._run, self._own = run, self._tracked()
        self._note_rotation()
        if path:
            self._resumed = self._newest = full_name(os.path.realpath(path) if os.path.islink(path) else path)
            self._has_diverged = not is_finite
            if not self._has_diverged:
                self._last_finite[True] = self._resumed, loaded["global_step"]
            return
        for earlier in sorted(filter(self._store.holds, self._own)):  # this Trainer's earlier fit saved them
            with contextlib.suppress(DamagedCheckpointError):
                file = discovery.read_candidate(self._store, earlier)
                if file.is_finite and file.progress[0] > self._last_finite.get(True, ("", -1))[1]:
                    self._last_finite[True] = earlier, file.progress[0]

    def repair(self, resumed: Candidate, files: list[Candidate], damaged: list[str], *, was_named: bool) -> None:
        """For a run that goes on from its newest file: finish what the kill interrupted, and tidy what came later."""
        self._may_delete_resumed = not was_named or os.path.islink(resumed.path)
        self._rewritable = set(map(full_name, damaged))
        stale = {
            full_name(os.path.join(str(saver.dirpath), name))
            for saver in self._savers
            for name in resumed.replaces.get(saver.state_key, ())
        }
        for file in files:
            path, is_later = full_name(file.path), file.progress[0] >= resumed.progress[0]
            is_ours = file.run == resumed.run if file.run else is_later and file.written >= resumed.written
            if (
                path in self._own
                or not (is_ours or (path in stale and not file.run))
                or (path == self._resumed and not self._may_delete_resumed)
            ):
                continue
            if path in stale or _has_our_name(path) or (file.rotates and file.is_finite is False):
                self._spare.add(path)
            if is_later and path != self._resumed and not (_has_our_name(path) and file.progress <= resumed.progress):
                self._rewritable.add(path)
        steps = {full_name(file.path): file.progress[0] for file in files if file.run == resumed.run}
        self.update_last(self._resumed, lambda last: steps.get(last, -1) < resumed.progress[0])

    def update_last(self, newest: str, is_behind: Callable[[str], bool] = lambda _: True) -> None:
        """Make each `last.ckpt` a copy of a file that its ModelCheckpoint has not just saved, or a link to it."""
        wanted = {callbacks.last_path(saver): saver.save_last for saver in self._savers if not saver.save_weights_only}
        for path, kind in wanted.items():
            if path and is_behind(last := full_name(path)) and last != full_name(newest):
                self._make_room(last, is_last=True, is_finite=not self._has_diverged)
                _link(newest, last) if kind == "link" else self._store.copy_checkpoint(newest, last)
        self._delete_spare(self._spare - self._rewritable)

    # What stands in for Lightning's methods. Each is given the one that it replaces.

    def _save(
        self, save: Callable[..., None], checkpoint: Checkpoint, filepath: str, *args: object, **kwargs: object
    ) -> None:
        path, step, can_resume = full_name(str(filepath)), self._trainer.global_step, KEY in checkpoint
        is_users = path not in self._tracked() and os.path.basename(path) != SIGNAL_FILE
        is_last = any(saver.last_model_path == filepath for saver in self._savers)
        bad = self.first_bad(checkpoint) if self._shared or not is_users else None
        with self.together():
            for claim in self._claims:
                claim.check()
            if not is_users:
                replaces = self._note_rotation()
                self._make_room(path, is_last=is_last, is_finite=bad is None)
        if is_users:
            return save(checkpoint, filepath, *args, **kwargs)
        if can_resume:
            rotates = any(path in paths for paths in self._rotating.values())
            notes = FileNotes(step=step, is_finite=bad is None, rotates=rotates, replaces=replaces)
            # First, so that a search can read it without the rest.
            checkpoint = {KEY: None, **checkpoint} | {KEY: {"file": notes, **checkpoint[KEY]}}
        save(checkpoint, filepath, *args, **kwargs)
        self._has_diverged, self._newest = bad is not None, path if can_resume else self._newest
        if bad is not None:
            self._warn_of_divergence(path, bad, can_resume)
        elif not is_last or self._last_finite.get(can_resume, ("", -1))[1] != step:  # `last.ckpt` will be overwritten
            self._last_finite[can_resume] = path, step
        self._delete_spare(self._spare)

    def _save_shard(self, save: Callable[..., None], checkpoint: Checkpoint, *args: object, **kwargs: object) -> None:
        """The other ranks' side of `_save`."""
        self.first_bad(checkpoint)
        with self.together():
            pass
        save(checkpoint, *args, **kwargs)

    def _remove(self, remove: Callable[[str], None], filepath: str) -> None:
        path = full_name(str(filepath))
        if path in self._own and not any(is_inside(path, str(saver.dirpath)) for saver in self._savers):
            return  # an earlier version's. Lightning spares those only on a local disk.
        if self._is_linked(path) or (self._has_diverged and self._is_last_finite(path)):
            return self._spare.add(path)
        remove(filepath)

    def _link(self, saver: ModelCheckpoint, target: str, link: str) -> None:
        # At a step without a save, Lightning would point it at the last file that this callback saved.
        if callbacks.has_just_saved(self._trainer, saver) or not os.path.exists(link):
            self._make_room(full_name(link), is_last=True, is_finite=not self._has_diverged)
            _link(target, link)
            self._delete_spare(self._spare - self._rewritable)

    def _is_taken(self, path: str) -> bool | None:
        return False if self._rewritable and full_name(str(path)) in self._rewritable else None

    # The rest.

    def _tracked(self) -> set[str]:
        return {full_name(path) for saver in self._savers for path in callbacks.tracked_paths(saver)}

    def _note_rotation(self) -> dict[str, list[str]]:
        """The files that the savers have given up since the last call, and are about to delete."""
        replaces = {}
        for saver in self._savers:
            now = {full_name(path) for path in callbacks.tracked_paths(saver, rotating=True)}
            before, self._rotating[saver.state_key] = self._rotating.get(saver.state_key, set()), now
            folder = full_name(str(saver.dirpath))
            names = {one: one[len(folder) + 1 :] for one in before - now if is_inside(one, folder)}
            names = {one: name for one, name in names.items() if callbacks.would_remove(self._trainer, saver, name)}
            if self._resumed in names:  # Lightning keeps it, which is right only if the user has named it
                self._spare.add(self._resumed) if self._may_delete_resumed else names.pop(self._resumed)
            if names:
                replaces[saver.state_key] = sorted(names.values())
        return replaces

    def _make_room(self, path: str, *, is_last: bool, is_finite: bool) -> None:
        """Set aside what is at `path`, if it is the last finite file or another run's."""
        if (is_last or _has_our_name(path)) and path not in self._written:
            self._set_aside_if_foreign(path)
        for kind, (kept, step) in self._last_finite.items():
            if kept == path and not is_finite:
                self._last_finite[kind] = self._set_aside(path, step, self._run), step
                self._spare.add(self._last_finite[kind][0])
        self._own.add(path)
        self._written.add(path)
        self._rewritable.discard(path)

    def _set_aside_if_foreign(self, path: str) -> None:
        if path == self._resumed or os.path.islink(path) or not self._store.holds(path):
            return
        if not _has_our_name(path) and not self._counts_versions:
            return  # the user has asked for files to be overwritten
        with contextlib.suppress(DamagedCheckpointError):
            file = discovery.read_candidate(self._store, path)
            if file.run != self._run if file.run else path not in self._own:
                kept = self._set_aside(path, file.progress[0], file.run or uuid.uuid4().hex)
                tell = warn_resume if file.progress[0] >= self._trainer.global_step else rank_zero_info
                tell(f"{path} was another run's, at step {file.progress[0]}. That file is now {kept}.")

    def _set_aside(self, path: str, step: int, run: str) -> str:
        wait_for_files(self._trainer)
        name = f"{_SET_ASIDE}{int(step)}-{''.join(filter(str.isalnum, run))[:8]}{os.path.splitext(path)[1]}"
        self._store.copy_checkpoint(path, kept := full_name(os.path.join(os.path.dirname(path), name)))
        return kept

    def _warn_of_divergence(self, path: str, name: str, can_resume: bool) -> None:
        kept, step = self._last_finite.get(can_resume, ("", 0))
        if self._warned_of is None or (can_resume and self._warned_of != kept):
            self._warned_of = kept
            outcome = f'The last finite one, {kept} of step {step}, is kept, and ckpt_path="auto" prefers it.'
            warn_resume(
                f"The checkpoint {path} holds NaN or infinite weights, first in `{name}`. "
                + (outcome if kept else "This fit has saved no finite one.")
            )

    def _delete_spare(self, paths: set[str]) -> None:
        for path in sorted(paths - self._tracked()):
            if not self._is_last_finite(path) and not self._is_linked(path) and path != self._newest:
                self._spare.discard(path)
                self._trainer.strategy.remove_checkpoint(path)

    def _is_last_finite(self, path: str) -> bool:
        return any(path == kept for kept, _ in self._last_finite.values())

    def _is_linked(self, path: str) -> bool:
        links = [saver.last_model_path or callbacks.last_path(saver) for saver in self._savers if saver.save_last]
        return any(link and os.path.islink(link) and full_name(os.path.realpath(link)) == path for link in links)


def _has_our_name(path: str) -> bool:
    return os.path.basename(path) == SIGNAL_FILE or os.path.basename(path).startswith((_SET_ASIDE, REPLACED))


def _link(target: str, link: str) -> None:
    """Lightning's deletes the old link first, so a kill could leave none."""
    if full_name(target) == full_name(link):
        return
    unfinished = unfinished_name(full_name(link))
    try:
        os.symlink(os.path.relpath(full_name(target), os.path.dirname(unfinished)), unfinished)
    except OSError:  # Windows asks for a privilege
        return FileStore().copy_checkpoint(target, link)
    rename(unfinished, full_name(link))
