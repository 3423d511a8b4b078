"""The `restrike` command. Its modules import torch only inside `run`, so that `--help` answers at once."""

import argparse
import sys
from collections.abc import Sequence

from restrike.cli import check_resume, diff, inspect, preview, stages
from restrike.cli.errors import BAD_INPUT, is_input_error
from restrike.testing.report import printable

_TOOLS = {
    "inspect": (inspect, "show where a checkpoint's run was, what the file holds, and whether it is intact"),
    "diff": (diff, "show what differs between two checkpoints"),
    "preview": (preview, "draw one augmented batch, with its labels, boxes and masks, as a PNG"),
    "check-resume": (check_resume, "run a set-up briefly, unbroken and interrupted, and name what diverges"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command, such as `main(["fit", "--config", "run.yaml"])`, and returns its exit status."""
    parser = _parser()
    options, others = parser.parse_known_args(arguments)
    if others and "config_flags" not in options:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    options.config_flags = others
    try:
        return options.run(options)
    except Exception as error:
        if not is_input_error(error):
            raise
        print(f"restrike {options.command}: error: {printable(str(error))}", file=sys.stderr)
        return BAD_INPUT


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="restrike", description="A trainer that resumes bit for bit.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in stages.SUMMARIES.items():
        command = commands.add_parser(name, help=summary, description=_sentence(summary), allow_abbrev=False)
        stages.add_arguments(command, name)
        command.set_defaults(run=stages.run)
    for name, (tool, summary) in _TOOLS.items():
        command = commands.add_parser(name, help=summary, description=_sentence(summary))
        tool.add_arguments(command)
        command.set_defaults(run=tool.run)
    summary = "train on handwritten digits, kill the process, resume, and compare the weights"
    commands.add_parser("demo", help=summary, description=_sentence(summary)).set_defaults(run=_run_demo)
    return parser


def _sentence(summary: str) -> str:
    return f"{summary[0].upper()}{summary[1:]}."


def _run_demo(options: argparse.Namespace) -> int:
    from restrike.demo import run_demo

    return run_demo()
