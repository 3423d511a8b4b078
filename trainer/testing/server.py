"""The process that forks the runs of a script.

It is not multiprocessing's fork server, which would import the caller's main module again in each run, would fix the
script's start method, and exists only once in a process, where the check needs two.
"""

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
from multiprocessing.connection import Connection
from typing import NoReturn

from restrike.testing.guard import audit
from restrike.testing.processes import Request
from restrike.testing.records import Record
from restrike.testing.run import Run
from restrike.testing.runner import perform


def serve(descriptor: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the client handles Ctrl-C, and stops this process
    del sys.path[0]  # the working directory, where a file could shadow a library
    gc.disable()  # imports leave little to collect
    from restrike.compat.serialization import COMPILER_MODULE

    # These take most of a start's time. Lightning is left out, since the script's own imports choose its namespace.
    for name in (COMPILER_MODULE, "torchmetrics", "restrike.data.sources"):
        importlib.import_module(name)
    gc.freeze()  # or the collector in each fork would touch these objects, and so copy their memory
    gc.enable()
    with Connection(descriptor) as client, contextlib.suppress(EOFError):
        while True:
            client.send(_run_ranks(client.recv(), client))


def _run_ranks(request: Request, client: Connection) -> list[int | None]:
    """Each rank's exit status, or None for one that was killed because another had failed."""
    running: dict[int, int] = {}
    statuses: list[int | None] = [None] * len(request.environments)
    try:
        for rank in range(len(statuses)):
            running[os.fork() or _run_rank(request, rank, client)] = rank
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


def _run_rank(request: Request, rank: int, client: Connection) -> NoReturn:
    try:
        client.close()
        output = os.open(request.output_file(rank), os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.chdir(request.directory)
        os.environ.clear()
        os.environ.update(request.environments[rank])
        run = Run(job=request.job, ranks=len(request.environments), leave=partial(_leave, request, rank))
        sys.addaudithook(partial(audit, run))  # it cannot be removed, so a function in the user's process gets none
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
