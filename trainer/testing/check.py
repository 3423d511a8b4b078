"""Runs a set-up unbroken, resumes it from several stops, and reports what differs."""

import math
import os
import secrets
import tempfile
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path

from restrike.testing import report, runner
from restrike.testing.processes import Program
from restrike.testing.report import CannotCheck, Coverage, Report, ResumeDiverged
from restrike.testing.restart import restart_failure
from restrike.testing.run import UNREADABLE, VALIDATION_BATCHES, Job, Place, Record, Run, Span
from restrike.testing.subject import Perform, Subject
from restrike.testing.trial import Trial

# Unless `steps` is given, each longer run ends at whichever comes first.
DEFAULT_STEPS = 2000
DEFAULT_SECONDS = 30.0


def check_resume(
    train: Callable[[], object] | str | os.PathLike[str],
    arguments: Sequence[str | os.PathLike[str]] = (),
    *,
    epochs: int = 2,
    batches: int | None = None,
    steps: int | None = None,
    ignore: Collection[str] = (),
) -> Report:
    """Train, resume from several stops, and raise `ResumeDiverged` unless each gives the unbroken run.

        def train():
            Trainer(max_epochs=90).fit(MyModule(), datamodule=MyData())

        check_resume(train)
        check_resume("train.py", ["--size", "32"])

    Args:
        train: A function that builds everything and calls `fit`, which is called several times in this process. Or
            the path of a script or of a YAML config for `restrike fit`, each run of which gets a new process. Or
            "-m", to run the module that `arguments` starts with.
        arguments: The command line of the script, the config or the module.
        epochs: How many epochs the brief run has.
        batches: What an epoch is cut to. By default two updates and two batches more.
        steps: How many batches each of two longer runs has: one with whole epochs, and one with many cut ones. By
            default 2000, or as many as fit into 30 seconds. With 0 there are no longer runs.
        ignore: Attributes, logged values and parts of a batch that may differ, named as in the report.

    Raises:
        ResumeDiverged: An `AssertionError`, whose message is the report.
        CannotCheck: The set-up fails even unbroken, or never calls `fit`.
    """
    __tracebackhide__ = True  # pytest then shows the report under the user's own line
    for name, count in {"epochs": epochs, "batches": 1 if batches is None else batches}.items():
        if type(count) is not int or count < 1:
            raise ValueError(f"{name}={count!r} is no count. Pass a whole number of 1 or more.")
    if steps is not None and (type(steps) is not int or steps < 0):
        raise ValueError(f"steps={steps!r} is no count. Pass a whole number, or 0 for no longer runs.")
    for name, words in {"arguments": arguments, "ignore": ignore}.items():
        if isinstance(words, str):
            raise TypeError(f"{name}={words!r} is one string. Pass a list: {name}={words.split()!r}.")
    label, perform = _performer(train, [str(argument) for argument in arguments])
    with tempfile.TemporaryDirectory(prefix="restrike-check-", ignore_cleanup_errors=True) as folder:
        job = Job(folder=Path(folder).resolve(), until=Place(epochs - 1), batches=batches, seed=secrets.randbits(32))
        result = _check(Subject(label=label, perform=perform, folder=job.folder, ignore=ignore), job, steps)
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


def _check(subject: Subject, job: Job, steps: int | None) -> Report:
    coverage = Coverage()
    brief = Trial(subject, job)
    if not brief.stops:
        raise CannotCheck(f"Cannot check {subject.label}. It trains too little to be stopped. Raise its limits.")
    cut, longer = brief.record.epoch_batches, {}
    if failure := brief.failure():
        return failure
    coverage.add_run(f"A brief run, with epochs cut to {cut} batches", brief.record, brief.stops)
    limits = (DEFAULT_STEPS, DEFAULT_SECONDS) if steps is None else (steps, math.inf)
    names: dict[Span, str] = {"whole epochs": "A run with whole epochs", "many epochs": "A run with many cut epochs"}
    for span, name in names.items():
        trial = _longer(subject, replace(job, span=span, until=None, steps=limits[0], seconds=limits[1]), coverage)
        if trial is None:
            continue
        if failure := trial.failure():
            return failure
        coverage.add_run(name, trial.record, trial.stops)
        longer[span] = trial
        if trial.record.finished or _has_short_epochs(trial.record):  # cut epochs would get no further
            break
    if failure := restart_failure(subject, longer.get("whole epochs", brief), coverage):
        return failure
    coverage.left_out[:0] = _left_out(brief.record, {span: trial.record for span, trial in longer.items()})
    ranks = f" on {brief.ranks} ranks" if brief.ranks > 1 else ""
    return subject.report("exact", [f"OK: {subject.label} resumes bit for bit{ranks}.", *coverage.findings()], [])


def _longer(subject: Subject, job: Job, coverage: Coverage) -> Trial | None:
    """A run that fails even unbroken says nothing about resuming, so it is made again up to where it failed."""
    for is_retry in (False, True):
        try:
            return trial if job.steps and (trial := Trial(subject, job)).stops else None
        except CannotCheck:
            failed = subject.failed
            if not is_retry:
                heading = f"The run with {job.span} failed even unbroken, after {failed.reached or 'its start'}:"
                coverage.left_out.append(report.listed(heading, [str(failed.error)]))
            job = replace(job, steps=failed.training_batches)
    return None


def _has_short_epochs(record: Record) -> bool:
    return record.reached is not None and record.training_batches <= (record.reached.epoch + 1) * record.epoch_batches


def _left_out(brief: Record, longer: dict[Span, Record]) -> list[str]:
    records, whole, gaps = [brief, *longer.values()], longer.get("whole epochs"), []
    if not (whole and whole.finished):
        if not (whole and whole.reached and whole.reached.epoch):
            gaps.append("the end of a whole epoch")
        if not any(record.finished for record in records):
            gaps.append(f"epochs after epoch {max(record.reached.epoch for record in records if record.reached)}")
        gaps.append(f"what first happens after {(whole or brief).training_batches:,} batches")
    passed_over = list({name: None for record in records for name in record.passed_over})
    unread = {name: None for event in brief.events for name, text in event.values.items() if UNREADABLE in text}
    return [
        *([f"{'; '.join(gaps).capitalize()}. Raise `--steps`, or `steps=`."] if gaps else []),
        *report.names("First changes that had no stop of their own, as there were too many", passed_over),
        *report.names("What cannot be read, and so was not compared", list(unread)),
        f"Validation after its first {VALIDATION_BATCHES} batches, and all that follows the first `fit`.",
    ]
