"""Checks that a set-up of yours resumes bit for bit. Importing this brings in neither torch nor Lightning."""

from restrike.testing.check import check_resume
from restrike.testing.report import CannotCheck, Report, ResumeDiverged

__all__ = ["CannotCheck", "Report", "ResumeDiverged", "check_resume"]
