"""Describes what a run was set up with, and decides what a resume does when that has changed."""

from restrike.state.setup.component import Setup
from restrike.state.setup.differences import early_differences, files_differ

__all__ = ["Setup", "early_differences", "files_differ"]
