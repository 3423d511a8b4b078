"""Compares an unbroken run with runs that are resumed in a new process."""

import sys
from functools import partial

import cloudpickle

from support import sweeps
from support.ranks import on_ranks
from support.runs import NOTED, assert_self_check_matched, run


def in_new_process(work):
    """What `work()` returns in a process that shares no state with this one."""
    for name, module in list(sys.modules.items()):
        if name.startswith("tests.") and name.rpartition(".")[2].startswith("test_"):  # no other process can import it
            cloudpickle.register_pickle_by_value(module)
    return on_ranks(1, lambda: work())[0]


def assert_resumes_in_new_process(make_module, folder, *, saves=None, warns=None, **options):
    """Takes the options of `runs.run`, and a module with a `trace`. Returns the unbroken run's trace.

    `saves` are the numbers of the saves to resume from: by default three, or six under --all.
    """

    def outcome(name, resume=None):
        done = run(make_module, folder / name, resume=resume or NOTED, most=0 if resume else 1000, **options)
        return done.trace, done.ending, done.saves, done.warnings, done.self_check

    trace, ending, saved, said, _ = in_new_process(partial(outcome, "unbroken"))
    assert saved and not said, said
    if saves is None:
        saves = sweeps.spread(range(len(saved)), 6 if sweeps.exhaustive() else 3)
    for number in saves:
        path, done = saved[number]
        resumed_trace, resumed_ending, _, warned, lines = in_new_process(partial(outcome, f"resumed{number}", path))
        assert resumed_trace == trace[done:], f"from save {number}"
        assert resumed_ending == ending, f"from save {number}"
        assert_self_check_matched(path, lines)
        said += warned
    assert any(warns in message for message in said) if warns else not said, said
    return trace
