"""`restrike check-resume`: whether a script or a config resumes bit for bit."""

import argparse
import sys

from restrike.testing import CannotCheck, ResumeDiverged, check_resume


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] SCRIPT [its arguments]\n       %(prog)s [options] --config YAML [-- flags]"
    parser.epilog = "Exit status: 0 if every resume is exact, 1 if one diverges, 2 if the check could not be made."
    parser.add_argument("--config", metavar="YAML", help="check a config of `restrike fit` instead of a script")
    parser.add_argument("--epochs", type=int, default=2, metavar="N", help="how many epochs are run (default: 2)")
    parser.add_argument(
        "--batches", type=int, metavar="N", help="what an epoch is cut to (default: two updates and two batches more)"
    )
    parser.add_argument(
        "--ignore", action="append", default=[], metavar="NAME", help="something that may differ, named as reported"
    )
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="SCRIPT", help="the script and its own arguments")


def run(options: argparse.Namespace) -> int:
    words = options.words[1:] if options.words[:1] == ["--"] else options.words
    words = [options.config, *words] if options.config else words
    try:
        if not words:
            raise CannotCheck(
                "Nothing to check. Pass a training script and its arguments, or --config with a YAML file."
            )
        if options.config and not options.config.endswith((".yaml", ".yml")):
            raise CannotCheck(f"--config {options.config!r} is not named as YAML. Pass a .yaml or .yml file.")
        print(check_resume(words[0], words[1:], epochs=options.epochs, batches=options.batches, ignore=options.ignore))
    except ResumeDiverged as diverged:
        print(diverged.report)
        return 1
    except (CannotCheck, ValueError) as error:
        print(error, file=sys.stderr)
        return 2
    return 0
