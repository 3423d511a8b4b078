"""The main tests of resuming, validation, callbacks, logging and DDP, run again on the stand-in device."""

import os
from pathlib import Path

import pytest

from support import standin, sweeps
from support.new_process import in_new_process

TESTS = Path(__file__).parents[1]
# The first two leave their own tensors on the CPU, and the stand-in has no sparse tensors.
POSSIBLE = "not (dataloader_iter or (counters and stock) or sparse)"
SELECTIONS = {
    "like Lightning": ("trainer/test_like_lightning.py", "counters and (defaults or intervals or several or manual)"),
    "resume": ("trainer/test_resume_training.py", "early_stopping_inside or model_checkpoints"),
    "ranks": ("plugins/test_ddp.py", "habits or stream_ends or rebuilt or (counts_each and DataLoader)"),
    "all like Lightning": ("trainer/test_like_lightning.py", "counters"),
    "all of resume": ("trainer/test_resume_training.py", "test"),
    "start hooks": ("trainer/test_resume_start_hooks.py", "test"),
    "background saves": ("trainer/test_background_saves.py", "not gpu"),
    "resume on ranks": ("plugins/test_ddp_resume.py", "stock or (same_layout and pipeline)"),
}


@pytest.mark.parametrize("name", [*list(SELECTIONS)[:1], *map(sweeps.slow, list(SELECTIONS)[1:])])
def test_they_pass(name, tmp_path):
    def work():
        for variable in ("LOCAL_RANK", "WORLD_SIZE", "NODE_RANK", "PYTEST_XDIST_WORKER"):
            os.environ.pop(variable, None)
        options = ["-q", "--tb=short", "-p", "support.standin.everywhere", "-p", "no:cacheprovider"]
        with open(tmp_path / "output", "w") as output:
            os.dup2(output.fileno(), 1)
        return pytest.main([*options, f"--basetemp={tmp_path / 'runs'}", f"-k=({chosen}) and {POSSIBLE}", str(path)])

    standin.skip_if_impossible()
    path, chosen = TESTS / SELECTIONS[name][0], SELECTIONS[name][1]
    assert in_new_process(work) == pytest.ExitCode.OK, (tmp_path / "output").read_text()
