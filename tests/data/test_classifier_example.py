import runpy
import shutil
from pathlib import Path

import pytest

SCRIPT = Path(__file__).resolve().parents[2] / "examples" / "image_classifier.py"


def test_validation_folders_that_would_shift_the_labels_are_refused(photos, tmp_path, capsys):
    val = shutil.copytree(photos, tmp_path / "val", ignore=shutil.ignore_patterns("a"))
    with pytest.raises(SystemExit):
        runpy.run_path(str(SCRIPT))["main"]([str(photos), f"--val={val}", f"--out={tmp_path / 'out'}"])
    assert "has the classes ['a']" in capsys.readouterr().err
