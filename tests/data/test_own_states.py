"""With a batch read ahead, a saved position still holds exactly what the loader itself said before that batch."""

import copy
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset

from restrike.data.sources import Shard, training_source


class Counting:
    """Its state is its live dict, which it goes on changing in place."""

    def __init__(self, size, state):
        self.size, self.state = size, copy.deepcopy({"place": 0, **state})

    def __iter__(self):
        return self

    def __next__(self):
        if self.state["place"] == self.size:
            raise StopIteration
        self.state["place"] += 1
        if "seen" in self.state:
            self.state["seen"][0] += 1
        return self.state["place"]

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class OwnIterator(Counting, IterableDataset):
    pass


class Generating(OwnIterator):
    def __iter__(self):
        yield from iter(self.__next__, None)


class StateInIterator(IterableDataset):
    def __init__(self, *arguments):
        self.arguments = arguments

    def __iter__(self):
        return Counting(*self.arguments)


class Stateless(StateInIterator):
    def __iter__(self):
        return iter(range(self.arguments[0]))


STATES = st.sampled_from([{}, {"seen": [0]}, {"seen": np.zeros(1)}])


def assert_states_are_the_loaders_own(make_loader, holder_of):
    bare, expected = make_loader(), []
    batches = iter(bare)
    expected.append(copy.deepcopy(holder_of(bare).state_dict()))
    expected += [copy.deepcopy(holder_of(bare).state_dict()) for _ in batches]
    loader = make_loader()
    source = training_source(loader, "the loader", Shard())
    source.start(0, None)
    for consumed, state in enumerate(expected):
        next(source, None)
        np.testing.assert_equal(source.state_dict(consumed)["loader"], state)
    np.testing.assert_equal(holder_of(loader).state_dict(), holder_of(bare).state_dict())


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    kind=st.sampled_from([OwnIterator, Generating, StateInIterator, Stateless]),
    size=st.integers(0, 7),
    state=STATES,
    batching=st.sampled_from([{"batch_size": None}, {"batch_size": 3}, {"batch_size": 2, "drop_last": True}]),
)
def test_torchdatas_state(kind, size, state, batching):
    stateful_loader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    assert_states_are_the_loaders_own(lambda: stateful_loader(kind(size, state), **batching), lambda loader: loader)


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(kind=st.sampled_from([OwnIterator, Generating]), size=st.integers(0, 7), state=STATES)
def test_a_data_sets_state(kind, size, state):
    assert_states_are_the_loaders_own(lambda: DataLoader(kind(size, state), 2), lambda loader: loader.dataset)


def test_what_a_state_dict_draws_is_taken_back():
    class Drawing(Generating):
        def state_dict(self):
            return {**self.state, "token": random.random()}

    source = training_source(DataLoader(Drawing(6, {}), 2), "the loader", Shard())
    source.start(0, None)
    before = random.getstate()
    for consumed in range(3):
        next(source)
        source.state_dict(consumed + 1)
    assert random.getstate() == before
