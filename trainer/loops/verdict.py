"""Compares the steps that a resumed run repeats with the notes on them, and says what it finds."""

import math
from collections.abc import Iterator

import torch
from tqdm import tqdm

from restrike.checkpoints.step_notes import StepNote
from restrike.compat.lightning import pl, rank_zero_info
from restrike.data.errors import warn_resume
from restrike.state.save_mark import Conditions, changes, conditions_of

# How far, as a share of the loss, the order of additions in a kernel may move it within a few steps.
ROUNDING = {"16": 2e-2, "tf32": 2e-3, "32": 1e-4, "64": 1e-9}
_FIND_IT = "Run `restrike check-resume` on your script to find it."
_KERNELS = "The difference is large for non-deterministic kernels, but only Trainer(deterministic=True) rules them out."


class Verdict:
    """Reports once: at the first clear difference, or when the noted steps or the run are over."""

    def __init__(self, trainer: pl.Trainer, path: str, notes: list[StepNote], saved: Conditions) -> None:
        self._trainer, self._path, self._notes = trainer, path, notes
        now = conditions_of(trainer)
        self._other_limits = changes(saved["limits"], now["limits"])
        self._other_platform = changes(saved["platform"], now["platform"])
        self._is_on_device = trainer.strategy.root_device.type != "cpu"
        self._compared = self._with_loss = 0
        self._drift: str | None = None  # the first loss that differs by no more than rounding could explain
        self.is_open = True

    def compare(self, now: StepNote) -> None:
        saved = self._notes[self._compared]
        self._compared += 1
        self._with_loss += any(saved.losses or ())
        if (saved.epoch, saved.batch) != (now.epoch, now.batch):
            return self._other_data(f"where the saved run had {_place(saved)}, this one has {_place(now)}")
        losses = list(_other_losses(saved, now))
        others = _differing(saved.content, now.content) or (losses and _differing(saved.whole, now.whole))
        if saved.content == now.content and all(self._is_rounding(old, new) for _, old, new in losses):
            others = []  # other names beside the same numbers do not explain so small a difference
        if others:
            hint = ", though its loss is the same" if any(saved.losses or ()) and not losses else ""
            return self._other_data(f"{_place(now, others[0])} is not the one that the saved run had{hint}")
        for rank, old, new in losses:
            found = f"{_place(now, rank)} is the same, but its loss was {_listed(old)} and is now {_listed(new)}"
            if not self._is_rounding(old, new):
                return self._other_state(found)
            self._drift = self._drift or found
        if self._compared == len(self._notes):
            self.close()

    def close(self) -> None:
        if not self.is_open or not self._compared:
            self.is_open = False
        elif self._drift and _has_deterministic_kernels() and not self._other_platform:
            self._other_state(self._drift)
        elif self._drift:
            self._warn(
                f"drifts by a rounding error: {self._drift}. That is typical of non-deterministic kernels, which "
                "Trainer(deterministic=True) rules out. If it stays, run `restrike check-resume` on your script."
            )
        else:
            count = self._compared
            steps = "the first step" if count == 1 else f"the first {count} steps"
            what = "the same batches and losses" if self._with_loss else "the same batches; it noted no loss"
            self._say(f"{steps} after the resume matched the saved run ({what}).")

    def _is_rounding(self, old: list[float], new: list[float]) -> bool:
        # A loss may be near zero at one step and not at the next, so the largest one sets the scale.
        noted = [abs(loss) for note in self._notes for losses in note.losses or () for loss in losses]
        bits = next((bits for bits in ("16", "64") if bits in str(self._trainer.precision)), "32")
        if bits == "32" and self._is_on_device:
            bits = "tf32"  # a GPU's convolutions keep 10 bits by default
        most = ROUNDING[bits] * max(filter(math.isfinite, noted), default=0)
        return len(old) == len(new) and all(_same(a, b) or abs(a - b) <= most for a, b in zip(old, new, strict=True))

    def _other_data(self, found: str) -> None:
        self._warn(
            f"gets other data: {found}. Unless you changed the data or its code, the data set, sampler or collate "
            f"function has state that is not saved, such as a counter or generator in a global or a closure. {_FIND_IT}"
        )

    def _other_state(self, found: str) -> None:
        if self._other_limits:
            reason = " and ".join(self._other_limits)
            return self._say(f"{found}. That is to be expected if the module or a schedule reads the limit: {reason}.")
        kernels = f" {_KERNELS}" if self._is_on_device and not _has_deterministic_kernels() else ""
        self._warn(
            f"has other model state: {found}. Unless you changed the code, the module, an optimizer or a callback has "
            f"state that is not saved, such as an attribute, a global or a variable in a closure. {_FIND_IT}{kernels}"
        )

    def _warn(self, finding: str) -> None:
        self.is_open = False
        if self._trainer.is_global_zero:
            platform = f" Also, {' and '.join(self._other_platform)}." if self._other_platform else ""
            warn_resume(f"Self-check: the run that resumed from {self._path} {finding}{platform}")

    def _say(self, finding: str) -> None:
        self.is_open = False
        with tqdm.external_write_mode(nolock=True):  # Otherwise the line would start at the end of the bar.
            rank_zero_info(f"Self-check: {finding}")


def _has_deterministic_kernels() -> bool:
    return torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()


def _differing(saved: list[int], now: list[int]) -> list[int]:
    return [rank for rank, (old, new) in enumerate(zip(saved, now, strict=False)) if old != new]


def _other_losses(saved: StepNote, now: StepNote) -> Iterator[tuple[int, list[float], list[float]]]:
    for rank, (old, new) in enumerate(zip(saved.losses or (), now.losses or (), strict=False)):
        if len(old) != len(new) or not all(map(_same, old, new)):
            yield rank, old, new


def _same(one: float, other: float) -> bool:
    return one == other or (math.isnan(one) and math.isnan(other))


def _place(note: StepNote, rank: int | None = None) -> str:
    on_rank = f" on rank {rank}" if rank is not None and len(note.content) > 1 else ""
    return f"batch {note.batch} of epoch {note.epoch}{on_rank}"


def _listed(losses: list[float]) -> str:
    return ", ".join(map(repr, losses)) or "absent"
