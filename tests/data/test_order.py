from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from restrike.data.order import sample_generator, sample_indices, shard_rows

quick = settings(derandomize=True, deadline=None, max_examples=60, database=None)


def order(size, seed=0, epoch=0):
    return sample_indices(range(size), size, seed=seed, epoch=epoch, shuffle=True)


@pytest.mark.parametrize(
    ("positions", "size", "seed", "epoch", "expected"),
    [
        (range(10), 10, 0, 0, [7, 1, 5, 0, 8, 6, 9, 4, 2, 3]),
        (range(10), 10, 0, 1, [7, 8, 5, 3, 0, 4, 9, 6, 2, 1]),
        (range(10), 10, 2**64 - 1, 0, [3, 5, 1, 7, 4, 6, 2, 9, 8, 0]),
        (range(4), 4096, 7, 3, [2581, 1684, 1706, 1174]),
        (range(4093, 4097), 4097, 7, 3, [3001, 443, 2470, 673]),
        (range(9_000_000, 9_000_004), 10_000_000, 7, 3, [8664769, 5102211, 8922174, 6017503]),
    ],
)
def test_the_order_that_checkpoints_rely_on_never_changes(positions, size, seed, epoch, expected):
    assert sample_indices(positions, size, seed=seed, epoch=epoch, shuffle=True).tolist() == expected


def test_the_randomness_that_checkpoints_rely_on_never_changes():
    assert sample_generator(0, 0, 0).bit_generator.random_raw() == 10424841047235941500
    assert sample_generator(7, 3, 9_000_000).bit_generator.random_raw() == 3516792821113441920


def test_every_seed_epoch_and_index_has_its_own_generator():
    draws = {sample_generator(seed, epoch, index).random() for seed, epoch, index in np.ndindex(5, 5, 5)}
    assert len(draws) == 125


@quick
@given(
    size=st.integers(1, 20_000) | st.sampled_from([4095, 4096, 4097, 8192, 8193]),
    seed=st.integers(0, 2**64 - 1),
    epoch=st.integers(0, 10**6),
    data=st.data(),
)
def test_an_epoch_is_a_permutation_and_any_part_of_it_can_be_had_alone(size, seed, epoch, data):
    whole = order(size, seed, epoch)
    assert np.array_equal(np.sort(whole), np.arange(size))
    start = data.draw(st.integers(0, size - 1))
    stop = data.draw(st.integers(start + 1, size))
    part = sample_indices(range(start, stop), size, seed=seed, epoch=epoch, shuffle=True)
    assert np.array_equal(part, whole[start:stop])


def test_a_size_that_no_table_could_hold_is_shuffled():
    size = 10**15
    indices = sample_indices(range(size - 1000, size), size, seed=0, epoch=0, shuffle=True)
    assert len(set(indices.tolist())) == 1000
    assert 0 <= indices.min() < size // 10 < size - size // 10 < indices.max() < size


@pytest.mark.parametrize("varied", ["seed", "epoch"])
def test_all_orders_of_a_tiny_set_are_equally_likely(varied):
    counts = Counter(tuple(order(4, **{varied: value})) for value in range(2400))
    assert len(counts) == 24
    assert sum((count - 100) ** 2 / 100 for count in counts.values()) < 49.7  # chi-squared, 23 degrees, p = 0.001


@pytest.mark.parametrize("size", [4097, 65_536, 100_000])
def test_a_large_order_is_unrelated_to_position_neighbours_seed_and_epoch(size):
    shuffled = order(size)
    for other in (np.arange(size), np.roll(shuffled, 1), order(size, seed=1), order(size, epoch=1)):
        for bucket in (lambda values: values * 8 // size, lambda values: values % 8):
            counts = np.bincount(bucket(shuffled) * 8 + bucket(other), minlength=64)
            assert ((counts - size / 64) ** 2 / (size / 64)).sum() < 95  # 49 degrees, p = 0.0001


@quick
@given(step_size=st.integers(0, 60), batch_size=st.integers(1, 8), num_shards=st.integers(1, 7))
def test_shards_split_a_step_as_numpy_would(step_size, batch_size, num_shards):
    expected = np.array_split(np.arange(step_size)[: batch_size * num_shards], num_shards)
    for shard_id, rows in enumerate(expected):
        assert list(shard_rows(step_size, batch_size, shard_id, num_shards)) == rows.tolist()
