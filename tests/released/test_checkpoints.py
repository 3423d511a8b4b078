"""Checkpoints that 0.1.1 wrote go on as they did under 0.1.1. See checkpoints.py for how they were made."""

import json
import math
import tarfile
from functools import partial
from pathlib import Path

import pytest
import torch

from released.checkpoints import RECORD, arithmetic, check
from released.setups import SETUPS

QUICK = ["cycled", "torchdata", "first in on_validation_epoch_end", "ended by max_steps", "IPU, host, shuffled"]
CASES = [
    pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in SETUPS if SETUPS[name].portable
]

pytestmark = [
    pytest.mark.skipif(
        torch.__version__ < "2.13", reason="the files hold the optimizer state and dropout of a newer torch"
    ),
    pytest.mark.filterwarnings("ignore::UserWarning"),  # a ResumeWarning is compared all the same
]


@pytest.mark.parametrize("name", CASES)
def test_a_released_checkpoint_resumes_as_it_did(name, tmp_path):
    if SETUPS[name].needs not in (None, "poptorch"):
        pytest.importorskip(SETUPS[name].needs)
    with tarfile.open(Path(__file__).with_name("0.1.1.tar.xz")) as archive:
        archive.extractall(tmp_path, (one for one in archive if one.name.startswith(f"{name}/")), filter="data")
    # Another processor may round differently.
    rounds_alike = json.loads((tmp_path / name / RECORD).read_text())["arithmetic"] == arithmetic()
    tolerance = {} if rounds_alike else {"close": partial(math.isclose, rel_tol=1e-4, abs_tol=1e-5)}
    assert check(name, tmp_path, **tolerance) == []
