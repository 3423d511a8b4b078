"""What the check tells the user."""

import textwrap
from dataclasses import dataclass, field
from typing import Literal

from restrike.testing.comparison import Difference, Mismatch
from restrike.testing.run import Record, Role, Stop

Verdict = Literal["exact", "diverges", "unrepeatable"]

_MOST_SHOWN = 8
_OWN_STATE = "Return it from {}`state_dict()`, and set it in `load_state_dict()`."
_ADVICE: dict[Role, str] = {
    "module": "Make it a buffer or a registered submodule, or keep it with `on_save_checkpoint` and "
    "`on_load_checkpoint`.",
    "callback": _OWN_STATE.format("the callback's "),
    "datamodule": _OWN_STATE.format("the data module's "),
    "optimizer": _OWN_STATE.format("the optimizer's or scheduler's "),
    "data": "Give the data set or sampler `state_dict()` and `load_state_dict()`. A pipeline's op keeps nothing: it "
    "draws from the `rng` that it is given.",
    "global": "No checkpoint holds a global, a class attribute or a closure's variable. Move it into the module or a "
    "callback, and save it there.",
}
UNKNOWN_CAUSE = (
    "No attribute within reach explains it. Look for state in a loader's workers, in a library's globals, in an "
    "iterator or in a file, and for a start hook that should run only `if not trainer.is_resuming`."
)
NO_SEED = "Call `seed_everything` before anything is built, and seed each generator of your own."
NOT_DETERMINISTIC = (
    "Both began with the same global random state. Look for a generator made without a seed, the order of a set or "
    "of a folder's listing, the clock, or threads that race. For torch's kernels, pass Trainer(deterministic=True)."
)
NO_EFFECT_YET = (
    "The brief run came out the same, but a longer one may not. If it cannot matter, name it in `--ignore`, or in "
    "`ignore=`."
)


@dataclass(frozen=True, kw_only=True)
class Report:
    """What `check_resume` found. `str(report)` is what the command prints.

        def test_it_resumes():
            report = check_resume("train.py")
            assert not report.notes, report

    Args:
        verdict: "unrepeatable" means that a resume diverged, and that two unbroken runs differ as well.
        findings: The verdict in words. After an OK, what was covered and what was not.
        stops: Where the runs were stopped and resumed. The check ends at the first one that diverges.
        causes: The names of the attributes that are to blame, the likeliest first.
        notes: What differed without changing the run, and the warnings that resuming gave.
    """

    verdict: Verdict
    findings: list[str]
    stops: list[str]
    causes: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return printable("\n\n".join([*self.findings, *([listed("Notes:", self.notes)] if self.notes else [])]))


@dataclass
class Coverage:
    """What an OK vouches for, and what it does not."""

    covered: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)

    def add_run(self, name: str, record: Record, stops: list[Stop]) -> None:
        extent = f"{record.training_batches:,} batches, up to {record.reached}"
        self.covered.append("\n  ".join([f"{name}: {extent}. It was stopped", *(stop.where for stop in stops)]))

    def findings(self) -> list[str]:
        return [listed("Covered:", self.covered), listed("Not covered:", self.left_out)]


class ResumeDiverged(AssertionError):
    """A resumed run is not the unbroken one. It is an `AssertionError`, so a test fails with the report.

    For example:

        def lost_attributes(script):
            try:
                return check_resume(script).causes
            except ResumeDiverged as error:
                return error.report.causes

    Args:
        report: Where and why the runs differ. It is kept as `report`.
    """

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


class CannotCheck(RuntimeError):
    """The set-up did not get through a brief unbroken run, or is of a kind that cannot be checked.

    For example:

        try:
            check_resume(lambda: None)  # it never calls `fit`
        except CannotCheck as error:
            print(error)
    """


def listed(heading: str, entries: list[str]) -> str:
    more = [f"and {len(entries) - _MOST_SHOWN} more"] if len(entries) > _MOST_SHOWN else []
    return "\n".join([heading, *(textwrap.indent(entry, "  ") for entry in [*entries[:_MOST_SHOWN], *more])])


def first_difference(difference: Difference, runs: tuple[str, str]) -> str:
    name = f"the logged value {difference.name!r}" if difference.is_logged else difference.name
    values = [f"{runs[0]}: {difference.expected}", f"{runs[1]}: {difference.found}"]
    return listed(f"The first difference is in {name}, at {difference.where}:", values)


def not_restored(lost: list[Mismatch]) -> str:
    entries = []
    for place, one in enumerate(lost):
        role = one.expected.role
        advice = "" if place and lost[place - 1].expected.role == role else f"\n  {_ADVICE[role]}"
        entries.append(f"{one.name} was {one.expected.text}, and after the resume it is {one.found}.{advice}")
    return listed("Not restored:", entries)


def built_differently(unequal: list[Mismatch]) -> str:
    entries = [f"{one.name} is {one.expected.text} in one run, and {one.found} in the other." for one in unequal]
    carried_over = any(one.expected.role == "global" and one.changes for one in unequal)
    return listed("Different from the start:", entries) + (f"\n    {_ADVICE['global']}" if carried_over else "")


def names(heading: str, all_names: list[str]) -> list[str]:
    """One note that lists the names, or none if there are no names."""
    more = f" and {len(all_names) - _MOST_SHOWN} more" if len(all_names) > _MOST_SHOWN else ""
    return [f"{heading}: {', '.join(all_names[:_MOST_SHOWN])}{more}."] if all_names else []


def printable(text: str) -> str:
    """Spells out control characters, so that names and errors from the user's data cannot control the terminal."""
    return "".join(one if one.isprintable() or one == "\n" else repr(one)[1:-1] for one in text)
