"""Restrike installs from a wheel and from a git URL, and runs outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")


def python(*arguments, **environment):
    done = subprocess.run([sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_a_wheel_from_a_git_url_runs_the_demo(tmp_path):
    python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", "wheels", f"git+{ROOT.as_uri()}")
    python("-m", "pip", "install", "--no-deps", "--target", "site", *map(str, tmp_path.glob("wheels/*.whl")))
    site = tmp_path / "site"
    assert sorted(path.name for path in site.iterdir() if path.suffix != ".dist-info") == ["bin", "restrike"]
    path = os.pathsep.join([str(site), os.environ["PYTHONPATH"]])
    where = python("-c", "import restrike.data; print(restrike.data.__file__)", PYTHONPATH=path)
    assert Path(where.strip()).is_relative_to(site)
    report = python(str(site / "bin" / "restrike"), "demo", PYTHONPATH=path)
    assert "Resumed at epoch 3, batch 15." in report and "identical to the unbroken run's: yes" in report
    assert float(report.split("Validation accuracy: ")[1].split("%")[0]) > 95
