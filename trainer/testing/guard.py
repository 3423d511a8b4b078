"""Ends a script that is about to change a real checkpoint or log by itself, where the Trainer has no say."""

import hashlib
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_PRECIOUS = re.compile(r"\.(ckpt|pt|pth|safetensors)$|^metrics\.csv$|^hparams\.yaml$|\.tfevents\.")
_WRITING = os.O_WRONLY | os.O_RDWR


def guard_real_files(scratch: Path, refuse: Callable[[str], None]) -> None:
    """For the rest of this process. Python's audit events do not cover native code, such as `torch.save` to a path."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("open", "os.remove", "os.rename", "os.truncate", "shutil.rmtree"):
            return
        for path in map(os.path.realpath, _changed_by(event, arguments)):
            if not _PRECIOUS.search(os.path.basename(path)) or Path(path).is_relative_to(scratch):
                continue
            # On the disk, so that later runs may replace what an earlier run of the check has made.
            made_by_the_check = scratch / f"made-{hashlib.sha256(os.fsencode(path)).hexdigest()}"
            if not os.path.exists(path):
                made_by_the_check.touch()
            elif not made_by_the_check.exists():
                refuse(
                    f"Its own code was about to overwrite or delete {path}, and was stopped. Give it another output "
                    "folder for the check."
                )

    sys.addaudithook(audit)


def _changed_by(event: str, arguments: tuple[Any, ...]) -> Iterator[str]:
    if event == "open" and not arguments[2] & _WRITING:
        return
    for path in arguments[: 2 if event == "os.rename" else 1]:
        if not isinstance(path, int):
            yield os.fsdecode(path)
            if event in ("shutil.rmtree", "os.rename"):
                yield from (os.path.join(root, name) for root, _, names in os.walk(os.fsdecode(path)) for name in names)
