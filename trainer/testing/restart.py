"""Starts a stopped job again, as a scheduler would, to see whether ckpt_path="auto" finds its checkpoint."""

import os
import re
import secrets
import time
from dataclasses import replace
from pathlib import Path

from restrike.testing import report
from restrike.testing.report import Coverage, Report
from restrike.testing.run import Place
from restrike.testing.subject import Subject
from restrike.testing.trial import Trial

NAME = "ckpt_path"  # for `ignore`
_SUBJECT = "Whether a restart finds its checkpoint"
_NO_FILE = "No ModelCheckpoint saves more than weights. Add one that does, such as ModelCheckpoint(save_last=True)."
_OTHER_FOLDER = (
    "Give the Trainer a ModelCheckpoint(dirpath=...) that is the same at each start: with no time, random id or "
    "self-numbered logger version in it."
)


def restart_failure(subject: Subject, trial: Trial, coverage: Coverage) -> Report | None:
    """Uses up the trial's last stop."""
    job, saved, stop = trial.job, trial.record, trial.stops[-1]
    if not saved.uses_auto or NAME in subject.ignore:
        reason = f"{NAME} is ignored" if saved.uses_auto else '`fit` is not given ckpt_path="auto"'
        coverage.left_out.append(f"{_SUBJECT}: {reason}.")
        return None
    if saved.unknown_logger:
        coverage.left_out.append(
            f"{_SUBJECT}: the {saved.unknown_logger} chooses the folder, and asking it might start a real run. With "
            "ModelCheckpoint(dirpath=...) it is checked."
        )
        return None
    time.sleep(max(os.path.getmtime(stop.checkpoint) + 1 - time.time(), 0))  # a name may hold the time in seconds
    folders = [stop.outputs / Path(folder).relative_to(job.outputs) for folder in saved.save_folders]
    if folders and not any(file.is_file() for folder in folders for file in folder.rglob("[!.]*")):
        folders[0].mkdir(parents=True, exist_ok=True)
        stop.checkpoint.rename(folders[0] / "last.ckpt")
        coverage.left_out.append("Whether the job ever saves: it had not by then, so the restart was given a file.")
    records = subject.run(replace(job, resumes=stop, searches=True, until=Place(0, 0), seed=secrets.randbits(32)))
    error, found = next((record.error for record in records if record.error), None), records[0].resumed_from
    if found and not error:
        coverage.covered.append(f'A restart with ckpt_path="auto", which found its checkpoint in {Path(found).parent}.')
        name = found.removeprefix(str(job.outputs))
        if any(re.search(time.strftime("%Y.?%m.?%d", today), name) for today in (time.gmtime(), time.localtime())):
            coverage.left_out.append("A restart on another day: that folder's name holds today's date.")
        return None
    findings = [f'FAILED: {subject.label} does not go on when it is started again: ckpt_path="auto" finds nothing.']
    if error:
        findings = [report.listed(f'FAILED: {subject.label} fails when it is restarted with "auto":', [error])]
    elif saved.save_folders and saved.save_folders == records[0].save_folders:
        findings.append(f"Both starts save to {saved.save_folders[0]}, but the second one takes no file from there.")
    elif saved.save_folders:
        places = [f"the first start saves to {saved.save_folders[0]}"]
        places += [f"the second one saves to {folder}" for folder in records[0].save_folders[:1]]
        findings += [report.listed("The folders:", places), _OTHER_FOLDER]
    else:
        findings.append(_NO_FILE)
    return subject.report("diverges", [*findings, f"If that cannot matter, ignore {NAME}."], [NAME])
