"""`restrike check-resume`: whether a script or a config resumes bit for bit."""

import argparse

from restrike.cli.errors import InputError
from restrike.testing import ResumeDiverged, check_resume

DIVERGES = 1  # the exit status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False
    parser.usage = "%(prog)s [options] SCRIPT [its arguments]\n       %(prog)s [options] -c YAML [--SETTING VALUE ...]"
    parser.epilog = "Exit status: 0 if every resume is exact, 1 if one diverges, 2 if the check could not be made."
    parser.add_argument("-c", "--config", action="append", default=[], metavar="YAML", help="a config, as for fit")
    parser.add_argument("--epochs", type=int, default=2, metavar="N", help="how many epochs are run (default: 2)")
    parser.add_argument(
        "--batches", type=int, metavar="N", help="what an epoch is cut to (default: two updates and two batches more)"
    )
    parser.add_argument(
        "--ignore", action="append", default=[], metavar="NAME", help="something that may differ, named as reported"
    )
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="SCRIPT", help="the script and its own arguments")
    parser.set_defaults(config_flags=[])


def run(options: argparse.Namespace) -> int:
    path, *arguments = _command(options)
    try:
        print(check_resume(path, arguments, epochs=options.epochs, batches=options.batches, ignore=options.ignore))
    except ResumeDiverged as diverged:
        print(diverged.report)
        return DIVERGES
    return 0


def _command(options: argparse.Namespace) -> list[str]:
    """The script or the first config, and its arguments."""
    flags, words = options.config_flags, options.words[1:] if options.words[:1] == ["--"] else options.words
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
