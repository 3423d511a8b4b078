"""One unbroken run, the resumes from its stops, and what differs between them."""

import secrets
import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from restrike.testing import comparison, report
from restrike.testing.comparison import Difference, Mismatch, differences, is_among, mismatches
from restrike.testing.report import Report
from restrike.testing.run import Job, Record, Stop
from restrike.testing.subject import Subject


class Trial:
    """Building it makes the unbroken run, or raises `CannotCheck`."""

    def __init__(self, subject: Subject, job: Job) -> None:
        self._subject, self._label, self._ignore = subject, subject.label, subject.ignore
        self._unbroken = subject.run_unbroken(replace(job, saves=True))
        self.record, self.ranks = self._unbroken[0], len(self._unbroken)
        self.job = replace(job, until=self.record.reached)  # the clock may have ended it
        self.stops = [stop for stop in self.record.stops if stop.events_before < len(self.record.events)]

    def failure(self) -> Report | None:
        subject = self._subject
        latent: dict[str, Mismatch] = {}
        for stop in self.stops:
            subject.stops.append(stop.where)
            # The later stops of a longer run are followed too briefly to judge again what was found harmless.
            judged = set() if self.job.span == "brief" else set(subject.not_restored)
            until = self.record.ends[stop.where].place
            records = subject.run(replace(self.job, resumes=stop, until=until, seed=secrets.randbits(32)))
            if stop is not self.stops[-1]:  # the last one is kept for a restart
                shutil.rmtree(stop.outputs)
                stop.checkpoint.unlink()
            # A rank that fails takes the others with it, so its error is reported first.
            for rank in sorted(range(len(records)), key=lambda rank: records[rank].error is None):
                resumed = records[rank]
                difference = None if resumed.error else self._first_difference(rank, resumed, stop)
                unequal = self._mismatches(rank, resumed, stop)
                subject.not_restored.update({one.name: None for one in unequal if one.changes})
                if resumed.error or difference:
                    return self._explain(rank, resumed, stop, difference, unequal)
                if resumed.training_batches:  # without a batch, even a temporary value is not overwritten
                    latent = {one.name: one for one in unequal if one.is_state and one.name not in judged} | latent
        if not (lost := list(latent.values())):
            return None
        heading = f"FAILED: {self._label} loses state when it is resumed."
        return subject.report("diverges", [heading, report.not_restored(lost), report.NO_EFFECT_YET], _names(lost))

    def _explain(
        self, rank: int, resumed: Record, stop: Stop, difference: Difference | None, unequal: list[Mismatch]
    ) -> Report:
        unbroken = self._unbroken[rank]
        lost = comparison.likeliest_first([one for one in unequal if one.changes], difference)
        if unrepeatable := self._unrepeatable(rank, self._repeated[rank], report.NOT_DETERMINISTIC):
            return unrepeatable
        seeded = resumed.random_state_at_fit == unbroken.random_state_at_fit
        built = [one for one in unequal if not one.changes]
        # Torch may be seeded while NumPy and `random` are not, so other signs of a missing seed count too.
        if not any(one.is_state for one in lost) and (built or resumed.error or not seeded):
            reseeded = self._subject.run_unbroken(replace(self.job, seed=secrets.randbits(32)))[rank]
            if unseeded := self._unrepeatable(rank, reseeded, report.NO_SEED, built):
                return unseeded
        findings = [f"FAILED: {self._label} diverges{self._on(rank)} when it is stopped {stop.where}."]
        if difference:
            findings.append(report.first_difference(difference, ("unbroken", "resumed ")))
        else:
            findings.append(report.listed("The resumed run failed:", [str(resumed.error)]))
        if lost or built:
            findings.append(report.not_restored(lost) if lost else report.built_differently(built))
        elif difference:
            findings.append(report.UNKNOWN_CAUSE)
        return self._subject.report("diverges", findings, _names(lost or built))

    def _unrepeatable(self, rank: int, again: Record, advice: str, suspects: Sequence[Mismatch] = ()) -> Report | None:
        unbroken = self._unbroken[rank]
        found = (one for one in differences(unbroken.events, again.events) if not one.is_logged)
        difference = next((one for one in found if not is_among(one.name, self._ignore)), None)
        if difference is None:
            return None
        unequal = list(suspects) or mismatches(unbroken, again, self._ignore)
        unequal.sort(key=lambda one: (one.expected.kind != "generator", one.expected.role != "data"))
        findings = [
            f"FAILED: {self._label} is not repeatable{self._on(rank)}: two runs differ even when neither is stopped.",
            report.first_difference(difference, ("one run", "another")),
            *([report.built_differently(unequal)] if unequal else []),
            advice,
        ]
        return self._subject.report("unrepeatable", findings, _names(unequal))

    def _first_difference(self, rank: int, resumed: Record, stop: Stop) -> Difference | None:
        unbroken, clocks = self._followed(rank, stop), self._subject.clocks
        # The ranks may have had different numbers of validation batches.
        done = next(own.events_before for own in unbroken.stops if own.where == stop.where)
        for difference in differences(unbroken.events[done:], resumed.events):
            if is_among(difference.name, self._ignore) or (difference.is_logged and difference.name in clocks):
                continue
            if not difference.is_logged or difference.name not in self._unstable_logs[rank]:
                return difference
            clocks[difference.name] = None
        return None

    def _mismatches(self, rank: int, resumed: Record, stop: Stop) -> list[Mismatch]:
        subject = self._subject
        unequal = mismatches(self._followed(rank, stop), resumed, self._ignore, stop)
        if any(one.name not in subject.unstable and one.name not in subject.not_restored for one in unequal):
            subject.unstable |= comparison.unstable_attributes(self._unbroken[rank], self._repeated[rank])
        return [one for one in unequal if one.name not in subject.unstable]

    def _followed(self, rank: int, stop: Stop) -> Record:
        return self._unbroken[rank].up_to(self._unbroken[rank].ends[stop.where])

    @cached_property
    def _repeated(self) -> list[Record]:
        """A second unbroken run from the same global random state. It is needed only once something differs."""
        return self._subject.run_unbroken(self.job)

    @cached_property
    def _unstable_logs(self) -> list[set[str]]:
        pairs = zip(self._unbroken, self._repeated, strict=True)
        return [{one.name for one in differences(a.events, b.events) if one.is_logged} for a, b in pairs]

    def _on(self, rank: int) -> str:
        return f" on rank {rank}" if self.ranks > 1 else ""


def _names(mismatched: list[Mismatch]) -> list[str]:
    return [one.name for one in mismatched]
