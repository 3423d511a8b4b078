"""`make gpu-check`, rehearsed on the CPU."""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.slow


def gpu_check(arguments):
    command = ["make", "--silent", "-C", ROOT, "gpu-check", f"PYTHON={sys.executable}", f"ARGS={arguments}"]
    return subprocess.run(command, capture_output=True, text=True)


def with_module(name, source, folder, monkeypatch):
    (folder / f"{name}.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(folder))


@pytest.mark.timeout(1200)
def test_the_whole_rehearsal_passes():
    if not all(map(find_spec, ("optax", "nvidia"))):
        pytest.skip("needs the jax and dali extras")
    done = gpu_check("--rehearse --minutes 19")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "a rehearsal on the CPU" in done.stdout and "32 passed, 0 skipped, 0 failed" in done.stdout
    exact = re.findall(r"passed +(\w+), (\S+): bit for bit", done.stdout)
    nets, precisions = ("ResNet", "Transformer", "LSTM"), ("32-true", "16-mixed", "bf16-mixed")
    assert exact == [(net, precision) for net in nets for precision in precisions]
    assert re.findall(r"\d\.\d\d x ([\w ]+) \(", done.stdout) == ["Lightning", "Lightning", "a DataLoader", "DALI"]


def test_what_is_missing_is_skipped_by_name_and_a_crash_costs_only_its_group(tmp_path, monkeypatch):
    with_module("jax", "raise ModuleNotFoundError(name='jax')", tmp_path, monkeypatch)
    with_module("nvidia", "import os, sys\nif 'dali' in sys.argv: os._exit(7)", tmp_path, monkeypatch)
    done = gpu_check("--rehearse --minutes 19 --only dali jax")
    assert "FAILED  the rest of dali: The unbroken process ended with code 7." in done.stdout
    assert "skipped all of jax: jax is not installed" in done.stdout and done.returncode


def test_a_process_that_hangs_is_stopped(tmp_path, monkeypatch):
    with_module("torch", "import time; time.sleep(600)", tmp_path, monkeypatch)
    done = gpu_check("--minutes 0.1")
    assert "was stopped after 2 s" in done.stderr and done.returncode


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_it_says_so_and_fails():
    done = gpu_check("")
    assert "sees no CUDA GPU" in done.stderr and done.returncode and not done.stdout
