"""`make gpu-check`, rehearsed on the CPU."""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from support import standin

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
    assert "a rehearsal on the CPU" in done.stdout and "35 passed, 0 skipped, 0 failed" in done.stdout
    exact = re.findall(r"passed +(\w+), (\S+): bit for bit", done.stdout)
    nets, precisions = ("ResNet", "Transformer", "LSTM"), ("32-true", "16-mixed", "bf16-mixed")
    assert exact == [(net, precision) for net in nets for precision in precisions]
    assert re.findall(r"\d\.\d\d x ([\w ]+) \(", done.stdout) == ["Lightning", "Lightning", "a DataLoader", "DALI"]


def test_the_nccl_group_passes_with_a_single_device(tmp_path):
    """The rehearsal has two ranks, and neither SyncBatchNorm nor a communication hook."""

    def work():
        sys.path.insert(0, str(ROOT / "benchmarks"))
        from gpu_check.groups import nccl
        from gpu_check.setting import Setting

        class OneDevice(Setting):
            hardware = property(lambda self: {"accelerator": standin.StandInAccelerator(), "devices": 1})

            def size(self, on_gpu, in_rehearsal):
                return "deviceonly" if on_gpu == "nccl" else in_rehearsal

        torch.distributed.is_nccl_available = lambda: True
        settings = [OneDevice("cuda", tmp_path, resuming, 0, 1) for resuming in (False, True)]
        return [check() for setting in settings for check in nccl.checks(setting).values()]

    assert standin.on_device(work) == [None] * 4 + ["bit for bit from 1 save(s), in a new process"] * 4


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
