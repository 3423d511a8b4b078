"""Compares an unbroken run with runs that are resumed in a new process."""

from support import sweeps
from support.ranks import on_ranks
from support.runs import run


def in_new_process(work):
    """What `work()` returns in a process that shares no state with this one."""
    return on_ranks(1, work)[0]


def assert_resumes_in_new_process(make_module, folder, *, saves=None, warns=None, **options):
    """Takes the options of `runs.run`, and a module with a `trace`. Returns the unbroken run's trace.

    `saves` are the numbers of the saves to resume from: by default three, or six under --all.
    """

    def outcome(name, resume=None):
        done = run(make_module, folder / name, resume=resume, most=0 if resume else 1000, **options)
        return done.trace, done.ending, done.saves, done.warnings

    outcome.__module__ = make_module.__module__  # so that the test's own classes travel by value
    trace, ending, saved, said = in_new_process(_bound(outcome, "unbroken"))
    assert saved and not said, said
    if saves is None:
        saves = sweeps.spread(range(len(saved)), 6 if sweeps.exhaustive() else 3)
    for number in saves:
        path, done = saved[number]
        resumed_trace, resumed_ending, _, warned = in_new_process(_bound(outcome, f"resumed{number}", path))
        assert resumed_trace == trace[done:], f"from save {number}"
        assert resumed_ending == ending, f"from save {number}"
        said += warned
    assert any(warns in message for message in said) if warns else not said, said
    return trace


def _bound(function, *arguments):
    def work():
        return function(*arguments)

    work.__module__ = function.__module__
    return work
