"""One process of one group: runs its checks, and appends each outcome to a file as soon as it is known.

A group's module has `checks(setting)`, which gives functions by name. Each returns what it saw, or raises.
"""

import faulthandler
import importlib
import json
import os
import sys
import traceback
from pathlib import Path

from gpu_check.__main__ import FAILED, PASSED, SKIPPED, WAITING
from gpu_check.setting import Setting, Unavailable


def failure(error):
    missing = error.name if isinstance(error, ModuleNotFoundError) else None
    if missing and not missing.startswith(("restrike", "gpu_check")):
        return SKIPPED, f"{missing} is not installed"
    if isinstance(error, Unavailable):
        return SKIPPED, str(error)
    frames = "".join(traceback.format_tb(error.__traceback__)[-6:])
    return FAILED, f"{type(error).__name__}: {str(error)[:1500]}\n{frames}"


def main(group, phase, device, results, seconds):
    def record(*row):
        with open(results, "a") as file:
            file.write(json.dumps(row) + "\n")

    faulthandler.enable()
    faulthandler.dump_traceback_later(max(float(seconds) - 3, 0.1))  # shows where it hangs, before it is stopped
    rank, ranks = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    setting = Setting(device, Path.cwd(), phase == "resumed", rank, ranks)
    try:
        checks = importlib.import_module(f"gpu_check.groups.{group}").checks(setting)
    except Exception as error:
        return record(f"all of {group}", *failure(error))
    for name, check in checks.items():
        try:
            record(name, WAITING if phase == "unbroken" else PASSED, check())
        except Exception as error:
            status, detail = failure(error)
            record(name, status, detail)
            if status == FAILED and setting.ranks > 1:
                os._exit(1)  # the ranks are out of step


if __name__ == "__main__":
    main(*sys.argv[1:])
