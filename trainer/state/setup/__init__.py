"""Describes what a run was set up with, and decides what a resume does when that has changed."""

from restrike.state.setup.component import Setup
from restrike.state.setup.differences import files_differ, may_be_same

__all__ = ["Setup", "files_differ", "may_be_same"]
