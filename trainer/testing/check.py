"""Runs a set-up unbroken, resumes it from several stops, and reports what differs."""

import os
import secrets
import shutil
import tempfile
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from restrike.testing import comparison, report, runner
from restrike.testing.comparison import Difference, Mismatch, differences, is_among, mismatches
from restrike.testing.processes import Program
from restrike.testing.report import CannotCheck, Report, ResumeDiverged, Verdict
from restrike.testing.run import Job, Record, Run, Stop, copy_outputs

Perform = Callable[[Job], list[Record]]


def check_resume(
    train: Callable[[], object] | str | os.PathLike[str],
    arguments: Sequence[str | os.PathLike[str]] = (),
    *,
    epochs: int = 2,
    batches: int | None = None,
    ignore: Collection[str] = (),
) -> Report:
    """Train briefly, resume from several stops, and raise `ResumeDiverged` unless each gives the unbroken run.

        def train():
            Trainer(max_epochs=90).fit(MyModule(), datamodule=MyData())

        check_resume(train)
        check_resume("train.py", ["--size", "32"])

    Args:
        train: A function that builds everything and calls `fit`, which is called several times in this process. Or
            the path of a script or of a YAML config for `restrike fit`, each run of which gets a new process. Or
            "-m", to run the module that `arguments` starts with.
        arguments: The command line of the script, the config or the module.
        epochs: How many epochs are run.
        batches: How many batches an epoch is limited to. By default two updates and two batches more.
        ignore: Attributes, logged values and parts of a batch that may differ, named as in the report.

    Raises:
        ResumeDiverged: An `AssertionError`, whose message is the report.
        CannotCheck: The set-up fails even unbroken, or never calls `fit`.
    """
    __tracebackhide__ = True  # pytest then shows the report under the user's own line
    for name, count in {"epochs": epochs, "batches": 1 if batches is None else batches}.items():
        if type(count) is not int or count < 1:
            raise ValueError(f"{name}={count!r} is no count. Pass a whole number of 1 or more.")
    for name, words in {"arguments": arguments, "ignore": ignore}.items():
        if isinstance(words, str):
            raise TypeError(f"{name}={words!r} is one string. Pass a list: {name}={words.split()!r}.")
    label, perform = _performer(train, [str(argument) for argument in arguments])
    with tempfile.TemporaryDirectory(prefix="restrike-check-", ignore_cleanup_errors=True) as folder:
        job = Job(folder=Path(folder).resolve(), epochs=epochs, batches=batches, seed=secrets.randbits(32))
        result = _Check(label, perform, job, ignore).run()
    if result.verdict != "exact":
        raise ResumeDiverged(result)
    return result


def _performer(train: object, arguments: list[str]) -> tuple[str, Perform]:
    if train == "-m":
        if not arguments or not all(part.isidentifier() for part in arguments[0].split(".")):
            raise CannotCheck("-m takes the name of a module, such as package.train, and then its arguments.")
        return arguments[0], Program(["-m", *arguments]).perform
    if isinstance(train, str | os.PathLike):
        if not os.path.isfile(train):
            raise CannotCheck(f"There is no file {str(train)!r}. Pass the path of a training script or a YAML config.")
        return str(train), Program([str(train), *arguments]).perform
    if not callable(train) or hasattr(train, "training_step"):
        raise TypeError(
            f"train is a {type(train).__name__}. Pass a function that builds the module, the data and the Trainer "
            "and calls `fit`, or the path of a script."
        )
    if arguments:
        raise TypeError(f"arguments={arguments!r} are for a script. Bind a function's own with functools.partial.")
    modules: list[weakref.ref[object]] = []
    label = f"{train.__name__}()" if hasattr(train, "__name__") else "the function"
    return label, lambda job: [runner.perform(Run(job=job, earlier_modules=modules), train)]


