"""A loader's private stream and the model's global one never disturb each other, spare normals included."""

import random
import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from restrike.data.sources import random_state

DRAWS = {
    "normal": lambda: (random.gauss(0, 1), np.random.normal(), torch.randn(()).item()),
    "uniform": lambda: (random.random(), np.random.rand(), torch.rand(()).item()),
    "many": lambda: (random.getrandbits(30_000), np.random.bytes(3000), torch.rand(700).tolist()),
    "none": tuple,
}


@pytest.fixture(params=[np.random.MT19937, np.random.PCG64], scope="module")
def numpy_generator(request):
    usual = np.random.get_bit_generator()
    np.random.set_bit_generator(request.param(0))
    yield
    np.random.set_bit_generator(usual)


def test_another_thread_may_draw_meanwhile():
    def draw():
        while not done.is_set():
            DRAWS["many"](), np.random.normal(size=5000), torch.randn(5000)

    done, stream = threading.Event(), random_state.Stream.seeded(0)
    thread = threading.Thread(target=draw)
    thread.start()
    try:
        for _ in range(300):
            with stream:
                assert 0 <= np.random.rand() < 1
    finally:
        done.set()
        thread.join()
    assert stream.state["numpy"]["state"]["pos"] <= 624


@pytest.mark.filterwarnings("ignore:get_state and legacy")  # Hypothesis saves the global generator too
@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(list(DRAWS)), st.sampled_from(list(DRAWS)), st.booleans()), max_size=8))
def test_each_side_draws_what_it_would_alone(numpy_generator, turns):
    alone, starts = [], []
    for side in (0, 1):
        random_state.seed_all(side)
        starts.append(random_state.capture())
        alone.append([DRAWS[turn[side]]() for turn in turns])
    random_state.restore(starts[0])
    stream, together = random_state.Stream(starts[1]), [[], []]
    for outside, inside, is_saved in turns:
        together[0].append(DRAWS[outside]())
        with stream:
            together[1].append(DRAWS[inside]())
        earlier = stream.state
        with random_state.fork_rng():
            DRAWS[inside]()
        with stream if is_saved else random_state.fork_rng():
            DRAWS[outside]()
        if is_saved:
            stream = random_state.Stream(earlier)
    assert together == alone
