"""Copies what a run has written."""

import os
import shutil
from pathlib import Path


def copy_outputs(source: Path, target: Path) -> None:
    shutil.copytree(source, target, symlinks=True, copy_function=_copy_file)


def _copy_file(source: str, target: str) -> None:
    # Checkpoints are large, and are replaced but never edited, so a link will do.
    (os.link if source.endswith(".ckpt") else shutil.copy2)(source, target)