class _Check:
    def __init__(self, label: str, perform: Perform, job: Job, ignore: Collection[str]) -> None:
        self._label, self._perform, self._job, self._ignore = label, perform, job, ignore
        self._stops: list[str] = []
        self._not_restored: dict[str, None] = {}
        self._clocks: dict[str, None] = {}
        self._warnings: dict[str, None] = {}
        self._unbroken = self._run_unbroken(replace(job, saves=True))

    def run(self) -> Report:
        latent: dict[str, Mismatch] = {}
        first = self._unbroken[0]
        for stop in (stop for stop in first.stops if stop.events_before < len(first.events)):
            self._stops.append(stop.where)
            records = self._run_job(replace(self._job, resumes=stop, seed=secrets.randbits(32)))
            # A rank that fails takes the others with it, so its error is reported first.
            for rank in sorted(range(len(records)), key=lambda rank: records[rank].error is None):
                resumed = records[rank]
                difference = None if resumed.error else self._first_difference(rank, resumed, stop)
                unequal = self._mismatches(rank, resumed, stop)
                self._not_restored.update({one.name: None for one in unequal if one.changes})
                if resumed.error or difference:
                    return self._explain(rank, resumed, stop, difference, unequal)
                if resumed.training_batches:  # without a batch, even a temporary value is not overwritten
                    latent = {one.name: one for one in unequal if one.is_state} | latent
        if not self._stops:
            raise CannotCheck(f"Cannot check {self._label}. It trains too little to be stopped. Raise its limits.")
        if latent:
            heading = f"FAILED: {self._label} loses state when it is resumed."
            lost = list(latent.values())
            return self._report("diverges", [heading, report.not_restored(lost), report.NO_EFFECT_YET], lost)
        ranks = f" on {len(self._unbroken)} ranks" if len(self._unbroken) > 1 else ""
        heading = f"OK: {self._label} resumes bit for bit{ranks}. It was stopped"
        return self._report("exact", ["\n  ".join([heading, *self._stops])], [])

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
            reseeded = self._run_unbroken(replace(self._job, seed=secrets.randbits(32)))[rank]
            if unseeded := self._unrepeatable(rank, reseeded, report.NO_SEED, built):
                return unseeded
        findings = [f"FAILED: {self._label} diverges{self._on(rank)} when it is stopped {stop.where}."]
        if difference:
            findings.append(report.first_difference(difference, ("unbroken", "resumed ")))
        else:
            findings.append(report.listed("The resumed run failed:", [self._without_scratch(str(resumed.error))]))
        if lost or built:
            findings.append(report.not_restored(lost) if lost else report.built_differently(built))
        elif difference:
            findings.append(report.UNKNOWN_CAUSE)
        return self._report("diverges", findings, lost or built)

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
        return self._report("unrepeatable", findings, unequal)

    def _first_difference(self, rank: int, resumed: Record, stop: Stop) -> Difference | None:
        unbroken = self._unbroken[rank]
        # The ranks may have had different numbers of validation batches.
        done = next(own.events_before for own in unbroken.stops if own.where == stop.where)
        for difference in differences(unbroken.events[done:], resumed.events):
            if is_among(difference.name, self._ignore):
                continue
            if not difference.is_logged or difference.name not in self._unstable_logs[rank]:
                return difference
            self._clocks[repr(difference.name)] = None
        return None

    def _mismatches(self, rank: int, resumed: Record, stop: Stop) -> list[Mismatch]:
        unequal = mismatches(self._unbroken[rank], resumed, self._ignore, stop)
        unstable = comparison.unstable_attributes(self._unbroken[rank], self._repeated[rank]) if unequal else set()
        return [one for one in unequal if one.name not in unstable]

    @cached_property
    def _repeated(self) -> list[Record]:
        """A second unbroken run from the same global random state. It is needed only once something differs."""
        return self._run_unbroken(self._job)

    @cached_property
    def _unstable_logs(self) -> list[set[str]]:
        pairs = zip(self._unbroken, self._repeated, strict=True)
        return [{one.name for one in differences(a.events, b.events) if one.is_logged} for a, b in pairs]

    def _run_unbroken(self, job: Job) -> list[Record]:
        records = self._run_job(job)
        for record in records:
            if record.error:
                raise CannotCheck(report.printable(f"Cannot check {self._label}. {record.error}"))
        return records

    def _run_job(self, job: Job) -> list[Record]:
        if job.resumes:
            copy_outputs(job.resumes.outputs, job.outputs)
        job.outputs.mkdir(exist_ok=True)
        records = self._perform(job)
        shutil.rmtree(job.outputs)
        self._warnings.update({self._without_scratch(text): None for record in records for text in record.warnings})
        return records

    def _report(self, verdict: Verdict, findings: list[str], causes: list[Mismatch]) -> Report:
        blamed = [one.name for one in causes]
        others = [name for name in self._not_restored if name not in blamed and verdict != "unrepeatable"]
        heading = "Not restored, which changed nothing in this run" if verdict == "exact" else "Not restored either"
        notes = [
            *report.names(heading, others),
            *report.names("Not compared, as they differ even between unbroken runs", list(self._clocks)),
            *self._warnings,
        ]
        return Report(verdict=verdict, findings=findings, stops=self._stops, causes=blamed, notes=notes)

    def _on(self, rank: int) -> str:
        return f" on rank {rank}" if len(self._unbroken) > 1 else ""

    def _without_scratch(self, text: str) -> str:
        return text.replace(f"{self._job.folder}{os.sep}", "")
