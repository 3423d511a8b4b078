"""Worker processes give what threads give. Each worker costs a start of Python, so tests use few."""

import contextlib
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import time
import types
import warnings
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch

from restrike.data import Pipeline, ops, readers

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers need Linux")

PATIENCE = 60  # Seconds before a wait is called a hang. No passing test waits this long.
PRELUDE = """
import os, signal, sys, threading, time, numpy as np
from restrike.data import Pipeline, ops, readers
def numbers(*steps, **options):
    return Pipeline(readers.arrays(x=np.arange(8)), steps, **{"batch_size": 2, "num_workers": 1, **options})
"""


def numbers(*steps, size=8, **options):
    return Pipeline(readers.arrays(x=np.arange(size)), steps, **{"batch_size": 2, "num_workers": 1, **options})


def images(photos, cache_bytes=0, **options):
    steps = [ops.Decode(cache_bytes=cache_bytes), ops.RandomResizedCrop(96), ops.RandomFlip(), ops.Normalize(0.4, 0.2)]
    return Pipeline(readers.file(photos), steps, **{"batch_size": 5, "shuffle": True, **options})


def assert_same(actual, expected):
    for batch, reference in zip(actual, expected, strict=True):
        assert list(batch) == list(reference)
        for field, value in batch.items():
            assert type(value) is type(reference[field])
            np.testing.assert_array_equal(np.asarray(value), np.asarray(reference[field]), strict=True)


def start(script, **options):
    Path("script.py").write_text(PRELUDE + script)
    return subprocess.Popen([sys.executable, "script.py"], stdout=subprocess.PIPE, text=True, **options)


def run(script):
    with start(script) as process:
        try:
            output = process.communicate(timeout=PATIENCE)[0]
        finally:
            process.kill()
    assert process.returncode == 0
    return output.splitlines()


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    return False


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def shared_blocks():
    return {line.split()[4] for line in Path("/proc/self/maps").read_text().splitlines() if "restrike-batch" in line}


@pytest.fixture
def two_cores(monkeypatch):
    monkeypatch.setattr("joblib.externals.loky.cpu_count", lambda: 2)


@pytest.fixture
def costly_loading(monkeypatch, two_cores):
    """Every part of a batch seems to take ten seconds of CPU time."""
    clock = iter(range(0, 10**9, 10))
    monkeypatch.setattr(time, "thread_time", lambda: next(clock))


def test_batches_and_positions_equal_those_of_threads(photos):
    pipeline, place = images(photos, batch_size=3, last_batch="fill", num_threads=1), {"shard_id": 1, "num_shards": 3}
    with pipeline.iterator(**place) as threads, pipeline.replace(num_workers=2).iterator(**place) as workers:
        held = [[batch for _ in range(3) for batch in iterator] for iterator in (workers, threads)]
        for iterator, batches in zip((workers, threads), held, strict=True):
            iterator.seek(7, 2)
            batches.append(next(iterator))
        assert workers.state_dict() == threads.state_dict()
        assert (len(workers.worker_pids), threads.worker_pids) == (2, [])
    assert_same(*held)


def test_the_device_stage_gets_uint8_and_gives_the_hosts_result(photos, monkeypatch):
    expected, moved, move = list(images(photos, num_threads=0).iterator()), set(), torch.Tensor.to
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device: moved.add(tensor.dtype) or move(tensor, device))
    with images(photos, num_workers=1, num_threads=2).iterator(device="cpu") as iterator:
        assert_same(list(iterator), expected)
    assert moved == {torch.uint8, torch.int64}


