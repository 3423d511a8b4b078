import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from restrike.data import Pipeline, readers
from support import sweeps

quick = settings(derandomize=True, deadline=None, max_examples=sweeps.examples(80), database=None)
policies = st.sampled_from(["partial", "drop", "fill"])


def add_noise(sample, rng):
    return {**sample, "noise": rng.random()}


def numbers(size=10, **options):
    options = {"batch_size": 4, "shuffle": True, "num_threads": 2, **options}
    return Pipeline(readers.arrays(x=np.arange(size)), [add_noise], **options)


def plain(batches):
    return [{field: values.tolist() for field, values in batch.items()} for batch in batches]


def rows(batches):
    """(index, noise) for each row that is not padding."""
    return [row for batch in plain(batches) for row in zip(batch["index"], batch["noise"], strict=True) if row[0] >= 0]


def test_unshuffled_batches_are_slices_of_the_data_in_every_epoch():
    iterator = Pipeline(readers.arrays(x=np.arange(5) * 10), batch_size=2).iterator()
    expected = [{"x": [0, 10], "index": [0, 1]}, {"x": [20, 30], "index": [2, 3]}, {"x": [40], "index": [4]}]
    assert plain(iterator) == plain(iterator) == expected
    assert (iterator.epoch, iterator.consumed, len(iterator)) == (2, 0, 3)


def test_seed_and_epoch_each_change_the_order_and_the_randomness():
    iterator = numbers(50).iterator()
    epochs = [rows(iterator), rows(iterator), rows(numbers(50, seed=1).iterator())]
    assert len({tuple(index for index, _ in epoch) for epoch in epochs}) == 3
    assert len({noise for epoch in epochs for _, noise in epoch}) == 150


def test_a_samples_randomness_does_not_depend_on_its_place_in_the_order():
    assert sorted(rows(numbers().iterator())) == rows(numbers(shuffle=False).iterator())


@quick
@given(
    size=st.integers(1, 40),
    batch_size=st.integers(1, 6),
    num_shards=st.integers(1, 4),
    last_batch=policies,
    filler=st.booleans(),
    num_threads=st.integers(0, 3),
    prefetch=st.integers(0, 4),
)
def test_shards_slice_one_global_order(size, batch_size, num_shards, last_batch, filler, num_threads, prefetch):
    step_size = batch_size * num_shards
    if last_batch == "drop":
        size = max(size, step_size)
    pipeline = numbers(size, batch_size=batch_size, last_batch=last_batch, num_threads=num_threads, prefetch=prefetch)
    reference = numbers(size, batch_size=size, num_threads=0).iterator("numpy")
    shards = [pipeline.iterator("numpy", shard_id, num_shards, filler=filler) for shard_id in range(num_shards)]
    for _ in range(2):
        order = next(iter(reference))["x"]
        steps = [order[start : start + step_size] for start in range(0, size, step_size)]
        steps = [step for step in steps if len(step) == step_size or last_batch != "drop"]
        for shard in shards:
            expected = [np.array_split(step, num_shards)[shard.shard_id].tolist() for step in steps]
            least = batch_size if last_batch == "fill" else int(filler)
            expected = [own + [-1] * (least - len(own)) for own in expected if own or least]
            batches = plain(shard)
            assert [batch["index"] for batch in batches] == expected
            assert len(shard) == len(batches)
            for batch, step in zip(batches, steps, strict=False):
                assert set(batch["x"]) <= set(step.tolist())
                assert all(index in (x, -1) for x, index in zip(batch["x"], batch["index"], strict=True))


@quick
@given(size=st.integers(6, 25), batch_size=st.integers(1, 3), last_batch=policies, taken=st.integers(0, 20))
def test_a_resumed_iterator_yields_what_the_unbroken_one_does(size, batch_size, last_batch, taken):
    def take(iterator, count):
        return plain(next(iter(iterator)) for _ in range(count))

    pipeline = numbers(size, batch_size=batch_size, last_batch=last_batch)
    for shard_id in range(2):
        expected = take(pipeline.iterator("numpy", shard_id, 2), taken + 8)
        stopped = pipeline.iterator("numpy", shard_id, 2)
        before = take(stopped, taken)
        resumed = pipeline.replace(num_threads=3, prefetch=0).iterator("numpy", shard_id, 2)
        resumed.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
        assert before + take(resumed, 8) == expected


@quick
@given(
    size=st.integers(1, 40),
    layouts=st.lists(st.tuples(st.integers(1, 5), st.integers(1, 3), st.integers(0, 4)), min_size=1, max_size=3),
    last_batch=st.sampled_from(["partial", "fill"]),
)
def test_another_layout_goes_on_with_exactly_the_unconsumed_samples(size, layouts, last_batch):
    seen, state = [], numbers(size).iterator().state_dict()
    for batch_size, num_shards, steps in [*layouts, (3, 2, size)]:
        pipeline = numbers(size, batch_size=batch_size, last_batch=last_batch)
        shards = [pipeline.iterator("numpy", shard_id, num_shards, filler=True) for shard_id in range(num_shards)]
        for shard in shards:
            shard.load_state_dict(state)
        for _ in range(min(steps, shards[0].remaining)):
            seen += rows(next(shard) for shard in shards)
        state = shards[0].state_dict()
        assert all(shard.state_dict() == state for shard in shards)
        assert state["consumed"] == len(seen)
    assert seen == rows(numbers(size).iterator())


