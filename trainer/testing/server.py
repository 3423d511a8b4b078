"""The process that forks the runs of a script. It takes requests on its standard input."""

import contextlib
import gc
import importlib
import os
import pickle
import runpy
import signal
import sys
import traceback
from functools import partial
from typing import NoReturn

from restrike.testing.processes import Request
from restrike.testing.records import Record
from restrike.testing.run import Run
from restrike.testing.runner import perform

# Most of a start's time. Not Lightning, since the script's own imports choose its namespace.
_PRELOADED = ("torch", "torch._dynamo", "torchmetrics", "restrike.data.sources")


def serve() -> None:
    questions, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the process that asks decides
    del sys.path[0]  # the working directory, where a file could shadow a library
    gc.disable()  # imports leave little to collect
    for name in _PRELOADED:
        importlib.import_module(name)
    gc.freeze()  # or each fork would go through all of this, and so copy it
    gc.enable()
    with contextlib.suppress(EOFError):
        while True:
            pickle.dump(_run_ranks(pickle.load(questions), [questions.fileno(), answers.fileno()]), answers)
            answers.flush()


def _run_ranks(request: Request, pipes: list[int]) -> list[int | None]:
    """Each rank's exit status, or None for one that would have waited for a failed rank for ever."""
    running: dict[int, int] = {}
    statuses: list[int | None] = [None] * len(request.environments)
    try:
        for rank in range(len(statuses)):
            running[os.fork() or _be_rank(request, rank, pipes)] = rank
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        while running and not any(statuses):
            process, status = os.wait()
            if process in running:
                statuses[running.pop(process)] = os.waitstatus_to_exitcode(status)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for process in running:
            os.kill(process, signal.SIGKILL)
            os.waitpid(process, 0)
    return statuses


def _be_rank(request: Request, rank: int, pipes: list[int]) -> NoReturn:
    try:
        for pipe in pipes:
            os.close(pipe)
        output = os.open(request.output_file(rank), os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.chdir(request.directory)
        os.environ.clear()
        os.environ.update(request.environments[rank])
        run = Run(job=request.job, ranks=len(request.environments), leave=partial(_leave, request, rank))
        sys.addaudithook(run.guard.audit)  # it cannot be removed again, so a function in the user's process gets none
        perform(run, partial(_start, *request.command))
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _start(path: str, *arguments: str) -> None:
    if path.endswith((".yaml", ".yml")):
        from restrike.cli import main

        sys.exit(main(["fit", "--config", path, *arguments]))
    sys.argv = [path, *arguments]
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    runpy.run_path(os.path.abspath(path), run_name="__main__")


def _leave(request: Request, rank: int, record: Record) -> NoReturn:
    request.record_file(rank).write_bytes(pickle.dumps(record))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(int(record.error is not None))
