"""Gives each run of a script its own processes.

On Linux they are forked from a server that has imported torch and done nothing else. That is not multiprocessing's fork
server, which would import the caller's main module again in each run, would fix the script's start method, and exists
only once in a process, where the check needs two. Windows cannot fork, and macOS's system libraries do not survive it,
so there each process starts from nothing.
"""

import atexit
import contextlib
import gc
import importlib
import os
import pickle
import runpy
import signal
import socket
import subprocess
import sys
import time
import traceback
from dataclasses import dataclass, field
from functools import cache, partial
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import NoReturn

from restrike.testing.report import CannotCheck
from restrike.testing.run import Job, Record, Run
from restrike.testing.runner import audit, perform

_LAUNCHER_VARIABLES = ("LOCAL_RANK", "RANK", "GROUP_RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE", "TORCHELASTIC_RUN_ID")
_OUTPUT_BYTES = 2000
_POLL_SECONDS = 0.05


@dataclass(frozen=True, kw_only=True)
class Request:
    job: Job
    command: list[str]
    directory: str
    environments: list[dict[str, str]]  # one for each rank

    def record_file(self, rank: int) -> Path:
        return self.job.folder / f"record-{rank}.pickle"

    def output_file(self, rank: int) -> Path:
        return self.job.folder / f"output-{rank}.txt"


@dataclass
class Program:
    """A script, a config, or "-m" and a module; and its command line."""

    command: list[str]
    _ranks: int = field(default=1, init=False)

    def perform(self, job: Job) -> list[Record]:
        request = Request(job=job, command=self.command, directory=os.getcwd(), environments=_environments(self._ranks))
        if sys.platform == "linux" and hasattr(os, "fork"):
            # The run that saves has its own server and so its own hash seed, or a set's order would never differ.
            statuses = _send(request, server_number=int(job.saves))
        else:
            statuses = _spawn_ranks(request)
        records = [_record(request, rank, status) for rank, status in enumerate(statuses)]
        if records[0].ranks_needed > self._ranks:
            self._ranks = records[0].ranks_needed
            return self.perform(job)
        return records


def _environments(ranks: int) -> list[dict[str, str]]:
    environment = {name: value for name, value in os.environ.items() if name not in _LAUNCHER_VARIABLES}
    if ranks == 1:
        return [environment]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), NODE_RANK="0", WORLD_SIZE=str(ranks))
    return [{**environment, "LOCAL_RANK": str(rank)} for rank in range(ranks)]


def _record(request: Request, rank: int, status: int | None) -> Record:
    file = request.record_file(rank)
    if status is None:
        return Record()  # it was ended because another rank had failed
    died = Record(error=f"It died with status {status}.", exited=True)
    record = pickle.loads(file.read_bytes()) if file.exists() else died
    file.unlink(missing_ok=True)
    if record.error and record.exited:
        with request.output_file(rank).open("rb") as output:
            output.seek(max(output.seek(0, os.SEEK_END) - _OUTPUT_BYTES, 0))
            record.error += f" Its last output:\n{output.read().decode(errors='replace').rstrip()}"
    return record


def _spawn_ranks(request: Request) -> list[int | None]:
    """Each rank's exit status, or None for one that was killed because another had failed."""
    (file := request.job.folder / "request.pickle").write_bytes(pickle.dumps(request))
    with contextlib.ExitStack() as stack:
        processes = []
        for rank, environment in enumerate(request.environments):
            command = _python(f"run_spawned({str(file)!r}, {rank})")
            processes.append(stack.enter_context(subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment)))
            stack.callback(processes[-1].kill)
        while None in (statuses := [process.poll() for process in processes]) and not any(statuses):
            time.sleep(_POLL_SECONDS)
    return statuses


def _python(call: str) -> list[str]:
    """Runs a function of this module. A file in the working directory must not shadow a library."""
    code = f"import sys; sys.path = [one for one in sys.path if one]; import {__name__} as module; module.{call}"
    return [sys.executable, "-c", code]


def _send(request: Request, server_number: int) -> list[int | None]:
    _, connection = _servers()[server_number]
    try:
        connection.send(request)
        return connection.recv()
    except BaseException as error:
        _stop_servers()  # or a late reply would be mistaken for the reply to the next request
        if isinstance(error, EOFError | ConnectionError):
            raise CannotCheck("The process that starts the runs has died. Look above for its error.") from None
        raise


@cache
def _servers() -> list[tuple[subprocess.Popen[bytes], Connection]]:
    """They serve every check that this process makes."""
    atexit.register(_stop_servers)
    return [_start_server(), _start_server()]


def _start_server() -> tuple[subprocess.Popen[bytes], Connection]:
    ours, theirs = Pipe()
    with theirs:
        command = _python(f"serve({theirs.fileno()})")
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=2, pass_fds=[theirs.fileno()]), ours


def _stop_servers() -> None:
    atexit.unregister(_stop_servers)
    for process, connection in _servers():
        with process, connection:
            process.terminate()
    _servers.cache_clear()


def run_spawned(file: str, rank: int) -> NoReturn:
    _run_rank(pickle.loads(Path(file).read_bytes()), rank)


def serve(descriptor: int) -> None:
    """The server's process."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the client handles Ctrl-C, and stops this process
    gc.disable()  # imports leave little to collect
    from restrike.compat.serialization import COMPILER_MODULE

    # These take most of a start's time. Lightning is left out, since the script's own imports choose its namespace.
    for name in (COMPILER_MODULE, "torchmetrics", "restrike.data.sources"):
        importlib.import_module(name)
    gc.freeze()  # or the collector in each fork would touch these objects, and so copy their memory
    gc.enable()
    with Connection(descriptor) as client, contextlib.suppress(EOFError):
        while True:
            client.send(_fork_ranks(client.recv(), client))


def _fork_ranks(request: Request, client: Connection) -> list[int | None]:
    """Returns what `_spawn_ranks` does."""
    running: dict[int, int] = {}
    statuses: list[int | None] = [None] * len(request.environments)
    try:
        for rank in range(len(statuses)):
            if (process := os.fork()) == 0:
                client.close()
                _run_rank(request, rank)
            running[process] = rank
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


def _run_rank(request: Request, rank: int) -> NoReturn:
    try:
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
    if path == "-m":
        sys.argv = [path, *arguments[1:]]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
    elif path.endswith((".yaml", ".yml")):
        sys.argv = ["restrike", "fit", "--config", path, *arguments]
        runpy.run_module("restrike", run_name="__main__")
    else:
        sys.argv = [path, *arguments]
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
        runpy.run_path(os.path.abspath(path), run_name="__main__")


def _leave(request: Request, rank: int, record: Record) -> NoReturn:
    request.record_file(rank).write_bytes(pickle.dumps(record))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(int(record.error is not None))
