"""The warning about an op or a data set that draws from generators which the pipeline does not seed."""

import contextlib
import random
import threading
import time
import warnings

import numpy as np
import pytest
import torch

from restrike.data import Pipeline, ops, readers
from restrike.data.errors import ResumeWarning
from support import sweeps

OWN = np.random.default_rng(0)
DRAWS = {
    "torch's global": lambda: torch.rand(()).item(),
    "NumPy's global": lambda: np.random.rand(),
    "Python's global": lambda: random.random(),
    "the generator": lambda: OWN.random(),
}
NUMBERS = readers.arrays(x=np.arange(24))


def innocent(sample, rng):
    time.sleep(0.001)  # So that other threads draw meanwhile.
    return {**sample, "fair": rng.random()}


def warned(pipeline, step=lambda: None, consumed=0):
    with warnings.catch_warnings(record=True) as caught, pipeline.iterator("numpy") as batches:
        warnings.simplefilter("always")
        batches.seek(0, consumed)
        batches.prefetch_next_epoch = False
        for _ in batches:
            step()
    assert all(one.category is ResumeWarning for one in caught)
    return [str(one.message) for one in caught]


@pytest.mark.parametrize("settings", [{"num_threads": 0}, {"num_threads": 3}, sweeps.slow({"num_workers": 2})])
@pytest.mark.parametrize("generator", DRAWS)
def test_the_op_is_named_once_with_the_cure(generator, settings):
    draw = DRAWS[generator]

    def jitter(sample, rng):
        return {**sample, "y": draw()}

    (message,) = warned(Pipeline(NUMBERS, [innocent, jitter, innocent], batch_size=4, **settings))
    assert message.startswith(f"ops[1] (jitter) draws from {generator}") and "ops.Transform" in message
    assert warned(Pipeline(NUMBERS, [innocent, ops.Transform(jitter)], batch_size=4)) == []


class Noisy:
    def __init__(self):
        self.loaded = []

    def __len__(self):
        return 24

    def __getitem__(self, index):
        self.loaded.append(index)
        return torch.rand(2), index


@pytest.mark.parametrize("threads", [0, 2])
@pytest.mark.parametrize("wrap", [lambda reader: reader, lambda reader: readers.mix([reader])])
def test_a_data_set_is_named_and_no_consumed_sample_is_loaded(threads, wrap):
    data = Noisy()
    (message,) = warned(Pipeline(wrap(readers.dataset(data)), batch_size=4, num_threads=threads), consumed=16)
    assert message.startswith("The reader") and "seeded=True" in message
    assert min(data.loaded) == 16
    assert warned(Pipeline(wrap(readers.dataset(data, seeded=True)), batch_size=4, num_threads=threads)) == []


@pytest.mark.parametrize("settings", [{"num_threads": 0}, {"num_threads": 1, "prefetch": 0}])
def test_an_op_that_draws_only_now_and_then_is_found(settings):
    def rare(sample, rng):
        return {"x": np.random.rand() if sample["x"] in (9, 21) else 0.0}

    assert len(warned(Pipeline(NUMBERS, [rare], batch_size=4, **settings))) == 1


def test_an_op_inside_views_is_found():
    views = ops.Views([lambda sample, rng: {**sample, "y": random.random()}], field="x")
    assert warned(Pipeline(NUMBERS, [views], batch_size=4))[0].startswith("ops[0] (Views) draws")


@pytest.mark.parametrize("threads", [0, 1])
def test_watching_changes_no_result(threads):
    pipeline = Pipeline(NUMBERS, [lambda sample, rng: {"y": np.random.rand(1)}], batch_size=4, num_threads=threads)
    np.random.seed(5)
    with pytest.warns(ResumeWarning), pipeline.iterator("numpy") as batches:
        drawn = np.concatenate([batch["y"] for batch in batches])
    np.testing.assert_array_equal(drawn, np.random.RandomState(5).rand(24, 1))


@pytest.mark.parametrize("threads", [0, 3])
def test_the_training_loops_draws_raise_no_alarm_and_load_nothing_again(threads):
    calls = []

    def step():
        for draw in [*DRAWS.values()] * 3:
            draw(), time.sleep(0.0003)

    def counted(sample, rng):
        calls.append(int(sample["x"]))
        return innocent(sample, rng)

    assert warned(Pipeline(NUMBERS, [counted], batch_size=4, num_threads=threads, prefetch=0), step) == []
    assert sorted(calls) == list(range(24))
    assert warned(Pipeline(NUMBERS, [innocent], batch_size=4, num_threads=threads), step) == []


@pytest.mark.parametrize("threads", [0, 2])
def test_another_threads_draws_raise_no_alarm(threads):
    stop = threading.Event()

    def draw():
        while not stop.wait(0.0005):
            random.random()

    with contextlib.ExitStack() as stack:
        (thread := threading.Thread(target=draw)).start()
        stack.callback(thread.join), stack.callback(stop.set)
        assert warned(Pipeline(NUMBERS, [innocent], batch_size=12, num_threads=threads)) == []