def test_a_short_last_step_gives_no_empty_batch_and_keeps_shards_in_step():
    pipeline = numbers(26, batch_size=6)
    sizes = [[len(batch["x"]) for batch in pipeline.iterator("numpy", shard_id, 4)] for shard_id in range(4)]
    assert sizes == [[6, 1], [6, 1], [6], [6]]
    last = [list(pipeline.iterator("numpy", shard_id, 4, filler=True))[1] for shard_id in range(4)]
    assert [(batch["index"] >= 0).tolist() for batch in last] == [[True], [True], [False], [False]]


@pytest.mark.parametrize("last_batch", ["partial", "drop", "fill"])
def test_stopping_at_len_or_resuming_there_never_gives_an_empty_epoch(last_batch):
    pipeline = numbers(last_batch=last_batch)
    unbroken, iterator = pipeline.iterator(), pipeline.iterator()
    expected = [plain(unbroken) for _ in range(4)]
    for epoch in range(3):
        assert plain(batch for _, batch in zip(range(len(iterator)), iterator, strict=False)) == expected[epoch]
        assert (iterator.epoch, iterator.remaining) == (epoch, 0)
        resumed = pipeline.iterator()
        resumed.load_state_dict(iterator.state_dict())
        assert plain(resumed) == expected[epoch + 1]


def test_next_ends_each_epoch_once():
    iterator = numbers().iterator()
    positions = [(next(iterator, None) is None, iterator.epoch, iterator.consumed) for _ in range(5)]
    assert positions == [(False, 0, 4), (False, 0, 8), (False, 0, 10), (True, 1, 0), (False, 1, 4)]


def test_a_shard_that_never_gets_a_row_counts_epochs_with_the_others():
    iterator = numbers(2).iterator(shard_id=2, num_shards=3)
    assert (len(iterator), list(iterator), list(iterator), iterator.epoch) == (0, [], [], 2)


def test_seeking_back_after_a_partial_pass_starts_from_the_first_sample():
    iterator = numbers(30).iterator()
    expected = plain(numbers(30).iterator())
    next(iterator)
    iterator.seek(0)
    assert plain(iterator) == expected


def test_resuming_late_in_ten_million_samples_loads_no_consumed_one():
    loaded = []

    class Reader:
        def __len__(self):
            return 10_000_000

        def __getitem__(self, index):
            loaded.append(index)
            return {"x": index}

    pipeline = Pipeline(Reader(), batch_size=4, shuffle=True, seed=7, prefetch=0)
    stopped, resumed = pipeline.iterator(), pipeline.iterator()
    stopped.seek(3, 9_000_000)
    resumed.load_state_dict(stopped.state_dict())
    assert resumed.remaining == 250_000
    assert sorted(next(resumed)["x"].tolist()) == sorted(loaded) == [5102211, 6017503, 8664769, 8922174]


def test_a_state_in_the_first_format_still_opens():
    reader = readers.arrays(x=np.arange(20, dtype=np.float32).reshape(10, 2), y=np.arange(10, dtype=np.int64))
    iterator = Pipeline(reader, batch_size=4, shuffle=True).iterator()
    iterator.load_state_dict(json.loads(Path(__file__).with_name("iterator_state_format_1.json").read_text()))
    assert iterator.epoch == 1
    assert [batch["y"].tolist() for batch in iterator] == [[0, 4, 9, 6], [2, 1]]


def test_a_state_loads_with_weights_only_even_if_settings_were_numpy_numbers(tmp_path):
    iterator = numbers(batch_size=np.int64(4), seed=np.int64(3)).iterator(num_shards=np.int64(2))
    next(iterator)
    torch.save(iterator.state_dict(), tmp_path / "state.pt")
    assert torch.load(tmp_path / "state.pt", weights_only=True) == iterator.state_dict()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"shuffle": False}, "shuffle was True and is now False"),
        ({"reader": readers.arrays(x=np.arange(9))}, "it had 10 samples and now has 9"),
        ({"reader": readers.arrays(x=np.arange(10) + 1)}, "values in its arrays are different"),
    ],
)
def test_the_state_of_another_pipeline_is_refused_by_name(changes, message):
    stopped, other = numbers().iterator(), numbers().replace(**changes).iterator()
    next(stopped)
    with pytest.raises(ValueError, match=message):
        other.load_state_dict(stopped.state_dict())
    assert other.consumed == 0


def test_what_is_not_a_readable_state_is_refused():
    iterator = numbers().iterator()
    with pytest.raises(ValueError, match="format 2, from a newer Restrike"):
        iterator.load_state_dict({"format": 2})
    with pytest.raises(ValueError, match=r"lacks the keys \['format', 'consumed'"):
        iterator.load_state_dict({"epoch": 1})
    with pytest.raises(TypeError, match="state is a str"):
        iterator.load_state_dict("state.json")
    with pytest.raises(ValueError, match=r"consumed=11 .* from 0 to 10"):
        iterator.load_state_dict({**iterator.state_dict(), "consumed": 11})


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda iterator: pickle.loads(pickle.dumps(iterator))])
def test_a_copy_keeps_the_position_and_then_goes_its_own_way(duplicate):
    expected = plain(numbers().iterator())
    iterator = numbers().iterator()
    next(iterator)
    assert plain(duplicate(iterator)) == plain(iterator) == expected[1:]
