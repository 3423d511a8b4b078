import runpy
from pathlib import Path

import pytest
import torch

from restrike.testing import check_resume

pytest.importorskip("flax")


@pytest.mark.slow
def test_the_example_learns_the_digits_and_resumes_exactly(tmp_path):
    main = runpy.run_path(str(Path(__file__).resolve().parents[3] / "examples" / "flax_digits.py"))["main"]
    unbroken = main(["--epochs=2", f"--out={tmp_path / 'unbroken'}"])
    assert unbroken.callback_metrics["val_accuracy"] > 0.75
    main(["--epochs=2", "--max-steps=33", f"--out={tmp_path / 'broken'}"])
    resumed = main(["--epochs=2", f"--out={tmp_path / 'broken'}"])
    assert "step=30" in str(resumed.ckpt_path) and resumed.global_step == 48
    weights = resumed.lightning_module.state_dict()
    assert weights["params.batch_stats.BatchNorm_0.mean"].any()
    torch.testing.assert_close(weights, unbroken.lightning_module.state_dict(), rtol=0, atol=0)
    assert resumed.callback_metrics == unbroken.callback_metrics
    report = check_resume(lambda: main([f"--out={tmp_path / 'broken'}"]), epochs=1, steps=0)
    assert report.verdict == "exact" and not report.notes
