"""The `restrike` command. Its modules import torch only inside `run`, so that `--help` answers at once."""

import argparse
from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="restrike", description="A trainer that resumes bit for bit.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="train on handwritten digits, kill the process, resume, and compare the weights")
    parser.parse_args(arguments)
    from restrike.demo import run_demo

    return run_demo()
