"""The `restrike` command. A command's module is imported only when it runs, since most of them import torch."""

import importlib
import sys
from collections.abc import Sequence

from restrike.cli.arguments import build_parser
from restrike.cli.errors import BAD_INPUT, is_input_error
from restrike.testing.report import printable


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command, such as `main(["fit", "--config", "run.yaml"])`, and returns its exit status."""
    parser = build_parser()
    options, others = parser.parse_known_args(arguments)
    if others and "config_flags" not in options:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    options.config_flags = others
    try:
        return importlib.import_module(options.module).run(options)
    except Exception as error:
        if not is_input_error(error):
            raise
        print(f"restrike {options.command}: error: {printable(str(error))}", file=sys.stderr)
        return BAD_INPUT
