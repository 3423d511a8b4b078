import runpy
from pathlib import Path

import pytest
import torch

from restrike.testing import check_resume

pytest.importorskip("nvidia.dali")
EXAMPLE = Path(__file__).parents[3] / "examples" / "dali_classifier.py"


def test_the_example_goes_on_where_it_stopped(samples):
    folder, main = samples(7).root, runpy.run_path(str(EXAMPLE))["main"]

    def train(out, steps):
        return main([str(folder), "--out", out, "--steps", str(steps), "--batch-size", "2"])

    train("stopped", 5)
    resumed, unbroken = train("stopped", 9), train("unbroken", 9)
    assert resumed.ckpt_path and not unbroken.ckpt_path
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)
    report = check_resume(lambda: train("stopped", 9), steps=0)
    assert report.verdict == "exact" and not report.notes
