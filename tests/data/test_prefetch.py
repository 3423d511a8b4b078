import gc
import os
import subprocess
import sys
import threading
from collections import Counter

import numpy as np
import pytest

from restrike.data import Pipeline, readers

PATIENCE = 20  # Seconds before a wait is called a hang. No passing test waits this long.


class Recorder:
    """A reader that notes what is loaded, and lets a test wait for it."""

    def __init__(self, size):
        self.size, self.loaded, self.changed = size, [], threading.Condition()

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        with self.changed:
            self.loaded.append(index)
            self.changed.notify_all()
        return {"x": index}

    def wait_for(self, count):
        with self.changed:
            assert self.changed.wait_for(lambda: len(self.loaded) >= count, PATIENCE)


@pytest.fixture
def new_threads():
    before = set(threading.enumerate())
    return lambda: set(threading.enumerate()) - before


def iterate(reader, ops=(), **options):
    return Pipeline(reader, ops, **{"batch_size": 2, "num_threads": 2, **options}).iterator("numpy")


def run(script):
    prelude = "import os, signal, threading, time, numpy as np\nfrom restrike.data import Pipeline, ops, readers\n"
    result = subprocess.run([sys.executable, "-c", prelude + script], capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def test_nothing_starts_before_the_first_batch_is_asked_for(new_threads):
    reader = Recorder(10)
    iterator = iter(iterate(reader))
    iterator.seek(1, 2)
    iterator.load_state_dict(iterator.state_dict())
    assert (len(iterator), reader.loaded, new_threads()) == (5, [], set())


def test_samples_of_one_batch_load_at_the_same_time():
    barrier = threading.Barrier(4, timeout=PATIENCE)
    with iterate(
        Recorder(4), [lambda sample, rng: {"turn": barrier.wait()}], batch_size=4, num_threads=4, prefetch=0
    ) as iterator:
        assert sorted(next(iterator)["turn"]) == [0, 1, 2, 3]


def test_prefetch_is_bounded_and_does_not_count_as_consumed():
    reader = Recorder(100)
    with iterate(reader, prefetch=3) as iterator:
        next(iterator)
        reader.wait_for(8)
    assert (sorted(reader.loaded), iterator.consumed) == (list(range(8)), 2)


def test_prefetch_crosses_the_end_of_an_epoch_and_seeking_there_keeps_it():
    reader = Recorder(8)
    with iterate(reader, num_threads=1, prefetch=2) as iterator:
        for _ in range(4):
            next(iterator)
        reader.wait_for(12)
        iterator.seek(0, 8)
        iterator.seek(1)
        assert next(iterator)["x"].tolist() == [0, 1]
        iterator.seek(1, 2)
        assert next(iterator)["x"].tolist() == [2, 3]
        reader.wait_for(16)
    assert reader.loaded == list(range(8)) * 2


def test_prefetch_can_stop_at_the_end_of_the_epoch():
    reader = Recorder(6)
    with iterate(reader) as iterator:
        iterator.prefetch_next_epoch = False
        for _ in range(3):
            iterator.seek(0)
            assert len(list(iterator)) == 3
    assert Counter(reader.loaded) == dict.fromkeys(range(6), 3)


def test_close_ends_the_threads_and_the_iterator_can_go_on(new_threads):
    iterator = iterate(Recorder(6))
    for expected in ([0, 1], [2, 3]):
        assert next(iterator)["x"].tolist() == expected
        assert len(new_threads()) == 2
        iterator.close()
        iterator.close()
        assert not new_threads()


@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_dropping_the_iterator_ends_the_threads(new_threads, in_a_cycle):
    holder = [iterate(Recorder(100))]
    next(holder[0])
    threads = new_threads()
    if in_a_cycle:
        holder.append(holder)
    del holder
    gc.collect()
    for thread in threads:
        thread.join(PATIENCE)
    assert (len(threads), new_threads()) == (2, set())


@pytest.mark.parametrize("num_threads", [0, 1, 3])
@pytest.mark.parametrize("error", [KeyError("bad"), StopIteration("bad")])
def test_an_ops_error_arrives_in_order_and_names_the_first_bad_sample(new_threads, num_threads, error):
    broken = {7, 8, 9}

    def fussy(sample, rng):
        if sample["x"] in broken:
            raise error
        return sample

    iterator = iterate(Recorder(12), [lambda sample, rng: sample, fussy], batch_size=3, num_threads=num_threads)
    assert [next(iterator)["x"].tolist() for _ in range(2)] == [[0, 1, 2], [3, 4, 5]]
    with pytest.raises(RuntimeError, match=r"ops\[1\] \(fussy\) failed on sample 7: .*bad") as caught:
        next(iterator)
    assert caught.value.__cause__ is error
    assert not new_threads()
    broken.clear()
    assert next(iterator)["x"].tolist() == [6, 7, 8]


@pytest.mark.parametrize(
    ("reader", "ops", "message"),
    [
        ([(1, 2)], [], r"The reader \(list\) failed on sample 0: .*returned tuple.*readers.dataset"),
        (readers.arrays(x=np.arange(2)), [lambda sample, rng: None], "returned NoneType.*`return sample`"),
    ],
)
def test_a_reader_or_op_that_gives_no_dict_is_told_so(reader, ops, message):
    with pytest.raises(RuntimeError, match=message):
        next(iterate(reader, ops))


def test_an_op_that_exits_does_not_hang_the_consumer(new_threads):
    with pytest.raises(SystemExit, match="3"):
        next(iterate(Recorder(4), [lambda sample, rng: sys.exit(3)]))
    assert not new_threads()


@pytest.mark.skipif(os.name != "posix", reason="sends a POSIX signal")
def test_ctrl_c_inside_next_ends_the_threads_and_keeps_the_position():
    script = """
interrupted = threading.Event()

def on_interrupt(number, frame):
    interrupted.set()
    signal.default_int_handler(number, frame)

def press_ctrl_c(sample, rng):
    if sample["x"] == 2 and not interrupted.is_set():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        interrupted.wait()
    return sample

signal.signal(signal.SIGINT, on_interrupt)
iterator = Pipeline(readers.arrays(x=np.arange(8)), [press_ctrl_c], batch_size=2, prefetch=0).iterator("numpy")
next(iterator)
try:
    next(iterator)
except KeyboardInterrupt:
    print(threading.active_count(), iterator.consumed)
print(next(iterator)["x"].tolist())
"""
    assert run(script) == ["1 2", "[2, 3]"]


@pytest.mark.parametrize("op", ["stuck", "ops.Resize((90, 90))"])
def test_an_unclosed_iterator_lets_the_process_exit_cleanly(op):
    script = f"""
def stuck(sample, rng):
    if sample["x"] > 0:
        threading.Event().wait()
    return sample

samples = [{{"x": x, "image": np.zeros((900, 900, 3), np.uint8)}} for x in range(100)]
iterator = Pipeline(samples, [{op}], batch_size=1, num_threads=2, prefetch=90).iterator("numpy")
print(next(iterator)["x"].tolist())
"""
    assert run(script) == ["[0]"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_parent_and_child_both_go_on_after_a_fork():
    script = """
reader = readers.arrays(x=np.arange(6), image=np.zeros((6, 600, 600, 3), np.uint8))
iterator = Pipeline(reader, [ops.Resize((400, 400))], batch_size=2, num_threads=2).iterator("numpy")
next(iterator)
if os.fork():
    assert os.wait()[1] == 0
else:
    signal.alarm(15)
print([batch["x"].tolist() for batch in iterator], flush=True)
iterator.close()
"""
    assert run(script) == ["[[2, 3], [4, 5]]"] * 2
