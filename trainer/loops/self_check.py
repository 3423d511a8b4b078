"""Notes the first steps after each save, and compares them when a resumed run repeats them."""

import os
import signal
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

import numpy as np
import torch

from restrike.checkpoints import discovery
from restrike.checkpoints.step_notes import NotesFile, StepNote
from restrike.compat import ranks
from restrike.compat.lightning import is_overridden, pl, rank_zero_info
from restrike.data.sources.digest import Digests, batch_digests
from restrike.data.sources.fetcher import BatchFetcher
from restrike.loops.verdict import Verdict
from restrike.state.manager import StateManager
from restrike.state.save_mark import SaveMark, changes, conditions_of
from restrike.state.setup import Setup

STEPS = 4  # or under accumulation one more than an update takes, so that a loss shows the update
MOST_STEPS = 33
SECONDS_FOR_NEXT_BATCH = 1.0  # on a signal

Optimize = Callable[[tuple[object, ...], int], object]


class SelfCheck:
    """Every rank makes the same calls. Only rank 0 reads and writes the file."""

    def __init__(self, state: StateManager, *, takes_notes: bool) -> None:
        self._state, self._trainer, self._takes_notes = state, state.fit.facade.trainer, takes_notes
        self.is_due = False  # whether the loop must hand over the next step
        self._saved_as: str | None = None  # the id of the saves since the last step, which all have the same future
        self._noting: dict[str, list[StepNote]] = {}
        self._verdict: Verdict | None = None
        self._file: NotesFile | None = None
        self._found_in: NotesFile | None = None
        self._digests = Digests(0, 0)
        self._backward_losses: list[object] = []
        self._is_writable = True
        if takes_notes:
            state[SaveMark].on_save = self._on_save

    def resume(self) -> None:
        """Call it once all state is restored."""
        trainer, checkpoint, mark = self._trainer, self._state.fit.checkpoint, self._state[SaveMark].loaded
        if checkpoint is None or mark is None:
            return
        notes, changed = [], [str(one) for one in self._state[Setup].differences]
        if trainer.is_global_zero:
            notes = self._find(mark["id"], checkpoint.path)
            changed += changes(mark["conditions"]["settings"], conditions_of(trainer)["settings"])
            if checkpoint.resume_data in (False, "quick"):
                changed.insert(0, f"resume_data is {checkpoint.resume_data!r}")
        if notes and changed:
            rank_zero_info(f"Self-check: skipped, as {changed[0]}.")
        if notes := trainer.strategy.broadcast([] if changed else notes):
            self._verdict, self.is_due = Verdict(trainer, checkpoint.path, notes, mark["conditions"]), True

    def see(self, batch: object) -> None:
        """Before any hook has moved or changed it."""
        self._digests = batch_digests(batch)

    def with_backward_losses(self, optimize: Optimize, arguments: tuple[object, ...], batch_idx: int) -> object:
        """Runs the step, and keeps what goes to `manual_backward`, since such a step need not return its loss."""
        if self._trainer.lightning_module.automatic_optimization:
            return optimize(arguments, batch_idx)
        self._backward_losses = []  # a step that ended the epoch with StopIteration may have left some
        callbacks, listener = self._trainer.callbacks, _BackwardLosses(self._backward_losses)  # type: ignore[attr-defined]
        callbacks.append(listener)
        try:
            return optimize(arguments, batch_idx)
        finally:
            callbacks.remove(listener)

    def step_done(self, outputs: object) -> None:
        given = self._backward_losses or [outputs.get("loss") if isinstance(outputs, Mapping) else outputs]
        losses, self._backward_losses = [number for loss in given if (number := _as_number(loss)) is not None], []
        digests, of_ranks = zip(*ranks.gather(self._trainer, (self._digests, losses)), strict=True)
        note = self._note(self._state.fit.facade.batch_idx, digests, list(of_ranks))
        self._write(note)
        if self._verdict and self._verdict.is_open:
            self._verdict.compare(note)
        self._saved_as = None
        self.is_due = bool(self._noting or (self._verdict and self._verdict.is_open))

    def note_next_batch(self, fetcher: BatchFetcher) -> None:
        """After the save on a signal. It takes a batch, so the run cannot go on afterwards."""
        trainer, facade = self._trainer, self._state.fit.facade
        data = getattr(trainer, "datamodule", None)
        # A later save, as from `on_exception`, must not count that batch. Only our own state can be held for it.
        if self._saved_as is None or (data is not None and is_overridden("state_dict", data, pl.LightningDataModule)):
            return
        self._state.snapshot_end(after_training=False)
        digests, fetcher.any_rank = None, None  # a rank that gives up would leave the others waiting
        with suppress(Exception, _TooSlow), _time_limit(SECONDS_FOR_NEXT_BATCH):
            digests = batch_digests(next(fetcher)[0])
        of_ranks = ranks.gather(trainer, digests)
        if all(of_ranks):
            self._write(self._note(facade.batch_idx + 1, tuple(filter(None, of_ranks)), None))

    def report(self) -> None:
        """On the steps that have been compared so far."""
        if self._verdict:
            self._verdict.close()

    def stop(self) -> None:
        """The steps that follow, if any, are not those that a resume would take."""
        self._saved_as, self._noting, self.is_due = None, {}, False
        self.report()

    def finish(self) -> None:
        self.stop()
        if self._trainer.is_global_zero and (self._takes_notes or self._found_in is self._file is not None):
            for file in {self._own_file(), self._found_in or self._own_file()}:
                file.remove()

    def _on_save(self) -> str:
        if self._saved_as is None:
            self._saved_as, self.is_due = uuid.uuid4().hex, True
            self._noting[self._saved_as] = []
        return self._saved_as

    def _note(self, batch_idx: int, digests: tuple[Digests, ...], losses: list[list[float]] | None) -> StepNote:
        content, whole = map(list, zip(*digests, strict=True))
        return StepNote(epoch=self._trainer.current_epoch, batch=batch_idx, content=content, whole=whole, losses=losses)

    def _write(self, note: StepNote) -> None:
        for notes in self._noting.values():
            notes.append(note)
        if self._noting and self._trainer.is_global_zero and (self._saved_as or self._is_writable):
            file = self._own_file()
            file.saves.update(self._noting)
            self._is_writable = file.write()  # a store that is down may take long to fail, so once for each save
        wanted = min(max(STEPS, self._trainer.accumulate_grad_batches + 1), MOST_STEPS)
        self._noting = {save: notes for save, notes in self._noting.items() if len(notes) < wanted}

    def _own_file(self) -> NotesFile:
        if self._file is None:
            self._file = NotesFile(discovery.save_folder(self._trainer, discovery.explicit_folders(self._trainer)))
        return self._file

    def _find(self, save: str, checkpoint: str) -> list[StepNote]:
        own, beside = self._own_file(), NotesFile(os.path.dirname(checkpoint))
        for file in [own] if own.path == beside.path else [own, beside]:
            file.read()
            if save in file.saves:
                self._found_in = file
                return file.saves[save]
        return []


class _BackwardLosses(pl.Callback):
    def __init__(self, losses: list[object]) -> None:
        self.losses = losses

    def on_before_backward(self, trainer: pl.Trainer, module: pl.LightningModule, loss: torch.Tensor) -> None:
        self.losses.append(loss.detach().clone())


def _as_number(loss: object) -> float | None:
    """None for what is no number, tensor or array."""
    with suppress(TypeError, ValueError, RuntimeError):
        if isinstance(loss, torch.Tensor):
            return loss.detach().cpu().double().mean().item()
        return None if loss is None else float(np.asarray(loss, dtype=np.float64).mean())
    return None


class _TooSlow(BaseException):
    """No `Exception`, which a loader that retries would catch."""


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    def interrupt(*_: object) -> None:
        raise _TooSlow

    handler = signal.signal(signal.SIGALRM, interrupt)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)
