"""Shards in an object store: s3fs against moto's server."""

import http.server
import os
import pickle
import subprocess
import sys
import threading
import uuid
from functools import partial
from pathlib import Path

import fsspec
import pytest

from restrike.data import Pipeline, readers
from restrike.data.readers import tar_blocks, tar_index
from support.tars import content, write_shards, write_tar

pytest.importorskip("moto")
pytest.importorskip("s3fs")
SHARDS, EACH, SIZE = 6, 10, 20_000
EVERY = list(range(SHARDS * EACH))


@pytest.fixture(scope="module")
def server():
    from support.s3 import serving

    with serving() as server:
        yield server


class Bucket:
    def __init__(self, server):
        self.server, self.name = server, uuid.uuid4().hex
        self.url, self.files = f"s3://{self.name}/train-{{000..005}}.tar", fsspec.filesystem("s3")
        self.files.mkdir(self.name)
        paths = write_shards("s", [EACH] * SHARDS, size=SIZE)
        for path in paths:
            self.files.put_file(path, f"{self.name}/{Path(path).name}")
        self.size = sum(map(os.path.getsize, paths))

    def cost(self):
        """The downloads since the last call: their number, and their bytes as a share of the shards'."""
        sizes = [size for path, size in self.server.sent if path.endswith(".tar") and self.name in path and size]
        self.server.sent.clear()
        return len(sizes), sum(sizes) / self.size

    def open(self, **options):
        """A reader whose index is built and whose cache is empty."""
        readers.tar(self.url, cache_bytes=0)
        self.cost()
        return readers.tar(self.url, cache_dir="blocks", **options)


@pytest.fixture
def bucket(server):
    return Bucket(server)


def read(reader, ranks=1, shuffle=True, **options):
    """Ranks move in step, each with a copy of the reader."""
    pipelines = [
        Pipeline(pickle.loads(pickle.dumps(reader)), batch_size=2, shuffle=shuffle, **options) for _ in range(ranks)
    ]
    iterators = [pipeline.iterator("numpy", rank, ranks) for rank, pipeline in enumerate(pipelines)]
    indices = []
    for iterator in iterators:
        iterator.prefetch_next_epoch = False
    for step in zip(*iterators, strict=True):
        for batch in step:
            assert batch["image"] == [content(index, SIZE) for index in batch["index"]]
            indices += batch["index"].tolist()
    return indices


def cached_bytes():
    return sum(path.stat().st_size for path in Path("blocks").rglob("*.block"))


def test_a_first_epoch_downloads_small_data_once_for_index_and_samples_together(bucket):
    assert sorted(read(readers.tar(bucket.url, cache_dir="blocks"), ranks=2)) == EVERY
    assert bucket.cost() == (SHARDS, 1)


def test_ranks_share_the_blocks_of_a_shuffle_by_shards_within_the_cache_size(bucket, monkeypatch):
    for module in (tar_blocks, tar_index):
        monkeypatch.setattr(module, "BLOCK", 90_000)  # Some samples then lie in two blocks.
    capacity = bucket.size * 4 // SHARDS
    order = read(bucket.open(shards_at_once=2, cache_bytes=capacity), ranks=2, num_threads=2, prefetch=1)
    assert order == read(readers.tar("s", shards_at_once=2)) != EVERY
    assert bucket.cost() == (3 * SHARDS, 1) and 0 < cached_bytes() <= capacity + 3 * 90_000


