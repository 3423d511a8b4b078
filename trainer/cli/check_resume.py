"""`restrike check-resume`: whether a script or a config resumes bit for bit."""

import argparse

from restrike.cli.errors import InputError
from restrike.testing import ResumeDiverged, check_resume

DIVERGES = 1  # the exit status


def run(options: argparse.Namespace) -> int:
    path, *arguments = _command(options)
    try:
        extent = {"epochs": options.epochs, "batches": options.batches, "steps": options.steps}
        print(check_resume(path, arguments, ignore=options.ignore, **extent))
    except ResumeDiverged as diverged:
        print(diverged.report)
        return DIVERGES
    return 0


def _command(options: argparse.Namespace) -> list[str]:
    """The script, the first config or "-m", and its arguments."""
    flags, words = options.config_flags, options.words[1:] if options.words[:1] == ["--"] else options.words
    if options.module_words is not None:
        if options.config:
            raise InputError("--config and -m each name what to check. Pass one of them.")
        words = ["-m", *options.module_words, *options.words]  # argparse hands `words` what follows a "--"
    if options.config:
        first, *others = options.config
        if not first.endswith((".yaml", ".yml")):
            raise InputError(f"--config {first!r} is not named as YAML. Pass a .yaml or .yml file.")
        return [first, *(f"--config={path}" for path in others), *flags, *words]
    if flags:
        raise InputError(f"{flags[0]} is no option of the check. Pass the script's path, and then its own arguments.")
    if not words:
        raise InputError("Nothing to check. Pass a training script and its arguments, or --config with a YAML file.")
    return words
