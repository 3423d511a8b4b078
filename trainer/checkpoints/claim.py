"""One job at a time writes to a folder. It says so in a hidden file there, which it rewrites every few seconds.

File locks would not do: an object store has none, and forked loader workers keep them after their job is killed.
"""

import contextlib
import hashlib
import os
import random
import socket
import threading
import time
import uuid
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem

from restrike.compat.lightning import rank_zero_info
from restrike.data.errors import ResumeError
from restrike.durable import full_name, list_folder

_PREFIX = ".restrike-claim-"  # then the machine, the process, its start time and a random part
RENEW_SECONDS = 2.0
PATIENCE_SECONDS = 10.0  # a claim that stays the same for so long is a dead job's
_LONG_AGO_SECONDS = 120.0  # more than two hosts' clocks differ by
_EXITING = 0x4  # among the flags in /proc/PID/stat

_held: dict[str, tuple[str, int, int]] = {}  # this process's claims by name: the folder, the process and the thread
_undeletable: set[str] = set()  # the paths of dead jobs' claims that this one may not delete


class FolderInUseError(ResumeError):
    """Another job is training into the folder."""


class Claim:
    """A context in which this job is the only one that trains into `folder`."""

    def __init__(self, folder: str) -> None:
        self._folder, self._pid = folder, os.getpid()
        self._filesystem, self._root = fsspec.core.url_to_fs(folder)
        self._name = f"{_PREFIX}{_machine()}-{self._pid}-{_start_time(self._pid)}-{uuid.uuid4().hex[:8]}"
        self._path = f"{self._root.rstrip('/')}/{self._name}"
        self._made_folder = isinstance(self._filesystem, LocalFileSystem) and not os.path.exists(self._root)
        self._renewed, self._rival = 0.0, ""
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._keep_renewing, name="restrike-claim", daemon=True)

    def __enter__(self) -> "Claim":
        _held[self._name] = full_name(self._folder), self._pid, threading.get_ident()
        try:
            while not self._take():
                time.sleep(random.SystemRandom().uniform(0, 0.5))  # two came at once, and both have stepped back
            self._thread.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        if os.getpid() != self._pid:  # a forked process has only a copy
            return
        self._released.set()
        if self._thread.is_alive():
            self._thread.join()
        _held.pop(self._name, None)
        with contextlib.suppress(Exception):  # a claim that is left behind blocks nobody
            self._filesystem.rm_file(self._path)
            if self._made_folder:
                os.rmdir(self._root)  # which fails unless it is empty

    def check(self) -> None:
        """Raises if this job stalled for so long that another took it for dead."""
        if time.time() - self._renewed > 2 * RENEW_SECONDS:
            self._renew()
        if self._rival:
            raise FolderInUseError(
                f"Another job ({self._rival}) has taken over {self._folder}, because this one gave no sign of life for "
                f"{PATIENCE_SECONDS:g} seconds. This one stops without saving."
            )

    def _take(self) -> bool:
        refuse_if_in_use(self._folder)
        try:
            self._write()
        except OSError:
            return True  # if the folder cannot be written, a save will say so
        if others := self._others():
            self._filesystem.rm_file(self._path)
        return not others

    def _others(self) -> list[str]:
        return [path for path in _claims_in(self._folder) if not path.endswith(self._name)]

    def _keep_renewing(self) -> None:
        while not self._released.wait(RENEW_SECONDS):
            self._renew()

    def _renew(self) -> None:
        with contextlib.suppress(Exception):  # an outage must not end the training
            if _read(self._filesystem.unstrip_protocol(self._path)) is None and (others := self._others()):
                self._rival = _holder(_read_whole(others[0]))
            if not self._rival:
                self._write()

    def _write(self) -> None:
        self._filesystem.makedirs(self._root, exist_ok=True)
        job = f", SLURM job {os.environ['SLURM_JOB_ID']}" if "SLURM_JOB_ID" in os.environ else ""
        now = time.time()
        self._filesystem.pipe_file(self._path, f"process {self._pid} on {socket.gethostname()}{job}\n{now}\n".encode())
        self._renewed = now


def is_held_by_this_thread(folder: str) -> bool:
    return (full_name(folder), os.getpid(), threading.get_ident()) in list(_held.values())


def refuse_if_in_use(folder: str) -> None:
    """Raises if a live job has claimed `folder`, and deletes the claims of dead ones."""
    for path in _claims_in(folder):
        if (text := _read(path)) is not None:
            if _is_alive(path, text):
                holder = _holder(_read_whole(path) or text)
                raise FolderInUseError(
                    f"Another job ({holder}) is training into {folder}. Stop it first, or give "
                    "this job a folder of its own: ModelCheckpoint(dirpath=...), or Trainer(default_root_dir=...)."
                )
            try:
                filesystem, name = fsspec.core.url_to_fs(path)
                filesystem.rm_file(name)
            except OSError:
                _undeletable.add(path)


def _is_alive(path: str, text: str) -> bool:
    name = os.path.basename(path)
    machine, pid, started, *_ = *name.removeprefix(_PREFIX).split("-"), "", ""
    if name in _held and pid == str(os.getpid()):
        return True
    if machine == _machine() and started and pid.isdigit():
        return pid != str(os.getpid()) and _start_time(int(pid)) == started
    with contextlib.suppress(IndexError, ValueError):  # it was read while it was being written
        if text.endswith("\n") and time.time() - float(text.splitlines()[1]) > _LONG_AGO_SECONDS:
            return False
    rank_zero_info(f"Waiting up to {PATIENCE_SECONDS:g} seconds for a sign of life from the job that wrote {path}.")
    deadline = time.monotonic() + PATIENCE_SECONDS
    while (now := _read(path)) == text and time.monotonic() < deadline:
        time.sleep(RENEW_SECONDS / 8)
    return now not in (text, None)


def _claims_in(folder: str) -> list[str]:
    try:
        return [
            path for path in list_folder(folder).keys() - _undeletable if os.path.basename(path).startswith(_PREFIX)
        ]
    except PermissionError:  # a job may be allowed only to write there
        return []


def _read(path: str) -> str | None:
    filesystem, name = fsspec.core.url_to_fs(path)
    try:
        return filesystem.cat_file(name).decode(errors="replace")
    except FileNotFoundError:
        return None
    except PermissionError:  # another user's
        return str(filesystem.modified(name))


def _read_whole(path: str) -> str | None:
    """A local file is empty for a moment each time that it is rewritten."""
    deadline = time.monotonic() + RENEW_SECONDS
    while (text := _read(path)) == "" and time.monotonic() < deadline:
        time.sleep(RENEW_SECONDS / 100)
    return text


def _holder(text: str | None) -> str:
    return "".join(filter(str.isprintable, (text or "").partition("\n")[0][:200])) or "of unknown name"


def _machine() -> str:
    """The same for two processes only if each can look the other up in /proc. Containers may share a host's name."""
    try:
        boot, processes = Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")
        user = os.stat("/proc/self").st_uid
    except OSError:
        return "unknown"
    return hashlib.sha256(f"{socket.gethostname()} {boot} {processes} {user}".encode()).hexdigest()[:12]


def _start_time(pid: int) -> str:
    """It tells a process from a later one with the same number. Empty if it has ended, or if that cannot be told."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (OSError, ValueError):
        return ""
    has_ended = state in (b"Z", b"X") or int(fields[5]) & _EXITING
    return "" if has_ended or _machine() == "unknown" else fields[18].decode()
