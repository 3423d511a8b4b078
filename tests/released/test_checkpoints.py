"""Checkpoints that a release wrote go on as they did under it. See checkpoints.py for how they were made."""

import json
import math
import tarfile
from pathlib import Path

import pytest
import torch

from released.checkpoints import RECORD, arithmetic, check
from released.setups import SETUPS

ARCHIVES = {path.name.removesuffix(".tar.xz"): path for path in sorted(Path(__file__).parent.glob("*.tar.xz"))}
QUICK = {
    "0.1.1": ["cycled", "torchdata", "first in on_validation_epoch_end", "ended by max_steps", "IPU, host, shuffled"],
    "0.1.2": ["IPU, host, no bias", "stateful stream"],
}


def cases():
    for version, path in ARCHIVES.items():
        with tarfile.open(path) as archive:
            for name in (one.removesuffix(f"/{RECORD}") for one in archive.getnames() if one.endswith(RECORD)):
                yield pytest.param(version, name, marks=() if name in QUICK[version] else pytest.mark.slow)


pytestmark = [
    pytest.mark.skipif(
        torch.__version__ < "2.13", reason="the files hold the optimizer state and dropout of a newer torch"
    ),
    pytest.mark.filterwarnings("ignore::UserWarning"),  # a ResumeWarning is compared all the same
]


@pytest.mark.parametrize(("version", "name"), list(cases()))
def test_a_released_checkpoint_resumes_as_it_did(version, name, tmp_path):
    if SETUPS[name].needs not in (None, "poptorch"):
        pytest.importorskip(SETUPS[name].needs)
    with tarfile.open(ARCHIVES[version]) as archive:
        archive.extractall(tmp_path, (one for one in archive if one.name.startswith(f"{name}/")), filter="data")

    def close(found, expected, where):  # another processor may round differently
        is_noise = any(repr(key) in where for key in SETUPS[name].noise)
        return is_noise or math.isclose(found, expected, rel_tol=1e-4, abs_tol=1e-5)

    rounds_alike = json.loads((tmp_path / name / RECORD).read_text())["arithmetic"] == arithmetic()
    tolerance = {} if rounds_alike else {"close": close}
    assert check(name, tmp_path, **tolerance) == []
