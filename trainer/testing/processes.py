"""Gives each run of a script its own processes, forked from a server that has imported torch and done nothing else."""

import atexit
import functools
import os
import pickle
import socket
import subprocess
import sys
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from restrike.testing.records import Job, Record
from restrike.testing.report import CannotCheck

_LAUNCHER_VARIABLES = ("LOCAL_RANK", "RANK", "GROUP_RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE", "TORCHELASTIC_RUN_ID")
_OUTPUT_BYTES = 2000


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
    """A script or a config, and its command line."""

    path: str
    arguments: list[str]
    _ranks: int = field(default=1, init=False)

    def perform(self, job: Job) -> list[Record]:
        command = [self.path, *self.arguments]
        request = Request(job=job, command=command, directory=os.getcwd(), environments=_environments(self._ranks))
        # The first run has its own server, and so its own hash seed, or a dependence on a set's order would not show.
        statuses = _send(request, server_number=int(job.saves))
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


@functools.cache
def _servers() -> list[tuple[subprocess.Popen[bytes], Connection]]:
    """They serve every check that this process makes."""
    atexit.register(_stop_servers)
    return [_start_server(), _start_server()]


def _start_server() -> tuple[subprocess.Popen[bytes], Connection]:
    ours, theirs = Pipe()
    with theirs:
        command = [sys.executable, "-c", f"from restrike.testing.server import serve; serve({theirs.fileno()})"]
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=2, pass_fds=[theirs.fileno()]), ours


def _stop_servers() -> None:
    atexit.unregister(_stop_servers)
    for process, connection in _servers():
        with process, connection:
            process.terminate()
    _servers.cache_clear()
