"""Ends a run when the user's own code is about to change a real checkpoint or log."""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from restrike.testing.run import Run

_PROTECTED = re.compile(r"\.(ckpt|pt|pth|pth\.tar|safetensors|log)$|^metrics\.csv$|^hparams\.yaml$|\.tfevents\.")
_WRITING = os.O_WRONLY | os.O_RDWR


def audit(run: Run, event: str, arguments: tuple[Any, ...]) -> None:
    """For `sys.addaudithook`, which does not see the files that native code opens."""
    if event in ("open", "os.remove", "os.rename", "os.truncate", "shutil.rmtree"):
        for path in _changed_by(event, arguments):
            if _PROTECTED.search(os.path.basename(os.path.realpath(path))):
                before_change(run, path)


def before_change(run: Run, name: str | os.PathLike[str]) -> None:
    path = os.path.realpath(name)
    if Path(path).is_relative_to(run.job.folder):
        return
    # A marker file, so that a later run may replace a file that an earlier run of the check created.
    made_by_the_check = run.job.folder / f"made-{hashlib.sha256(os.fsencode(path)).hexdigest()}"
    if not os.path.exists(path):
        made_by_the_check.touch()
    elif os.path.isfile(path) and not made_by_the_check.exists():
        run.end(
            f"Its own code was about to overwrite or delete {path}, and was stopped. Move that file, or give the run "
            "another output folder for the check."
        )


def _changed_by(event: str, arguments: tuple[Any, ...]) -> Iterator[str]:
    if event == "open":
        adds_to_a_log = arguments[2] & os.O_APPEND and str(arguments[0]).endswith(".log")
        if adds_to_a_log or not arguments[2] & _WRITING:
            return
    for path in arguments[: 2 if event == "os.rename" else 1]:
        if not isinstance(path, int):
            yield os.fsdecode(path)
            if event in ("shutil.rmtree", "os.rename"):
                yield from (os.path.join(root, name) for root, _, names in os.walk(os.fsdecode(path)) for name in names)
