"""What `preemption_timeout` must leave alone. test_preemption.py has the processes that it kills."""

import contextlib
import os
import signal
import socket
import sys
import time
from datetime import timedelta
from pathlib import Path

import cloudpickle
import pytest
from pytorch_lightning.callbacks import LambdaCallback

from restrike import Trainer
from restrike.compat import deadline
from support.folders import at_step, every, fit, steps_in
from support.ranks import context


def status_of(work):
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    code = "import os, pickle; os.chdir(folder); pickle.loads(work)()"
    process = context.Process(target=exec, args=(code, {"folder": os.getcwd(), "work": cloudpickle.dumps(work)}))
    process.start()
    process.join(120)
    process.kill()
    return process.exitcode


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), "60", True, timedelta(0)])
def test_a_bad_timeout_is_refused(timeout):
    with pytest.raises(ValueError, match=r"preemption_timeout=.*positive number of seconds"):
        Trainer(preemption_timeout=timeout)


def slow_steps_and_save():
    deadline.AUTO_SECONDS = 0.3
    saves = LambdaCallback(on_save_checkpoint=lambda *_: time.sleep(1))
    fit(4, at_step(0, lambda: time.sleep(1)), at_step(1, lambda: (terminate(), time.sleep(0.6))), saves)


def hung_step():
    deadline.AUTO_SECONDS = 0.3
    fit(4, at_step(0, lambda: (terminate(), time.sleep(600))))


def test_the_default_allows_for_a_save_and_for_steps_as_long_as_earlier_ones():
    assert status_of(slow_steps_and_save) == 143
    assert steps_in("checkpoints")["last-interrupted.ckpt"] == 2


@pytest.mark.slow
def test_the_default_ends_a_hung_step():
    assert status_of(hung_step) == -signal.SIGKILL


def goes_on_after_signals():
    def end_a_child():
        if not (child := os.fork()):
            time.sleep(0.2)
            os._exit(0)
        os.kill(child, signal.SIGTERM)
        os.waitpid(child, 0)
        time.sleep(0.5)

    fit(2, at_step(1, end_a_child), preemption_timeout=0.3)
    with pytest.raises(SystemExit):
        fit(4, at_step(2, terminate), preemption_timeout=timedelta(seconds=3))
    time.sleep(4)


def test_neither_a_childs_signal_nor_one_that_was_dealt_with_kills_the_process():
    assert status_of(goes_on_after_signals) == 0


def test_a_signal_after_the_last_batch_saves_the_finished_run():
    with pytest.raises(SystemExit, match="143"):
        fit(3, LambdaCallback(on_train_end=lambda *_: terminate()), every(2))
    resumed, unbroken = fit(5, every(2)), fit(5, every(2, "other"))
    assert resumed.steps == [3, 4] and not resumed.warnings
    assert resumed.trainer.lightning_module.layer.weight == unbroken.trainer.lightning_module.layer.weight


def test_the_wakeup_file_of_another_library_stays_in_use():
    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        earlier = signal.set_wakeup_fd(writer.fileno())
        try:
            with pytest.raises(SystemExit):
                fit(2, at_step(0, terminate))
        finally:
            assert signal.set_wakeup_fd(earlier) == writer.fileno()
        assert reader.recv(1, socket.MSG_DONTWAIT) == bytes([signal.SIGTERM])


def waits_for_children_and_output():
    """As a tool does that copies the output of a run."""
    signal.alarm(60)
    (reader, writer), errors = os.pipe(), os.dup(2)
    os.dup2(writer, 2)
    os.close(writer)
    fit(1)
    os.dup2(errors, 2)
    while os.read(reader, 4096):
        pass
    with pytest.raises(ChildProcessError):
        os.waitpid(-1, os.WNOHANG)


def test_a_run_leaves_no_child_to_wait_for_and_keeps_no_pipe_open():
    assert status_of(waits_for_children_and_output) == 0


def hangs_in_a_later_run():
    fit(1, every(1, "first"))
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if f"watchdog.py\0{os.getpid()}\0".encode() in path.read_bytes():
                os.kill(int(path.parent.name), signal.SIGKILL)
                time.sleep(1)
    fit(1, every(1, "second"))
    os.dup2(os.open("errors", os.O_WRONLY | os.O_CREAT), 2)
    hung_step()


@pytest.mark.slow
def test_a_later_run_has_a_deadline_and_its_own_output_even_if_the_clock_was_killed():
    assert status_of(hangs_in_a_later_run) == -signal.SIGKILL
    assert "has not stopped within" in Path("errors").read_text()