def test_any_values_come_back_and_the_scripts_classes_stay_its_own():
    class Tag:
        def __init__(self, number):
            self.number = number

    def varied(sample, rng):
        x = int(sample["x"])
        return {"tag": Tag(x), "text": "é" * x, "ragged": [np.full(40_000 * x, x)], "none": np.zeros((0, 4))}

    method = Tag.__init__
    with numbers(varied).iterator("numpy") as iterator:
        batches = list(iterator)
    for x in range(8):
        row = {field: value[x % 2] for field, value in batches[x // 2].items()}
        assert (type(row["tag"]), row["tag"].number, row["text"], row["none"].shape) == (Tag, x, "é" * x, (0, 4))
        assert np.array_equal(row["ragged"][0], np.full(40_000 * x, x))
    assert Tag.__init__ is method


def test_blocks_are_reused_only_when_nothing_refers_to_them_and_held_ones_take_no_descriptor():
    others = shared_blocks()
    iterator = numbers(lambda sample, rng: {"x": np.full(9000, sample["x"])}, size=400, batch_size=1).iterator("numpy")
    seen, labels = set(), []
    for _ in range(100):
        labels.append(next(iterator)["index"])
        seen |= shared_blocks() - others
    assert len(seen) <= 12
    descriptors = len(os.listdir("/proc/self/fd"))
    held = [batch["x"][0, -2:] for batch in iterator]
    assert len(os.listdir("/proc/self/fd")) <= descriptors + 1
    iterator.close()
    assert [view.tolist() for view in held] == [[x, x] for x in range(100, 400)]
    assert all(view.flags.writeable for view in held) and {label.ctypes.data % 64 for label in labels} == {0}
    del held
    assert shared_blocks() <= others


def test_an_error_keeps_its_type_message_and_cause_and_a_warning_comes_once():
    class FussyError(Exception):
        def __init__(self, number, *, why):
            super().__init__(f"{number} is {why}")
            self.number = number

    def fussy(sample, rng):
        warnings.warn("careful", FutureWarning, stacklevel=1)
        if sample["x"] >= 5:
            raise FussyError(int(sample["x"]), why="bad")
        return sample

    iterator = numbers(fussy, num_workers=2).iterator("numpy")
    with pytest.warns(FutureWarning) as warned:
        assert [next(iterator)["x"].tolist() for _ in range(2)] == [[0, 1], [2, 3]]
    assert [(str(each.message), each.filename) for each in warned] == [("careful", __file__)]
    pids = iterator.worker_pids
    with pytest.raises(RuntimeError, match=r"^ops\[0\] \(fussy\) failed on sample 5: FussyError: 5 is bad$") as caught:
        next(iterator)
    cause = caught.value.__cause__
    assert (type(cause), cause.number, iterator.consumed) == (FussyError, 5, 4)
    assert "in fussy\n    raise FussyError(" in str(cause.__cause__)
    assert not any(map(is_running, pids))


@pytest.mark.parametrize(
    ("end", "message"),
    [(lambda: os.kill(os.getpid(), 9), "was killed by SIGKILL"), (lambda: os._exit(3), "exited with code 3")],
)
def test_a_dead_worker_is_named_with_its_batch(end, message):
    iterator = numbers(lambda sample, rng: end() if sample["x"] == 3 else sample, prefetch=0).iterator("numpy")
    next(iterator)
    named = rf"worker 0 \(process {iterator.worker_pids[0]}\) {message} .* sample 2 of epoch 0 \(indices 2, 3\)"
    with pytest.raises(RuntimeError, match=named):
        next(iterator)
    assert (iterator.consumed, iterator.worker_pids) == (2, [])


def test_a_stuck_worker_ends_with_its_iterator():
    iterator = numbers(lambda sample, rng: time.sleep(1000) if sample["x"] > 1 else sample).iterator("numpy")
    next(iterator)
    (pid,) = iterator.worker_pids
    copy = pickle.loads(cloudpickle.dumps(iterator))
    del iterator
    wait_until(lambda: not Path(f"/proc/{pid}").exists())
    assert (copy.consumed, copy.worker_pids) == (2, [])


def test_workers_outlast_a_jobs_signals_and_die_with_a_killed_parent():
    script = """
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda *_: None)
iterator = numbers(lambda sample, rng: time.sleep(1000) if sample["x"] > 5 else sample, prefetch=0).iterator("numpy")
first = threading.Thread(target=next, args=[iterator])  # The workers must outlast this thread too.
first.start()
first.join()
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    for pid in (0, *iterator.worker_pids):  # SLURM signals each process of a job.
        os.kill(pid, number)
print(*next(iterator)["x"], *next(iterator)["x"], "torch" in sys.modules, *iterator.worker_pids, flush=True)
next(iterator)
"""
    with start(script, start_new_session=True) as process:
        try:
            *said, pid = process.stdout.readline().split()
            assert said == ["2", "3", "4", "5", "False"] and is_running(pid)
        finally:
            process.kill()
    wait_until(lambda: not is_running(pid))


def test_workers_are_outside_the_scripts_process_group_and_take_their_programs_with_them():
    # Before it exits, a notebook's kernel waits for the others in its group to obey SIGTERM.
    def op(sample, rng):
        return {"group": os.getpgrp(), "program": subprocess.Popen(["sleep", str(2 * PATIENCE)]).pid}

    with numbers(op, prefetch=0).iterator("numpy") as iterator:
        batch = next(iterator)
    assert os.getpgrp() not in batch["group"]
    wait_until(lambda: not any(map(is_running, batch["program"])))


def test_a_forked_child_keeps_its_batch_and_goes_on_with_its_own_workers():
    script = """
iterator = numbers(lambda sample, rng: {"x": np.full(9000, sample["x"])}, prefetch=0).iterator("numpy")
batch, (reading, writing) = next(iterator), os.pipe()
if os.fork():
    del batch
    print([int(batch["x"][0, 0]) for batch in iterator], flush=True)
    os.write(writing, b".")
    assert os.wait()[1] == 0
    print(next(iterator)["x"][:, 0])
else:
    os.read(reading, 1)
    print(batch["x"][:, 0], [int(batch["x"][0, 0]) for batch in iterator], flush=True)
"""
    assert run(script) == ["[2, 4, 6]", "[0 1] [2, 4, 6]", "[0 1]"]


def test_what_a_forked_child_edits_in_a_held_batch_stays_its_own():
    script = """
with numbers(lambda sample, rng: {"x": np.full(9000, sample["x"])}).iterator("numpy") as iterator:
    held = [batch["x"] for batch in iterator]
held[0] += 10
if os.fork():
    os.wait()
else:
    held[0] += 100
    held[1] += 100
print([int(x[1].mean()) for x in held])
"""
    assert run(script) == ["[111, 103, 5, 7]", "[11, 3, 5, 7]"]


def test_workers_have_the_interpreters_flags():
    script = """
flags = lambda sample, rng: {"flags": np.array([sys.flags.utf8_mode, sys.flags.ignore_environment])}
print(next(numbers(flags).iterator("numpy"))["flags"][0])
"""
    command = [sys.executable, "-E", "-X", "utf8", "-"]
    done = subprocess.run(command, input=PRELUDE + script, capture_output=True, text=True, timeout=PATIENCE, check=True)
    assert (done.stdout, done.stderr) == ("[1 1]\n", "")


def test_workers_see_what_the_script_changes_in_its_ops_and_modules_between_passes():
    Path("my_ops.py").write_text(
        "import sys\nSCALE = 1\nclass Shift:\n    by = 0\n"
        "    def __call__(self, sample, rng):\n"
        "        return {'x': sample['x'] * SCALE + self.by, 'torch': 'torch' in sys.modules}\n"
    )
    Path("unguarded.py").write_text(
        PRELUDE
        + """
import my_ops
print("started")
my_ops.SCALE, shift = 10, my_ops.Shift()
def double(sample, rng):
    return {**sample, "x": 2 * sample["x"], "pid": os.getpid()}
iterator, pids = numbers(shift, double, batch_size=8).iterator("numpy"), set()
for shift.by in range(3):
    (batch,) = iterator
    pids.update(batch["pid"].tolist())
    print(batch["x"][1], batch["torch"].any())
print(pids == set(iterator.worker_pids))
"""
    )
    assert run("import unguarded") == ["started", "20 False", "22 False", "24 False", "True"]


def test_a_module_whose_globals_cannot_be_pickled_is_imported(monkeypatch, tmp_path):
    Path("locking_ops.py").write_text(
        "import os, threading\nLOCK = threading.Lock()\n"
        "def pid(sample, rng):\n    with LOCK:\n        return {'pid': os.getpid()}\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with numbers(__import__("locking_ops").pid).iterator("numpy") as iterator:
        assert next(iterator)["pid"].tolist() == iterator.worker_pids * 2


def test_arrays_and_memory_maps_are_shared_and_not_copied_for_each_worker(tmp_path):
    values = np.random.default_rng(0).integers(0, 99, (64, 3, 500))
    np.save("rows.npy", values)
    edited = np.load("rows.npy", mmap_mode="c")
    edited += 1
    fields = {"plain": values, "turned": np.asfortranarray(values)[::-1], "edited": edited}
    fields["mapped"] = np.load("rows.npy", mmap_mode="r")[::-1, 1:]

    def homes(sample, rng):
        with open("/proc/self/maps") as maps:
            spans = [([int(end, 16) for end in line.split()[0].split("-")], line) for line in maps]
        lines = [line for array in fields.values() for (a, b), line in spans if a <= array.ctypes.data < b]
        return {**sample, "homes": " ".join(line.split()[5] for line in lines)}

    with Pipeline(readers.arrays(**fields), [homes], batch_size=64, num_workers=1).iterator("numpy") as iterator:
        batch = next(iterator)
    assert all(np.array_equal(batch[name], array) for name, array in fields.items())
    assert batch["homes"][0].split() == ["/memfd:restrike-recipe"] * 3 + [str(tmp_path / "rows.npy")]


def test_the_cache_is_one_for_all_workers_and_threads_and_outlasts_them(photos):
    expected = list(images(photos, num_threads=0).iterator("numpy"))
    pipeline = images(photos, cache_bytes=2**50, num_workers=2)
    with pipeline.iterator("numpy") as iterator:
        assert_same(list(iterator), expected)
    photos.rename(photos.with_name("gone"))
    for num_workers in (0, 1):
        with pipeline.replace(num_workers=num_workers).iterator("numpy") as iterator:
            assert_same(list(iterator), expected)


@pytest.mark.parametrize("dies_in", ["pwritev", "lockf"])
def test_a_worker_killed_while_it_writes_neither_corrupts_nor_blocks_the_cache(photos, dies_in):
    def dying(sample, rng):
        def die(descriptor, *args, real=getattr(os, dies_in)):  # noqa: B008
            real(descriptor, *(([args[0][0]], args[1]) if dies_in == "pwritev" else args))
            os.kill(os.getpid(), signal.SIGKILL)

        setattr(os, dies_in, die)
        return sample

    pipeline = images(photos, cache_bytes=2**24)
    with pytest.raises(RuntimeError, match="SIGKILL"):
        next(pipeline.replace(ops=[dying, *pipeline.ops], num_workers=1).iterator("numpy"))
    expected = list(images(photos, num_threads=0).iterator("numpy"))
    for _ in ("filling", "reading"):
        steps = [lambda sample, rng: sample, *pipeline.ops]
        assert_same(list(pipeline.replace(ops=steps, num_threads=0).iterator("numpy")), expected)


def test_batches_go_through_the_socket_if_shared_memory_is_refused():
    script = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
iterator = numbers(lambda sample, rng: {"x": np.full(90_000, sample["x"])}).iterator("numpy")
print([int(batch["x"][1].mean()) for batch in iterator], len(iterator.worker_pids))
"""
    assert run(script) == ["[1, 3, 5, 7] 1"]


@pytest.mark.slow
@pytest.mark.parametrize("options", ["size=64k", "ro"])
def test_the_default_moves_to_workers_with_a_small_or_unusable_dev_shm(photos, options):
    script = """
if len(os.sched_getaffinity(0)) > 1:
    steps = [ops.Decode(cache_bytes=2**24), ops.Resize((224, 224)), ops.Normalize(0.4, 0.2)]
    pipeline = Pipeline(readers.file("photos"), steps, batch_size=12)
    (expected,), iterator = pipeline.replace(num_threads=0).iterator("numpy"), pipeline.iterator("numpy")
    while not iterator.worker_pids:
        list(iterator)
    assert np.array_equal(next(iterator)["image"], expected["image"])
"""
    own_shm = ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs -o {options} none /dev/shm && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*own_shm, "true"]).returncode:
        pytest.skip("needs a mount namespace of its own")
    subprocess.run([*own_shm, sys.executable, "-c", PRELUDE + script], timeout=PATIENCE, check=True)


@pytest.mark.slow
def test_a_workers_own_memory_does_not_grow_with_the_list_of_files(photos):
    def own_kilobytes(count):
        reader = readers.file(photos, [("a/00.png", 0)] * count)
        with Pipeline(reader, batch_size=1, shuffle=True, num_workers=1).iterator("numpy") as iterator:
            next(iterator)
            status = Path(f"/proc/{iterator.worker_pids[0]}/status").read_text()
        return int(status.partition("RssAnon:")[2].split()[0])

    assert own_kilobytes(100_000) < own_kilobytes(1) + 2000


def test_ops_typed_at_the_prompt_reach_workers_and_so_do_later_definitions():
    lines = """
def scale(x): return 10 * x

iterator = numbers(lambda sample, rng: {"x": scale(sample["x"])}, batch_size=8).iterator("numpy")
print([int(batch["x"][1]) for batch in iterator], len(iterator.worker_pids))
def scale(x): return -x

print([int(batch["x"][1]) for batch in iterator], len(iterator.worker_pids))
"""
    command = [sys.executable, "-i", "-c", PRELUDE]
    done = subprocess.run(command, input=lines, capture_output=True, text=True, timeout=PATIENCE, check=True)
    assert done.stdout == "[10] 1\n[-1] 1\n", done.stderr


class FailsToLoad:
    def __reduce__(self):
        return int, ("not a number",)


@pytest.mark.parametrize(
    ("held", "setting", "reason"),
    [
        (threading.Lock(), {}, "cannot be sent.*lock"),
        (FailsToLoad(), {}, "cannot load the recipe.*not a number"),
        (None, {"platform": "darwin"}, "need Linux"),
        (None, {"executable": "/no/such/python"}, "cannot be started"),
    ],
)
def test_where_workers_cannot_serve_threads_do_and_a_warning_says_why(monkeypatch, held, setting, reason):
    __import__("joblib")  # while the platform is the real one
    monkeypatch.setattr("joblib.externals.loky.cpu_count", lambda: 2)
    for name, value in setting.items():
        monkeypatch.setattr(sys, name, value)
    with numbers(lambda sample, rng: (sample, held)[0]).iterator("numpy") as iterator:
        with pytest.warns(UserWarning, match=f"num_workers=1 but loads in this process.*{reason}") as warned:
            assert [batch["x"].tolist() for batch in iterator] == [[0, 1], [2, 3], [4, 5], [6, 7]]
        assert (len(warned), iterator.worker_pids) == (1, [])


@pytest.mark.usefixtures("costly_loading")
def test_by_default_a_long_job_moves_from_threads_to_workers(photos):
    with images(photos).iterator("numpy") as iterator, images(photos, num_threads=0).iterator("numpy") as reference:
        wait_until(lambda: assert_same(list(iterator), list(reference)) or iterator.worker_pids)
        assert_same(list(iterator), list(reference))
        assert len(iterator.worker_pids) == 2


@pytest.mark.usefixtures("costly_loading")
def test_by_default_an_op_may_ask_for_workers_and_threads_take_over_what_fails_there():
    class Asking:
        prefers_processes = True
        parent, strict = os.getpid(), False

        def __call__(self, sample, rng):
            if self.strict and os.getpid() != self.parent:
                raise KeyError("only the parent has this")
            return sample

    op = Asking()
    with numbers(op, num_workers=None).iterator("numpy") as iterator:
        wait_until(lambda: list(iterator) and iterator.worker_pids)
        op.strict = True
        with pytest.warns(UserWarning, match="loads in this process, because a worker failed.*only the parent"):
            assert [batch["x"].tolist() for batch in iterator] == [[0, 1], [2, 3], [4, 5], [6, 7]]
        assert iterator.worker_pids == []


def asking(function):
    function.prefers_processes = True
    return function


@pytest.mark.usefixtures("costly_loading")
@pytest.mark.parametrize("case", ["patched library", "open file"])
def test_by_default_a_recipe_that_workers_cannot_repeat_stays_here_with_a_warning(monkeypatch, case):
    opened = []

    @asking
    def op(sample, rng):
        if case == "open file" and not opened:
            opened.append(threading.Lock())
        return {"x": np.cbrt(sample["x"])}

    monkeypatch.setattr(np, "cbrt", np.negative)
    negated = [{"x": -index, "index": index} for index in np.arange(8).reshape(2, 4)]
    reason = {"patched library": "gave another batch", "open file": "cannot be sent"}[case]
    with numbers(op, num_workers=None, batch_size=4).iterator("numpy") as iterator:
        with pytest.warns(UserWarning, match=f"would be faster in workers.*{reason}") as warned:
            wait_until(lambda: assert_same(list(iterator), negated) or len(warned))
        assert_same(list(iterator), negated)
        assert (len(warned), iterator.worker_pids) == (1, [])


@pytest.mark.usefixtures("costly_loading")
def test_by_default_an_error_from_a_signal_handler_is_not_taken_for_a_workers(request):
    def time_out(number, frame):
        raise TimeoutError("the script's own")

    @asking
    def op(sample, rng, parent=os.getpid()):  # noqa: B008
        if os.getpid() != parent and sample["x"] == 99_999:
            os.kill(parent, signal.SIGUSR2)
            time.sleep(1000)
        return sample

    before = signal.signal(signal.SIGUSR2, time_out)
    request.addfinalizer(lambda: signal.signal(signal.SIGUSR2, before))
    with numbers(op, num_workers=None, size=100_000).iterator("numpy") as iterator:
        wait_until(lambda: next(iterator) and iterator.worker_pids)
        iterator.seek(0, 99_998)
        with pytest.raises(TimeoutError, match="the script's own"):
            next(iterator)
        assert iterator.consumed == 99_998


@pytest.mark.usefixtures("costly_loading")
def test_by_default_a_change_within_an_epoch_shows_at_once_after_workers_took_over():
    shift = [0]
    op = asking(lambda sample, rng: {"x": sample["x"] + shift[0]})
    with numbers(op, num_workers=None, size=100_000, batch_size=1).iterator("numpy") as iterator:

        def shift_seen():
            batch = next(iterator)
            return int(batch["x"][0] - batch["index"][0])

        wait_until(lambda: shift_seen() == 0 and iterator.worker_pids)
        shift[0] = 1
        assert {shift_seen() for _ in range(20)} == {1} and iterator.worker_pids
        shift[0] = 2
        assert shift_seen() == 2 and iterator.worker_pids
        shift[0] = 3
        with pytest.warns(UserWarning, match="change every few batches"):
            assert shift_seen() == 3
        assert iterator.worker_pids == []


@pytest.mark.usefixtures("two_cores")
@pytest.mark.parametrize(("size", "started"), [(1000, True), (20, False)])
def test_by_default_a_long_epoch_with_a_transform_starts_workers_at_its_second_batch(monkeypatch, size, started):
    clock, others = iter(np.arange(0, 9, 0.2)), set(threading.enumerate())
    monkeypatch.setattr(time, "thread_time", lambda: next(clock))
    with numbers(ops.Transform(lambda x: x, field="x"), num_workers=None, size=size).iterator("numpy") as iterator:
        next(iterator), next(iterator)
        assert ("restrike-workers" in [thread.name for thread in set(threading.enumerate()) - others]) == started


@pytest.mark.parametrize(
    "case",
    [
        "short",
        "own op",
        "own reader",
        "arrays",
        "num_threads",
        "none",
        "one core",
        "little memory",
        "daemon",
        "few files",
    ],
)
def test_by_default_these_start_no_process(photos, monkeypatch, request, case):
    request.getfixturevalue("two_cores" if case == "short" else "costly_loading")
    pipeline, others = images(photos), set(threading.enumerate())
    changes = {
        "own op": {"ops": [*pipeline.ops, lambda sample, rng: sample]},
        "own reader": {"reader": readers.dataset([pipeline.reader[0]] * 9)},
        "arrays": {"reader": readers.arrays(image=np.zeros((9, 9, 9, 3), np.uint8)), "ops": pipeline.ops[1:]},
        "num_threads": {"num_threads": 2},
        "none": {"num_workers": 0},
    }
    if case == "little memory":
        monkeypatch.setattr("restrike.data.threads.free_memory", lambda: 500 << 20)
    if case == "few files":
        resource = pytest.importorskip("resource")
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        request.addfinalizer(lambda: resource.setrlimit(resource.RLIMIT_NOFILE, limits))
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 20, limits[1]))
    if case == "daemon":
        monkeypatch.setattr("multiprocessing.current_process", lambda: types.SimpleNamespace(daemon=True))
    if case == "one core":
        monkeypatch.setattr("joblib.externals.loky.cpu_count", lambda: 1)
    with pipeline.replace(**changes.get(case, {})).iterator("numpy") as iterator:
        for _ in range(2):
            assert len(list(iterator)) == len(iterator)
            assert "restrike-workers" not in [thread.name for thread in set(threading.enumerate()) - others]


@pytest.mark.parametrize("name", ["num_threads", "num_workers", "prefetch"])
@pytest.mark.parametrize("value", [-1, 5000, 10**9, 1.5, True, "2"])
def test_absurd_counts_are_refused_at_once(name, value):
    with pytest.raises((TypeError, ValueError), match=rf"{name}=.*Pass an integer from 0 to \d+"):
        numbers(**{name: value})


def test_an_iterator_that_an_earlier_release_pickled_goes_on(photos):
    # Made by 0.1.1 from `images(Path("photos"))`, after one batch, and with the folder's path made relative.
    iterator = pickle.loads((Path(__file__).parent / "iterator_0.1.1.pickle").read_bytes())
    assert iterator.pipeline.num_workers is None
    expected = list(images(photos, num_threads=0).iterator("numpy"))
    with iterator, iterator.pipeline.replace(num_workers=1).iterator("numpy") as with_workers:
        assert_same(list(iterator), expected[1:])
        assert_same(list(with_workers), expected)


def test_a_daemon_process_may_have_workers():
    script = """
import multiprocessing
def load():
    iterator = numbers().iterator("numpy")
    print(next(iterator)["x"], len(iterator.worker_pids))
process = multiprocessing.get_context("fork").Process(target=load, daemon=True)
process.start()
process.join()
"""
    assert run(script) == ["[0 1] 1"]
