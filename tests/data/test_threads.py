import os
import subprocess
import sys
import threading
import time

import pytest

from restrike.data import Pipeline


@pytest.mark.parametrize(
    ("environment", "cgroup", "num_shards", "expected"),
    [
        ({}, {}, 1, 8),
        ({}, {}, 4, 3),
        ({}, {}, 64, 1),
        ({}, {"cpu.max": "250000 100000"}, 1, 3),
        ({}, {"cpu.max": "max 100000"}, 2, 6),
        ({}, {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 2, 2),
        ({}, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 2, 6),
        ({"LOCAL_WORLD_SIZE": "2"}, {}, 64, 6),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "3"}, {}, 64, 4),
        ({"SLURM_NTASKS": "64", "SLURM_CPUS_PER_TASK": "5"}, {}, 64, 5),
        ({"SLURM_NTASKS": "1", "SLURM_CPUS_PER_TASK": "12"}, {}, 4, 3),
        ({"SLURM_NTASKS": "64", "SLURM_NNODES": "16"}, {}, 64, 3),
    ],
)
def test_the_default_is_this_ranks_share_of_twelve_cores(
    monkeypatch, tmp_path, environment, cgroup, num_shards, expected
):
    (tmp_path / "cpu").mkdir()
    for name, content in cgroup.items():
        (tmp_path / name).write_text(content + "\n")

    def redirected(function):
        def call(path, *args, **kwargs):
            moved = path.replace("/sys/fs/cgroup", str(tmp_path)) if isinstance(path, str) else path
            return function(moved, *args, **kwargs)

        return call

    monkeypatch.setattr("builtins.open", redirected(open))
    monkeypatch.setattr(os.path, "exists", redirected(os.path.exists))
    monkeypatch.setattr(os, "cpu_count", lambda: 96)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(12), raising=False)
    monkeypatch.setattr(os, "environ", environment)
    before = set(threading.enumerate())
    with Pipeline([{"x": 1}] * 64, batch_size=1).iterator("numpy", num_shards=num_shards) as iterator:
        next(iterator)
        assert len(set(threading.enumerate()) - before) == expected


def test_choosing_the_default_draws_from_no_global_generator():
    # It imports joblib at the first batch, which comes at another step in a resumed run than in the unbroken one.
    script = """
import pickle, random, numpy
from restrike.data import Pipeline

before = pickle.dumps((random.getstate(), numpy.random.get_state()))
next(Pipeline([{"x": 1}], batch_size=1).iterator("numpy"))
assert pickle.dumps((random.getstate(), numpy.random.get_state())) == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_opencv_adds_no_threads_until_the_last_pipeline_closes():
    # In a process of its own, where no other test has left a pipeline open.
    script = """
import cv2
from restrike.data import Pipeline

cv2.setNumThreads(3)
pipeline = Pipeline([{}], [lambda sample, rng: {"threads": cv2.getNumThreads()}], batch_size=1)
with pipeline.iterator("numpy") as outer:
    with pipeline.iterator("numpy") as inner:
        print(*next(inner)["threads"], *next(outer)["threads"])
    print(cv2.getNumThreads())
print(cv2.getNumThreads())
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["1", "1", "1", "3"]


@pytest.mark.parametrize(("slowdown", "num_threads", "alone"), [(3, None, True), (0.8, None, False), (3, 2, False)])
def test_by_default_one_thread_does_all_the_work_where_that_is_faster(monkeypatch, slowdown, num_threads, alone):
    # On simulated clocks, a sample takes `slowdown` times as long if another thread is loading one too.
    clocks, own, working, overlaps, threads = [0.0], threading.local(), set(), [], []
    monkeypatch.setattr("joblib.externals.loky.cpu_count", lambda: 2)
    monkeypatch.setattr(time, "perf_counter", lambda: clocks[0])
    monkeypatch.setattr(time, "thread_time", lambda: getattr(own, "seconds", 0.0))

    def op(sample, rng):
        threads.append(threading.get_ident())
        working.add(threading.get_ident())
        time.sleep(0.001)
        overlaps.append(len(working) > 1)
        cost = 0.01 * (slowdown if overlaps[-1] else 1)
        pause = 0.1 if len(threads) == 90 else 0  # as when the machine runs something else
        clocks[0], own.seconds = clocks[0] + cost + pause, time.thread_time() + cost
        time.sleep(0.001)
        working.remove(threading.get_ident())
        return sample

    with Pipeline([{"x": 1}] * 160, [op], batch_size=2, num_threads=num_threads, prefetch=2).iterator("numpy") as it:
        it.prefetch_next_epoch = False
        assert len(list(it)) == 80
    assert (len(set(threads[60:])) == 1) == alone
