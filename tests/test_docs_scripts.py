"""Follows the tutorial, and the how-to pages that start several processes, as their reader would."""

import logging
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from restrike.cli import main
from restrike.plugins.fsdp.sharded import has_new_torch
from support import sweeps

DOCS = Path(__file__).resolve().parents[1] / "docs"
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the pages' commands are for Linux")


def blocks(page):
    """The language and the text of each block."""
    return re.findall(r"(?ms)^```(\w+)\n(.*?)^```", (DOCS / page).read_text(encoding="utf-8"))


def shell(commands):
    environment = {**os.environ, "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
    with subprocess.Popen(["bash", "-ec", commands], env=environment, start_new_session=True, **pipes) as process:
        try:
            said = process.communicate(timeout=240)[0]
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0, commands + said
    return said


def killing(commands):
    """A busy machine may need more than the tutorial's second for four steps, so wait for the note of the fourth."""
    noted = """until grep -qE '"batch": ?23' killed/.restrike-self-check.json; do sleep 0.1; done"""
    return commands.replace("sleep 1\n", noted + "\n") + "wait $! || status=$?; [ $status = 137 ]"


@pytest.fixture
def in_this_process(capsys, caplog, monkeypatch):
    """Runs one command of the tutorial, and spares it the import of torch."""
    caplog.set_level(logging.INFO, logger="pytorch_lightning")

    def run(command):
        program, *arguments = command.split()
        caplog.clear()
        if program == "restrike":
            assert main(arguments) == 0
        else:
            monkeypatch.setattr(sys, "argv", arguments)
            exec(Path(arguments[0]).read_text().replace("time.sleep(0.05)", "pass"), {"__name__": "__main__"})
        return "".join(capsys.readouterr()) + caplog.text

    return run


def test_the_tutorial_prints_what_it_shows(in_this_process):
    """The run that is killed is always a real process. Under --all, every command goes through the shell."""
    run, said, shown = shell if sweeps.exhaustive() else in_this_process, "", 0
    for language, text in blocks("tutorial.md"):
        if language == "python":
            Path("train.py").write_text(text)
        elif language == "sh":
            said = shell(killing(text)) if "kill -9" in text else run(text)
        elif language == "text":
            assert [line for line in text.splitlines() if line not in said] == [], said
            shown += 1
    assert shown == 4


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_the_scripts_for_two_ranks_train_on_both(strategy):
    if strategy == "fsdp2" and not has_new_torch():
        pytest.skip("needs a newer torch")
    (script,) = (text for _, text in blocks("hardware.md") if f'strategy="{strategy}"' in text)
    Path("train.py").write_text(script + "assert (trainer.world_size, trainer.global_step) == (2, 64)\n")
    shell("python train.py")
    (saved,) = Path("runs").glob("*/*/*/checkpoints/*.ckpt")
    assert saved.is_dir() == (strategy == "fsdp2")
