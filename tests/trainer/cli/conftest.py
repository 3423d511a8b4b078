import json
import sys
from dataclasses import dataclass

import cv2
import numpy as np
import pytest

from restrike.cli import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture
def restrike(capsys, tmp_path):
    """Runs the command in this process."""

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return Outcome(status, *capsys.readouterr())

    yield run
    # Each test has its own `models.py`.
    for name in {path.stem for path in tmp_path.iterdir() if path.suffix == ".py" or path.name == "examples"}:
        for module in [module for module in sys.modules if module.partition(".")[0] == name]:
            del sys.modules[module]


@pytest.fixture
def coco(tmp_path):
    """One grey image whose one object has the box (40, 60) to (120, 140), and the left half of that as its mask."""
    (tmp_path / "coco/images").mkdir(parents=True)
    cv2.imwrite("coco/images/1.png", np.full((160, 200, 3), 100, np.uint8))
    outline = [40, 60, 80, 60, 80, 140, 40, 140]
    document = {
        "images": [{"id": 1, "file_name": "1.png", "width": 200, "height": 160}],
        "annotations": [
            {"id": 1, "image_id": 1, "category_id": 3, "bbox": [40, 60, 80, 80], "segmentation": [outline]}
        ],
        "categories": [{"id": 3, "name": "crate"}],
    }
    (tmp_path / "coco/instances.json").write_text(json.dumps(document))
