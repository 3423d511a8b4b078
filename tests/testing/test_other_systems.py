"""Real processes from which the names that only POSIX has are taken away. That is as near as Linux gets to Windows."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support import job

# Other libraries choose by `sys.platform`, so only Restrike's own modules are given the smaller versions.
STARTUP = """
import builtins, gc, os, signal, types

gc.set_threshold(100_000)
MISSING = {"fcntl", "grp", "posix", "pty", "pwd", "resource", "syslog", "termios"}
KEPT_SIGNALS = {"SIGABRT", "SIGFPE", "SIGILL", "SIGINT", "SIGSEGV", "SIGTERM", "SIG_DFL", "SIG_IGN"}
POSIX = {
    "os": '''fork forkpty register_at_fork wait wait3 wait4 waitid killpg setsid getsid getpgid setpgid getpgrp getuid
        geteuid getgid uname sysconf getloadavg nice sched_getaffinity sched_setaffinity pread pwrite preadv fdatasync
        sync posix_fadvise posix_fallocate lockf statvfs chown fchown fchmod mkfifo sendfile pidfd_open O_DIRECTORY
        O_NOFOLLOW O_NONBLOCK O_CLOEXEC O_SYNC O_TMPFILE WNOHANG'''.split(),
    "signal": [name for name in dir(signal) if name.startswith(("SIG", "pthread", "sig", "ITIMER"))
               and name not in {*KEPT_SIGNALS, "signal"}] + ["alarm", "pause", "setitimer", "getitimer"],
    "mmap": "MADV_HUGEPAGE MAP_ANONYMOUS MAP_PRIVATE MAP_SHARED PROT_READ PROT_WRITE".split(),
    "socket": ["AF_UNIX"],
}
real_import = builtins.__import__


def smaller_import(name, globals=None, locals=None, fromlist=(), level=0):
    module = real_import(name, globals, locals, fromlist, level)
    if not (globals or {}).get("__name__", "").startswith("restrike"):
        return module
    if name in MISSING:
        raise ModuleNotFoundError(name)
    if module.__name__ not in POSIX:
        return module
    smaller = types.ModuleType(name)
    vars(smaller).update({key: value for key, value in vars(module).items() if key not in POSIX[module.__name__]})
    if module is os:
        smaller.kill = lambda process, number: os.kill(process, signal.SIGKILL)  # whatever the number
    return smaller


builtins.__import__ = smaller_import
"""


@pytest.fixture
def python(tmp_path):
    (startup := tmp_path / "startup").mkdir()
    (startup / "sitecustomize.py").write_text(STARTUP)
    environment = {**os.environ, "PYTHONPATH": str(startup), "GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}

    def run(*words):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen([sys.executable, *words], env=environment, start_new_session=True, **pipes) as process:
            try:
                output = process.communicate(timeout=280)[0]
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        return process.returncode, output

    return run


@pytest.mark.slow
def test_a_job_saves_on_ctrl_c_and_resumes(python):
    script = """
import pathlib, runpy, signal, sys
import restrike.compat.signals, restrike.testing.processes
assert not hasattr(restrike.compat.signals.signal, "SIGKILL") and not hasattr(restrike.testing.processes.os, "fork")
signal.signal(signal.SIGINT, signal.default_int_handler)
train = runpy.run_path(sys.argv[1])["train"]
for name, trouble in [("unbroken", None), *[("broken", {"signals": ["SIGINT"]})] * 2]:
    (folder := pathlib.Path(name)).mkdir(exist_ok=True)
    try:
        train(folder, trouble, save_every=2, samples=16, async_checkpoints=True)
    except SystemExit as stop:
        print("status", stop.code)
"""
    status, output = python("-c", script, job.__file__)
    assert status == 0 and output.count("status 130") == 1, output
    unbroken, broken = (json.loads(Path(name, "result.json").read_text()) for name in ("unbroken", "broken"))
    assert broken == {**unbroken, "first_step": 3}


@pytest.mark.slow
def test_a_second_ctrl_c_kills_spawned_ranks(python):
    script = """
import os, signal, time
import torch
from restrike import LightningModule, Trainer

class Stuck(LightningModule):
    def training_step(self, batch):
        for _ in range(2 * self.trainer.is_global_zero):
            os.kill(os.getppid(), signal.SIGINT)
            time.sleep(1)
        time.sleep(1000)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)

signal.signal(signal.SIGINT, signal.default_int_handler)
(model := Stuck()).net = torch.nn.Linear(1, 1)
try:
    Trainer(accelerator="cpu", devices=2, strategy="ddp_fork", barebones=True).fit(model, [torch.ones(1)])
except SystemExit as stop:  # which Lightning makes of a KeyboardInterrupt
    print("status", stop.code)
"""
    status, output = python("-c", script)  # it returns only once the ranks, which hold the pipe, are gone
    assert status == 0 and "Detected KeyboardInterrupt" in output and "status 1" in output, output


@pytest.mark.slow
def test_a_script_is_checked_without_fork(python):
    script = f"""
import pathlib, runpy
job = runpy.run_path({job.__file__!r})
job["train"](pathlib.Path.cwd(), limit_val_batches=0, ckpt_path=None)
"""
    Path("train.py").write_text(script)
    status, output = python("-m", "restrike", "check-resume", "--epochs=1", "--steps=0", "train.py")
    assert status == 0 and "OK: train.py resumes bit for bit" in output, output
