"""`restrike fit`, `validate`, `test` and `predict`: Lightning is imported only after the user's own code."""

import argparse

from restrike.cli.user_code import importable_user_code


def run(options: argparse.Namespace) -> int:
    flags = ["--help" if flag == "--help-all" else flag for flag in options.config_flags]
    if flags and not flags[0].startswith("-"):
        flags.insert(0, "--config")
    with importable_user_code(flags):
        from restrike.cli.configured_run import ConfiguredRun

        ConfiguredRun(options.command, flags).run()
    return 0
