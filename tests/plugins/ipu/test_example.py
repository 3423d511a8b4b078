import runpy
from pathlib import Path

from restrike.testing import check_resume

EXAMPLE = Path(__file__).resolve().parents[3] / "examples" / "ipu_classifier.py"


def test_the_example_learns_and_goes_on(executor):
    main = runpy.run_path(str(EXAMPLE))["main"]
    assert main(["--executor", executor, "--epochs", "1"]).global_step == 32
    trainer = main(["--executor", executor, "--epochs", "2"])
    assert trainer.ckpt_path.endswith("step=32.ckpt") and trainer.global_step == 64
    assert trainer.callback_metrics["accuracy"] > 0.9
    report = check_resume(lambda: main(["--executor", executor]), epochs=1, batches=2, steps=0)
    assert report.verdict == "exact" and not report.notes
