"""Real signals to two real ranks, while their pipelines move from threads to workers by default."""

import contextlib
import itertools
import json
import os
import signal
import sys
import time

import pytest

from support import moving_job
from support.moving_op import in_session
from support.ranks import context

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="workers need Linux")]


def run(folder, **settings):
    """The exit status, once all of the job's processes have gone by themselves, and with them their shared memory."""
    folder.mkdir(exist_ok=True)
    settings |= {"devices": 2, "strategy": "ddp_fork"}
    process = context.Process(target=moving_job.in_own_session, args=(folder, settings))
    process.start()
    deadline = time.monotonic() + 120
    try:
        process.join(120)
        while left := list(in_session(process.pid)):
            assert time.monotonic() < deadline, left
            time.sleep(0.05)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return process.exitcode


def test_a_run_that_is_stopped_at_each_stage_of_the_move_leaves_nothing_and_equals_the_unbroken_one(tmp_path):
    for name, moment in itertools.product(["SIGTERM", "SIGKILL"], moving_job.MOMENTS):
        status, errors = run(tmp_path, moment=moment, signal_name=name), (tmp_path / "stderr").read_text()
        assert status == 143 if name == "SIGTERM" else "signal SIGKILL" in errors, errors
        (tmp_path / "stderr").unlink()
    assert run(tmp_path) == 0, (tmp_path / "stderr").read_text()
    assert len(list(tmp_path.glob("notes None None/*.served"))) == 2
    assert run(tmp_path / "unbroken", num_workers=0) == 0
    resumed, unbroken = (json.loads((each / "result.json").read_text()) for each in (tmp_path, tmp_path / "unbroken"))
    assert resumed["first_step"] >= 32 and {**resumed, "first_step": 0} == unbroken
