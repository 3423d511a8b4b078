"""Checkpoints in an object store: s3fs against moto's server."""

import time
import uuid

import fsspec
import pytest
import torch

from restrike import ResumeError
from restrike.checkpoints import claim
from restrike.durable import write_durably
from support import sweeps
from support.folders import Tiny, at_step, every, fit

pytest.importorskip("moto")
pytest.importorskip("s3fs")
MB = 10**6


@pytest.fixture(scope="module")
def running_server():
    from support.s3 import serving

    with serving() as server:
        yield server


@pytest.fixture
def server(running_server):
    running_server.fails, running_server.copies = None, []
    return running_server


@pytest.fixture
def folder(server):
    fsspec.filesystem("s3").mkdir(bucket := uuid.uuid4().hex)
    return f"s3://{bucket}/lr=[0.1]"


def names_in(folder):
    return sorted(path.rpartition("/")[2] for path in fsspec.filesystem("s3").ls(folder, refresh=True))


def heavy(megabytes, tensors):
    module = Tiny()
    for number in range(tensors):
        module.register_buffer(f"{'a_long_name_' * 50}{number}", torch.zeros(megabytes * MB // 4 // tensors))
    return module


@pytest.mark.parametrize(
    ("megabytes", "tensors", "files"),
    [(0, 1, 1), (3, 1, 3), sweeps.slow(3, 2000, 3), sweeps.slow(120, 1, 1), sweeps.slow(120, 1, 3)],
)
def test_a_restart_reads_its_file_once_and_little_of_the_others(server, folder, megabytes, tensors, files):
    fit(files, every(1, folder, save_top_k=-1), module=heavy(megabytes, tensors))
    size = fsspec.filesystem("s3").size(newest := f"{folder}/step={files}.ckpt")
    server.sent.clear()
    again = fit(files + 1, every(1, folder, save_top_k=-1), module=heavy(megabytes, tensors))
    assert (again.steps, again.trainer.ckpt_path, server.copies) == ([files], newest, [])
    read = {name: sum(length for path, length in server.sent if path.endswith(name)) for name in names_in(folder)}
    print(f"The file has {size} bytes. Read in all: {sum(length for _, length in server.sent)}. By file: {read}")
    assert size <= read.pop(f"step={files}.ckpt") <= 1.2 * size and max(read.values()) <= MB
    assert not megabytes or sum(length for _, length in server.sent) <= 1.2 * size + (files - 1) * MB


def test_restarts_keep_to_their_own_folder_and_end_as_the_unbroken_run(server, folder):
    neighbour = folder.replace("[0.1]", "0")  # which the name matches if it is read as a pattern
    unbroken = fit(6, every(2, neighbour, save_top_k=-1, save_last=True))
    fit(3, every(2, folder, save_last=True))
    again = fit(6, every(2, folder, save_last=True), async_checkpoints=True)
    assert again.steps == [2, 3, 4, 5] and again.warnings == [] == server.copies
    assert torch.equal(again.trainer.model.layer.weight, unbroken.trainer.model.layer.weight)
    assert names_in(folder) == ["last.ckpt", "step=6.ckpt"] and len(names_in(neighbour)) == 4
    with fsspec.filesystem("s3").open(f"{folder}/last.ckpt") as file:
        assert torch.load(file, weights_only=True)["global_step"] == 6


FAULTS = {
    "listing": lambda request: "list-type" in request["QUERY_STRING"],
    "asking": lambda request: "step=2" in request["PATH_INFO"],
    "reading": lambda request: "step=2" in request["PATH_INFO"] and request["REQUEST_METHOD"] == "GET",
    "downloading": lambda request: (
        "step=2" in request["PATH_INFO"] and int(request.get("HTTP_RANGE", "-0").split("-")[1]) > MB // 2
    ),
}


def test_a_servers_error_is_raised_and_not_taken_for_damage_or_absence(server, folder):
    fit(2, every(1, folder, save_top_k=-1), module=heavy(1, 1))
    for fault in FAULTS.values():
        server.fails = fault
        with pytest.raises(OSError, match=r"reduce your request rate|Service Unavailable|Slow Down") as raised:
            fit(3, every(1, folder, save_top_k=-1), module=heavy(1, 1))
        assert not isinstance(raised.value, FileNotFoundError)
    server.fails = None
    assert fit(3, every(1, folder, save_top_k=-1), module=heavy(1, 1)).steps == [2]


def test_a_damaged_object_is_still_skipped(folder):
    fit(2, every(1, folder, save_top_k=-1))
    s3, path = fsspec.filesystem("s3"), f"{folder}/step=2.ckpt"
    s3.pipe_file(path, s3.cat_file(path)[:-100])
    again = fit(2, every(1, folder, save_top_k=-1))
    assert again.steps == [1] and again.warnings[0].startswith(f"{path} is damaged")
    assert names_in(folder) == ["step=1.ckpt", "step=2.ckpt"]


def test_a_failed_upload_leaves_the_earlier_object(server, folder):
    def write_half(file):
        file.write(b"half")
        raise KeyboardInterrupt

    write_durably(path := f"{folder}/file", lambda file: file.write(b"earlier"))
    with pytest.raises(KeyboardInterrupt):
        write_durably(path, write_half)
    server.fails = lambda request: request["REQUEST_METHOD"] == "PUT"
    with pytest.raises(OSError, match=r"Could not write .*/file"):
        write_durably(path, lambda file: file.write(b"later"))
    server.fails = None
    assert fsspec.filesystem("s3").cat_file(path) == b"earlier" and names_in(folder) == ["file"]


def test_a_live_job_on_another_host_is_refused_and_a_dead_one_is_not(folder, monkeypatch):
    def second():
        monkeypatch.setattr(claim, "_held", {})
        monkeypatch.setattr(claim, "_machine", lambda: "another")
        with pytest.raises(ResumeError, match=r"Another job \(process .* into s3://.*lr=\[0\.1\]"):
            fit(4, every(2, folder))

    monkeypatch.setattr(claim, "RENEW_SECONDS", 0.2)
    fit(2, every(2, folder), at_step(1, second))
    monkeypatch.setattr(claim, "PATIENCE_SECONDS", 0.3)
    fsspec.filesystem("s3").pipe_file(f"{folder}/.restrike-claim-a-1-1-0", f"process 1 on a\n{time.time()}\n".encode())
    assert fit(4, every(2, folder)).steps == [2, 3] and names_in(folder) == ["step=4.ckpt"]
