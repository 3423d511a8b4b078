"""The set-up under the check: how to run it, and what all its runs have shown so far."""

import os
import re
import shutil
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

from restrike.testing import report
from restrike.testing.report import CannotCheck, Report, Verdict
from restrike.testing.run import Job, Record, copy_outputs

Perform = Callable[[Job], list[Record]]  # gives each rank's record


@dataclass(kw_only=True)
class Subject:
    label: str
    perform: Perform
    folder: Path
    ignore: Collection[str]
    stops: list[str] = field(default_factory=list)
    unstable: set[str] = field(default_factory=set)  # attributes that differ even between unbroken runs
    failed: Record = field(default_factory=Record)  # the latest unbroken run that did
    warnings: dict[str, str] = field(default_factory=dict)  # by their words, since each stop gives other numbers
    # Sets that keep their order.
    not_restored: dict[str, None] = field(default_factory=dict)
    clocks: dict[str, None] = field(default_factory=dict)  # logged values that differ even between unbroken runs

    def run(self, job: Job) -> list[Record]:
        if job.resumes:
            copy_outputs(job.resumes.outputs, job.outputs)
        job.outputs.mkdir(exist_ok=True)
        records = self.perform(job)
        shutil.rmtree(job.outputs)
        for text in (text for record in records for text in record.warnings):
            self.warnings.setdefault(re.sub(r"\b\d[\d,]* ", "", text), text)
        return records

    def run_unbroken(self, job: Job) -> list[Record]:
        records = self.run(job)
        for record in records:
            if record.error:
                self.failed = record
                raise CannotCheck(report.printable(f"Cannot check {self.label}. {record.error}"))
        return records

    def report(self, verdict: Verdict, findings: list[str], causes: list[str]) -> Report:
        others = [name for name in self.not_restored if name not in causes and verdict != "unrepeatable"]
        heading = "Not restored, which changed nothing in this run" if verdict == "exact" else "Not restored either"
        notes = [
            *report.names(heading, others),
            *report.names("Not compared, as they differ even between unbroken runs", list(map(repr, self.clocks))),
            *self.warnings.values(),
        ]
        findings, notes = ([self._without_scratch(text) for text in texts] for texts in (findings, notes))
        return Report(verdict=verdict, findings=findings, stops=self.stops, causes=causes, notes=notes)

    def _without_scratch(self, text: str) -> str:
        return text.replace(str(self.folder / "outputs"), "").replace(f"{self.folder}{os.sep}", "")
