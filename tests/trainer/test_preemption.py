"""Real signals to real processes."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support import job, sweeps
from support.ranks import context, free_port

JOB = [sys.executable, job.__file__]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}


def left_in_session(session):
    """The names of the live processes. One that has been sent SIGKILL takes a moment to go, and is left out."""
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            name, _, rest = path.read_text().rpartition(")")
            if rest.split()[0] not in "ZX" and int(rest.split()[3]) == session and not is_killed(path.parent):
                yield name


def is_killed(process):
    pending = re.search(r"ShdPnd:\s*(\w+)", (process / "status").read_text())[1]
    return int(pending, 16) >> (signal.SIGKILL - 1) & 1


def forked(folder, environment=(), **settings):
    """The job's exit status. Quicker than a script, since the imports are done."""
    folder.mkdir(exist_ok=True)
    environment = {**LOOPBACK, **dict(environment)}
    process = context.Process(target=job.in_own_session, args=(folder, settings, environment))
    process.start()
    process.join(120)
    (folder / "left").write_text(" ".join(left_in_session(process.pid)))
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    return process.exitcode


def script(folder, launcher=(), **settings):
    folder.mkdir(exist_ok=True)
    command = [*launcher, job.__file__] if launcher else JOB
    return subprocess.Popen(
        [*command, str(folder), json.dumps(settings)],
        env=os.environ | LOOPBACK,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def finish(process):
    """The exit status and the errors, once every process that holds the pipe has ended."""
    try:
        errors = process.communicate(timeout=150)[1]
        return process.returncode, errors
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def result(folder):
    return json.loads((folder / "result.json").read_text())


def log(folder):
    (path,) = folder.glob("lightning_logs/*/metrics.csv")
    return path.read_text()


def assert_same_as_unbroken(folder, first_step, **settings):
    assert forked(folder / "unbroken", **settings) == 0
    assert result(folder) == {**result(folder / "unbroken"), "first_step": first_step}
    assert log(folder) == log(folder / "unbroken")


def under_slurm(tmp_path):
    """The environment, with an `scontrol` that notes its arguments and the checkpoints in the file "asked"."""
    scontrol = tmp_path / "scontrol"
    scontrol.write_text(f'#!/bin/sh\necho "$@" $(ls {tmp_path}/lightning_logs/*/checkpoints) >> {tmp_path}/asked\n')
    scontrol.chmod(0o755)
    return {
        "SLURM_NTASKS": "1",
        "SLURM_JOB_NAME": "train",
        "SLURM_JOB_ID": "4242",
        "PATH": f"{tmp_path}:/bin:/usr/bin",
    }


FORKED_RANKS = {"devices": 2, "strategy": "ddp_fork"}


@pytest.mark.parametrize(
    ("trouble", "settings", "status", "step"),
    [
        ({"signals": ["SIGTERM"], "to": "group"}, {"workers": 2}, 143, 3),
        ({"signals": ["SIGINT"], "to": "group"}, {"workers": 1}, 130, 3),
        ({"signals": ["SIGTERM"], "hook": "on_validation_batch_start", "step": 10}, {}, 143, 10),
        ({"signals": ["SIGTERM"], "rank": 1}, {**FORKED_RANKS, "async_checkpoints": True}, 143, 4),
        sweeps.slow(
            {"signals": ["SIGTERM"], "rank": 1, "hook": "on_validation_batch_start", "step": 5}, FORKED_RANKS, 143, 5
        ),
        sweeps.slow({"signals": ["SIGINT"], "to": "group"}, {**FORKED_RANKS, "workers": 1}, 130, 3),
    ],
    ids=["with workers", "Ctrl-C", "in validation", "one rank, async", "one rank in validation", "Ctrl-C to ranks"],
)
def test_a_signal_saves_and_the_same_command_finishes_the_run(trouble, settings, status, step, tmp_path):
    assert forked(tmp_path, trouble=trouble, **settings) == status, (tmp_path / "stderr").read_text()
    (saved,) = tmp_path.glob("lightning_logs/version_0/checkpoints/[!.]*")
    assert saved.name == "last-interrupted.ckpt"
    assert forked(tmp_path, trouble=trouble, **settings) == 0
    assert_same_as_unbroken(tmp_path, step, **settings)


def test_a_second_ctrl_c_stops_at_once(tmp_path):
    assert forked(tmp_path, trouble={"signals": ["SIGINT", "SIGINT"]}) not in (0, None)
    assert not list(tmp_path.rglob("*.ckpt"))


def test_a_signal_to_the_parent_of_spawned_ranks_is_passed_on(tmp_path):
    assert forked(tmp_path, trouble={"signals": ["SIGTERM"], "to": "parent"}, max_epochs=1000, **FORKED_RANKS) == 143
    assert torch.load(next(tmp_path.rglob("last-interrupted.ckpt")), weights_only=True)["global_step"] >= 3


@pytest.mark.parametrize("ckpt_path", ["auto", sweeps.slow(None)])
def test_slurm_requeues_and_the_job_finds_its_checkpoint(ckpt_path, tmp_path):
    slurm = under_slurm(tmp_path)
    settings = {"trouble": {"signals": ["SIGUSR1"], "to": "group"}, "workers": 1, "ckpt_path": ckpt_path}
    assert forked(tmp_path, slurm, **settings) == 128 + signal.SIGUSR1
    assert (tmp_path / "asked").read_text() == "requeue 4242 last-interrupted.ckpt\n"
    assert forked(tmp_path, slurm, **settings) == 0
    assert forked(tmp_path / "unbroken", workers=1) == 0
    assert result(tmp_path) == {**result(tmp_path / "unbroken"), "first_step": 3}


@pytest.mark.parametrize(
    ("trouble", "settings"),
    [
        ({"signals": ["SIGUSR1"], "to": "group"}, {"workers": 1}),
        sweeps.slow({"signals": ["SIGTERM"], "hook": "on_save_checkpoint", "step": 4}, {}),
        sweeps.slow({"signals": ["SIGTERM"], "to": "parent", "rank": 1}, {**FORKED_RANKS, "workers": 1}),
    ],
    ids=["under SLURM", "in a save", "one of two ranks"],
)
def test_a_process_that_hangs_is_killed_at_the_deadline_and_says_where(trouble, settings, tmp_path):
    requeues = "SIGUSR1" in trouble["signals"]
    environment, settings = under_slurm(tmp_path) if requeues else {}, {**settings, "save_every": 2}
    status = forked(tmp_path, environment, trouble={**trouble, "then": "hang"}, preemption_timeout=1, **settings)
    errors = (tmp_path / "stderr").read_text()
    assert status in (-signal.SIGKILL, 137), errors
    assert f"has not stopped within 1 seconds after {trouble['signals'][0]}" in errors and "in strike" in errors
    assert (tmp_path / "left").read_text() == ""
    if requeues:
        assert (tmp_path / "asked").read_text() == "requeue 4242 epoch=0-step=2.ckpt\n"
    assert forked(tmp_path, **settings) == 0
    assert_same_as_unbroken(tmp_path, 2, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_an_error_on_one_rank_ends_the_script_with_its_traceback(rank, tmp_path):
    if "save_on_exception" not in vars(job.ModelCheckpoint()):
        pytest.skip("needs a newer Lightning")
    settings = {"save_every": 2, "saver": {"save_on_exception": True, "save_last": True}}
    trouble = {"then": "raise", "rank": rank}
    status, errors = finish(script(tmp_path, trouble=trouble, devices=2, strategy="ddp", **settings))
    assert status != 0 and f"MemoryError: trouble on rank {rank}" in errors, errors
    assert forked(tmp_path, **settings, **FORKED_RANKS) == 0
    assert_same_as_unbroken(tmp_path, 2, **settings, **FORKED_RANKS)


@pytest.mark.slow
def test_ranks_that_the_script_started_itself_exit_together_and_resume_when_spawned(tmp_path):
    trouble = {"signals": ["SIGTERM"], "rank": 1}
    status, errors = finish(script(tmp_path, trouble=trouble, devices=2, strategy="ddp"))
    assert status == 143, errors
    status, errors = finish(script(tmp_path, devices=2, strategy="ddp_spawn"))
    assert status == 0, errors
    assert_same_as_unbroken(tmp_path, 4, **FORKED_RANKS)


@pytest.mark.slow
def test_a_dead_rank_ends_the_job_with_a_message(tmp_path):
    status, errors = finish(script(tmp_path, trouble={"signals": ["SIGKILL"]}, devices=2, strategy="ddp"))
    assert status != 0 and "Rank 1 is ending because another rank has died" in errors


@pytest.mark.slow
def test_two_torchrun_nodes_restart_after_a_killed_worker(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")  # as docs/cluster.md says
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1", "--max-restarts=3"]
    torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]
    settings = {"trouble": {"signals": ["SIGKILL"], "rank": 1, "step": 7}, "save_every": 2, "strategy": "ddp"}
    agents = [script(tmp_path, torchrun, num_nodes=2, devices=1, **settings) for _ in range(2)]
    try:
        for status, errors in map(finish, agents):
            assert status == 0, errors
    finally:
        for agent in agents:
            agent.terminate()
    assert_same_as_unbroken(tmp_path, 6, save_every=2, **FORKED_RANKS)


def test_sigkill_at_random_moments():
    benchmark = Path(__file__).parents[2] / "benchmarks" / "kill_anywhere.py"
    kills = "6" if sweeps.exhaustive() else "2"
    done = subprocess.run([sys.executable, benchmark, "--kills", kills], capture_output=True, text=True)
    assert done.returncode == 0 and f"{kills} kills" in done.stdout, done.stdout + done.stderr
    assert ", 0 with a checkpoint" not in done.stdout
