import json
import re
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np
import pytest
import yaml

ROOT = Path(__file__).parents[3]
PAGE = (ROOT / "docs/reference/command-line.md").read_text(encoding="utf-8")
BOTH_PAGES = (ROOT / "docs/command-line.md").read_text(encoding="utf-8") + PAGE
CONFIG, PLUGIN_CONFIG = re.findall(r"```yaml\n(.*?)```", BOTH_PAGES, re.DOTALL)
pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory")


@pytest.fixture
def clone(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    rng = np.random.default_rng(0)
    for folder in ("train/cat", "train/dog", "val/cat", "val/dog"):
        (tmp_path / "photos" / folder).mkdir(parents=True)
        for number in range(2):
            cv2.imwrite(f"photos/{folder}/{number}.jpg", rng.integers(0, 256, (24, 32, 3), np.uint8))


def test_the_config_is_the_example():
    assert yaml.safe_load(CONFIG) == yaml.safe_load((ROOT / "examples/image_classifier.yaml").read_bytes())


def test_every_command_runs(restrike, clone, coco):
    said = {}
    for line in "".join(re.findall(r"```sh\n(.*?)```", BOTH_PAGES, re.DOTALL)).splitlines():
        _, command, *flags = shlex.split(line, comments=True)
        outcome = restrike(command, *(flag for flag in flags if flag != "--masks" or find_spec("pycocotools")))
        assert outcome.status == 0, line + outcome.out + outcome.err
        said[command] = outcome.out
    assert "accuracy" in said["validate"] and said["diff"].startswith("The same")
    facts = json.loads(said["inspect"])
    assert (facts["epoch"], facts["step"]) == (9, 10)
    documented = re.findall(r"`(\w+)`", "".join(re.findall(r"^\| (.*?) \|", PAGE.split("JSON key")[1], re.MULTILINE)))
    assert set(facts) <= set(documented)
    assert cv2.imread("batch.png") is not None and cv2.imread("preview.png") is not None


def test_the_plugin_config_runs(restrike, clone):
    Path("ipu.yaml").write_text(PLUGIN_CONFIG)
    Path("plain.py").write_text(
        "import torch\nfrom examples.image_classifier import Classifier\n\n"
        "class Plain(Classifier):\n"
        "    def training_step(self, batch):\n"
        "        return self(batch['image']).sum()\n"
    )
    flags = ["--model=plain.Plain", "--model.num_classes=2", "--data.train.batch_size=1", "--trainer.max_epochs=1"]
    assert restrike("fit", "examples/image_classifier.yaml", "-c", "ipu.yaml", *flags, "--data.val=null").status == 0
    report = restrike("inspect", "runs/classifier/checkpoints/last.ckpt").out
    assert "1 rank(s), IPUPlugin" in report and "step       2\n" in report and "val[0]" not in report


def test_help_imports_no_torch():
    commands = re.findall(r"`([a-z-]+)`", "".join(re.findall(r"^\| (.*?) \|", PAGE.split("## ")[0], re.MULTILINE)))
    script = """
import contextlib, runpy, sys
for command in [[], *([name] for name in sys.argv[1:])]:
    sys.argv[1:] = [*command, "--help"]
    with contextlib.suppress(SystemExit):
        runpy.run_module("restrike", run_name="__main__")
assert "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script, *commands], capture_output=True, text=True)
    assert done.returncode == 0 and not done.stderr
    assert len(commands) == 10 and all(f"usage: restrike {command}" in done.stdout for command in commands)