def test_data_larger_than_the_cache_is_read_by_samples_if_shuffled_and_by_blocks_if_not(bucket, monkeypatch):
    monkeypatch.setattr(tar_blocks, "_SINGLE_REQUESTS_BEFORE_WARNING", 30)
    monkeypatch.setattr(tar_blocks, "_NEAR", 2)
    reader = bucket.open(cache_bytes=bucket.size // 2)
    with pytest.warns(UserWarning, match="a request of its own.*shards_at_once"):
        assert sorted(read(reader, num_threads=0)) == EVERY
    requests, share = bucket.cost()
    assert requests == len(EVERY) and share < 1
    assert read(reader, shuffle=False, num_threads=0) == EVERY
    requests, share = bucket.cost()
    assert requests <= SHARDS + 3 and share < 1.1
    with pytest.raises(ValueError, match="less than twice shards_at_once=2 shards"):
        readers.tar(bucket.url, shards_at_once=2, cache_bytes=1000)


def test_a_cache_that_cannot_be_written_is_named_and_done_without(bucket):
    Path("blocks").touch()
    with pytest.warns(UserWarning, match="cannot be kept in .*blocks.*cache_dir"):
        assert bucket.open()[7]["image"] == content(7, SIZE)
    assert bucket.cost()[0] == 1


def test_a_rewritten_or_truncated_object_is_noticed(bucket):
    glob = f"s3://{bucket.name}/*0.tar"
    assert readers.tar(glob, cache_dir="blocks")[1]["label"] == 1
    other = Path(write_shards("other", [EACH], size=SIZE, label=lambda number: 9)[0]).read_bytes()
    elsewhere = fsspec.filesystem("s3", skip_instance_cache=True)
    elsewhere.pipe_file(f"{bucket.name}/train-000.tar", other)
    assert readers.tar(glob, cache_dir="blocks")[1]["label"] == 9
    elsewhere.pipe_file(f"{bucket.name}/train-000.tar", other[:30_000])
    with pytest.raises(ValueError, match=f"s3://{bucket.name}/train-000.tar .* is truncated"):
        readers.tar(glob, cache_dir="blocks")
    with pytest.raises(FileNotFoundError, match=r"1 of 1 shards do not exist: s3://.*val\.tar"):
        readers.tar(f"s3://{bucket.name}/val.tar")


def test_the_blocks_go_with_the_last_process_and_those_of_a_killed_one_with_the_next():
    code = (
        "import fsspec, os, sys; from restrike.data import readers;"
        "fsspec.filesystem('memory').put_file('a.tar', sys.argv[1]);"
        "readers.tar('memory://' + sys.argv[1], cache_dir='blocks')[0]; sys.argv[1] == '/killed.tar' and os._exit(0)"
    )
    write_tar("a.tar", {"a.txt": b"1"})
    subprocess.run([sys.executable, "-c", code, "/killed.tar"], check=True, timeout=100)
    assert cached_bytes() == os.path.getsize("a.tar")
    subprocess.run([sys.executable, "-c", code, "/ends.tar"], check=True, timeout=100)
    assert cached_bytes() == 0


def test_a_plain_web_server_serves_shards_and_a_rewritten_one_is_noticed(tmp_path):
    class Silent(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(Silent, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for label in (1, 2):
            write_shards("s", [3], size=SIZE, label=lambda number, label=label: label)
            with pytest.warns(UserWarning, match="ignores ranges"):
                reader = readers.tar(
                    f"http://127.0.0.1:{server.server_port}/s/train-000.tar?token=x", cache_dir="blocks"
                )
            assert reader[2] == {"image": content(2, SIZE), "label": label} and "token" not in reader.sample_name(2)
        server.shutdown()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="workers need Linux")
def test_workers_share_the_blocks_and_forked_processes_connect_afresh(bucket):
    from torch.utils.data import DataLoader

    assert sorted(read(bucket.open(shards_at_once=2), num_workers=2)) == EVERY
    assert bucket.cost() == (SHARDS, 1)
    loader = DataLoader(bucket.open(cache_bytes=0), 2, num_workers=1, multiprocessing_context="fork", timeout=60)
    assert next(iter(loader))["image"] == [content(0, SIZE), content(1, SIZE)]


def test_shards_that_differ_only_in_their_query_are_told_apart():
    shards = [Path(path).read_bytes() for path in write_shards("s", [1, 1])]

    class ById(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            self.send_header("Content-Length", str(len(shards[0])))
            self.send_header("ETag", '"1"')  # It need be unique only among the versions of one URL.
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(shards[int(self.path[-1])])

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), ById) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            reader = readers.tar(f"http://127.0.0.1:{server.server_port}/get?id={{0..1}}", cache_dir="blocks")
            assert [reader[0], reader[1]] == [{"image": content(number), "label": number} for number in range(2)]
        finally:
            server.shutdown()
