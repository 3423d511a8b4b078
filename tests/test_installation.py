"""Restrike installs from a wheel and from a git URL, and runs outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
LOAD_A_JPEG = """
import hashlib, numpy as np, simplejpeg
from restrike.data import Pipeline, extensions_in_use, ops

jpeg = simplejpeg.encode_jpeg(np.random.default_rng(0).integers(0, 256, (90, 90, 3), np.uint8))
steps = [ops.Decode(), ops.RandomResizedCrop(48), ops.Normalize(0.4, 0.3)]
batch = next(Pipeline([{"image": jpeg}] * 8, steps, batch_size=8).iterator("numpy"))
print(any(extensions_in_use().values()), hashlib.sha256(batch["image"]).hexdigest())
"""


def python(*arguments, **environment):
    done = subprocess.run([sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(folder, **environment):
    """The folder that a new wheel is installed in, and a PYTHONPATH that finds it."""
    python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", "wheels", f"git+{ROOT.as_uri()}", **environment)
    python("-m", "pip", "install", "--no-deps", "--target", "site", *map(str, folder.glob("wheels/*.whl")))
    site = folder / "site"
    assert sorted(path.name for path in site.iterdir() if path.suffix != ".dist-info") == ["bin", "restrike"]
    path = os.pathsep.join([str(site), os.environ["PYTHONPATH"]])
    where = python("-c", "import restrike.data; print(restrike.data.__file__)", PYTHONPATH=path)
    assert Path(where.strip()).is_relative_to(site)
    return site, path


@pytest.mark.slow
def test_it_installs_without_a_compiler_and_gives_the_same_pixels(tmp_path):
    site, path = install(tmp_path, CC="no-such-compiler")
    assert not list(site.rglob("*.so"))
    used, digest = python("-c", LOAD_A_JPEG, PYTHONPATH=path).split()
    assert used == "False" and digest == python("-c", LOAD_A_JPEG).split()[1]


@pytest.mark.slow
def test_a_wheel_from_a_git_url_runs_the_demo(tmp_path):
    site, path = install(tmp_path)
    report = python(str(site / "bin" / "restrike"), "demo", PYTHONPATH=path)
    assert "Resumed at epoch 3, batch 15." in report and "identical to the unbroken run's: yes" in report
    assert float(report.split("Validation accuracy: ")[1].split("%")[0]) > 95
