"""One job at a time trains into a folder, and reading changes nothing there."""

import contextlib
import copy
import os
import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from pytorch_lightning.callbacks import LambdaCallback
from pytorch_lightning.loggers import CSVLogger

from restrike import ResumeError
from restrike.checkpoints import claim
from support.folders import Tiny, at_step, every, fit, steps_in, trainer_with
from support.live_job import WithWorker, live_job
from support.ranks import on_ranks

IN_USE = r"Another job \(process \d+ on .+\) is training into .*"


@pytest.fixture
def quick_claims(monkeypatch):
    monkeypatch.setattr(claim, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(claim, "PATIENCE_SECONDS", 0.5)


def contents(folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {path: "claim" if "claim" in path.name else (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


@pytest.mark.parametrize("host", [None, "elsewhere"])
def test_a_live_job_is_named_and_a_killed_one_blocks_nothing(host, monkeypatch):
    with live_job(host) as (process, _):
        before = contents("run")
        for ckpt_path in ("auto", None):
            with pytest.raises(ResumeError, match=rf"process {process.pid} on {host or ''}.* into {Path.cwd()}/run"):
                fit(6, every(2), ckpt_path=ckpt_path)
        assert contents("run") == before
        os.kill(process.pid, signal.SIGKILL)  # its loader's worker lives on
        while process.is_alive():
            time.sleep(0.01)
        monkeypatch.setattr(claim, "PATIENCE_SECONDS", 0.3 if host else 1000)  # on this host there is no wait
        assert fit(6, every(2), module=WithWorker()).steps == [2, 3, 4, 5] and steps_in() == {"step=6.ckpt": 6}


def test_a_stalled_job_that_was_taken_for_dead_stops_without_saving(quick_claims):
    def wake():
        os.kill(process.pid, signal.SIGCONT)
        pipe.send("go on")
        assert pipe.poll(120) and "has taken over" in pipe.recv() and not Path("run/step=4.ckpt").exists()

    with live_job("elsewhere") as (process, pipe):
        os.kill(process.pid, signal.SIGSTOP)
        assert fit(4, every(2), at_step(2, wake), module=WithWorker()).steps == [2, 3]


def test_a_claim_of_long_ago_causes_no_wait(monkeypatch):
    monkeypatch.setattr(claim, "PATIENCE_SECONDS", 1000)
    Path("run").mkdir()
    Path("run/.restrike-claim-other-1-1-0").write_text(f"process 1 on elsewhere\n{time.time() - 3600}\n")
    fit(2, every(2))
    assert steps_in() == {"step=2.ckpt": 2}


def test_without_proc_the_renewals_decide(monkeypatch):
    monkeypatch.setattr(claim, "_machine", lambda: "unknown")
    with live_job(), pytest.raises(ResumeError, match=IN_USE):
        fit(6, every(2))


def test_of_jobs_that_start_at_once_one_gets_the_folder():
    def contend(_):
        start.wait()
        with contextlib.ExitStack() as stack:
            stack.callback(end.wait)
            with contextlib.suppress(ResumeError):
                held.append(claim.Claim("run").__enter__())

    start, end, held = threading.Barrier(4), threading.Barrier(4), []
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(contend, range(4)))
    (winner,) = held
    winner.__exit__()


@pytest.mark.parametrize(
    ("folder", "version", "ckpt_path"), [("run", 0, None), (None, "named", None), (None, None, "auto")]
)
def test_a_second_fit_in_one_process_is_refused_before_it_touches_the_logs(folder, version, ckpt_path):
    def start(*callbacks, ckpt_path):
        fit(4, every(2, folder), *callbacks, logger=CSVLogger("logs", version=version), ckpt_path=ckpt_path)

    def second():
        before = contents(".")
        with pytest.raises(ResumeError, match=IN_USE):
            start(ckpt_path=ckpt_path)
        assert contents(".") == before and any(path.name == "metrics.csv" for path in before)

    start(at_step(3, second), ckpt_path="auto")


def test_every_rank_of_a_second_job_is_refused():
    def second_job():
        os.chdir(here)
        with pytest.raises(ResumeError, match=IN_USE):
            fit(4, every(2), ckpt_path=None, devices=2, strategy="ddp", logger=CSVLogger("logs", version=0))

    def second():
        before = contents(".")
        on_ranks(2, second_job)
        assert contents(".") == before

    here = os.getcwd()
    fit(4, every(2), at_step(3, second), logger=CSVLogger("logs", version=0))


def test_reading_beside_a_live_job_changes_nothing():
    def read():
        Path("run/.step=4.ckpt.0.restrike-unfinished").touch()
        before = contents("run")
        trainer_with(every(2, save_last=True)).validate(Tiny(), ckpt_path="auto", verbose=False)
        trainer_with(every(2), fast_dev_run=True).fit(Tiny(), ckpt_path="auto")
        assert contents("run") == before

    assert fit(4, every(2), at_step(3, read)).steps == [0, 1, 2, 3]


def test_a_reader_survives_the_deletion_of_the_file_that_it_chose():
    fit(2, every(2))
    deleting = LambdaCallback(setup=lambda *_, stage: os.remove("run/step=2.ckpt"))
    assert trainer_with(every(2), deleting).validate(Tiny(), ckpt_path="auto", verbose=False) == [{"score": 5.0}]


def test_the_claim_ends_with_the_fit_however_that_ends():
    with pytest.raises(ZeroDivisionError):
        fit(4, every(2), at_step(1, lambda: 1 / 0))
    assert not Path("run").exists() and "restrike-claim" not in [thread.name for thread in threading.enumerate()]


def test_a_saver_that_is_copied_during_a_fit_is_an_ordinary_one():
    saver, copies = every(2, save_last=True), []
    fit(2, saver, at_step(1, lambda: copies.extend([copy.deepcopy(saver), pickle.loads(pickle.dumps(saver))])))
    for steps, copied in zip((4, 6), copies, strict=True):
        fit(steps, copied)
        assert steps_in() == {f"step={steps}.ckpt": steps, "last.ckpt": steps}


def test_a_fit_in_a_hook_of_another_is_the_same_job_but_may_not_resume_it():
    def probe():
        assert fit(1, every(1, None, "probe"), ckpt_path=None).steps == [0]
        with pytest.raises(ResumeError, match=IN_USE):
            fit(1, every(1, None))

    fit(4, every(2, None), at_step(3, probe))
    assert steps_in("checkpoints") == {"probe.ckpt": 1, "step=4.ckpt": 4}
