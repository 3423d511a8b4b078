"""Chooses the stops of a longer run, which is too long to be stopped everywhere."""

import math
import time
from functools import cached_property

from restrike.compat import ranks
from restrike.compat.lightning import pl
from restrike.testing.attributes import snapshot
from restrike.testing.recorder import Recorder
from restrike.testing.run import Job, Place, Record, Snapshot

_FIRST_STOP = 7  # the others come at 29, 117, 469 and so on: odd, since lossy states are often exact at a block's end
_MOST_STOPS_FOR_CHANGES = 8


class LongRecorder(Recorder):
    """Stops at growing distances, near the end, and whenever an attribute has changed for the first time.

    After a change it stops in the next epoch as well, since a resume repeats the start hook only of its own epoch.
    """

    def __init__(self, job: Job, record: Record) -> None:
        super().__init__(job, record)
        self._steps, self._next_stop = job.steps, _FIRST_STOP
        self._epoch_length, self._epoch_began = math.inf, 0
        self._changed: set[str] | None = None
        self._stops_for_changes, self._epoch_after_change = 0, -1
        self._followed_to: dict[str, int] = {}  # by stop, a count of batches

    @cached_property
    def _deadline(self) -> float:
        return time.monotonic() + self._job.seconds

    def _reads_weights(self, trainer: pl.Trainer) -> bool:
        return _is_round(trainer.fit_loop.total_batch_idx + 1) and super()._reads_weights(trainer)

    def _consider_stop(self, trainer: pl.Trainer, place: Place) -> None:
        done, ends_epoch = self._record.training_batches, place == Place(place.epoch)
        tail = trainer.accumulate_grad_batches + 2  # enough for an update
        if ends_epoch:
            self._epoch_length, self._epoch_began = done - self._epoch_began, done
        if done >= self._steps or not self._epoch_length:
            self._finish(trainer)
        news = self._look(trainer) if ends_epoch or _is_round(done) else []
        has_changed, is_late = ranks.any_rank(trainer, bool(news), time.monotonic() > self._deadline)
        if is_late:
            self._steps = min(self._steps, done + tail)
        is_planned = not ends_epoch and self._batches_left(trainer, place) <= tail and self._is_first("near the end")
        if self._job.span == "whole epochs":
            if done == self._next_stop:
                is_planned, self._next_stop = True, 4 * done + 1
            is_planned |= place.epoch == 0 and trainer.is_last_batch
        follows_change = place == Place(self._epoch_after_change, 0)
        self._stops_for_changes += has_changed
        if has_changed and self._stops_for_changes > _MOST_STOPS_FOR_CHANGES:
            has_changed = False
            self._record.passed_over += news
        if has_changed:
            self._epoch_after_change = place.epoch + 1
        if is_planned or has_changed or follows_change:
            self._save(trainer, where := self._stop_at(trainer, place))
            self._followed_to[where] = (4 if is_planned else 2) * done + tail

    def _look(self, trainer: pl.Trainer) -> list[str]:
        """The attributes that have changed and had not before. What changed by the first look is no news."""
        present, done = snapshot(trainer), self._record.training_batches
        self._end_stops((where for where, count in self._followed_to.items() if count <= done), present)
        earlier = self._changed
        self._changed = _changes(self._record.first, present) | (earlier or set())
        return [] if earlier is None else sorted(self._changed - earlier)

    def _batches_left(self, trainer: pl.Trainer, place: Place) -> float:
        left: list[float] = [self._steps - self._record.training_batches]
        if trainer.max_steps != -1:
            left.append((trainer.max_steps - trainer.global_step) * trainer.accumulate_grad_batches)
        length = self._epoch_length if math.isinf(trainer.num_training_batches) else trainer.num_training_batches
        if trainer.max_epochs is not None and trainer.max_epochs != -1:
            left.append((trainer.max_epochs - place.epoch) * length - place.batch - 1)
        return min(left)


def _changes(first: Snapshot, present: Snapshot) -> set[str]:
    """A new member of a collection is left out: the collection itself has changed."""
    return {name for name, now in present.items() if (now != first[name] if name in first else "[" not in name)}


def _is_round(count: int) -> bool:
    """True of each count up to 16, and then of eight in each doubling."""
    return count % 2 ** max(count.bit_length() - 4, 0) == 0
