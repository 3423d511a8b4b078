import json
import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, DataLoader, Subset

from restrike import Trainer
from restrike.data import Pipeline, ops, readers
from restrike.data.errors import ResumeError
from support import loaders, runs
from support.ranks import ddp, on_ranks
from support.tars import write_shards

quick = settings(derandomize=True, deadline=None, max_examples=25, database=None)


class Numbers:
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return {"x": index}


def numbers(size):
    return readers.arrays(x=np.arange(size))


def labelled(*counts):
    return readers.arrays(label=np.repeat(np.arange(len(counts)), counts))


def order(reader, epoch=0, *, seed=0, shuffle=True, first=0, rows=10**6):
    """The indices of an epoch, with no sample loaded."""
    iterator = Pipeline(reader, batch_size=rows, shuffle=shuffle, seed=seed).iterator("numpy")
    return iterator.schedule.rows_at((epoch, first)).indices


def spread(indices, among):
    counts = np.bincount(indices, minlength=among.stop)[among]
    return counts.max() - counts.min()


def noise(sample, rng):
    return {**sample, "noise": rng.integers(2**62)}


@pytest.mark.parametrize("shuffle", [False, True])
@quick
@given(st.lists(st.tuples(st.integers(1, 40), st.integers(0, 9)), min_size=1, max_size=5), st.integers(1, 300))
def test_a_mix_keeps_its_shares_and_goes_evenly_through_each_reader(shuffle, sources, draws):
    sizes, weights = map(np.array, zip(*sources, strict=True))
    weights[0] += 1
    mix = readers.mix([numbers(size) for size in sizes], weights, num_samples=draws)
    epochs = [order(mix, epoch, shuffle=shuffle) for epoch in range(3)]
    assert [len(epoch) for epoch in epochs] == [draws] * 3
    drawn = np.concatenate(epochs) if shuffle else epochs[0]
    counts = np.bincount(mix.source_of(drawn), minlength=len(sizes))
    assert np.abs(counts - len(drawn) * weights / weights.sum()).max() <= 1.5 and not counts[weights == 0].any()
    for stop in range(1, len(drawn), 7):
        for end, size in zip(np.cumsum(sizes), sizes, strict=True):
            assert spread(drawn[:stop], range(end - size, end)) <= 1


def test_a_mix_without_weights_gives_every_sample_once_in_a_new_order():
    mix = readers.mix([numbers(9000), numbers(7), numbers(333)])
    first, second = order(mix), order(mix, 1)
    assert sorted(first) == sorted(second) == list(range(9340)) and (first == second).mean() < 0.01


def test_the_index_of_a_row_leads_back_to_its_sample_and_its_reader():
    class OwnIndex(Numbers):
        def __getitem__(self, index):
            return {"x": 100 + index, "index": index}

    mix = readers.mix([numbers(5), OwnIndex(2)], [1, 1])
    batch = next(Pipeline(mix, batch_size=8, shuffle=True, last_batch="fill").iterator())
    assert batch["x"][:7].tolist() == [mix[index]["x"] for index in batch["index"][:7].tolist()]
    assert mix.source_of(batch["index"]).tolist() == [*(int(x >= 100) for x in batch["x"][:7]), -1]


@quick
@given(st.lists(st.sampled_from([0, 1e-9, 0.1, 1, 7]), max_size=60), st.integers(1, 500), st.integers(0, 99))
def test_weighted_samples_come_as_often_as_their_weights_say(weights, draws, epoch):
    weights = np.array([*weights, 0.5])
    counts = np.bincount(order(readers.weighted(numbers(len(weights)), weights, num_samples=draws), epoch))
    counts = np.pad(counts, (0, len(weights) - len(counts)))
    assert np.abs(counts - draws * weights / weights.sum()).max() < 2 and not counts[weights == 0].any()


def test_short_weighted_epochs_favour_no_sample():
    weights = torch.tensor([1.0, 3.0] * 50)
    reader = readers.weighted(numbers(100), weights, num_samples=10)
    counts = np.bincount(np.concatenate([order(reader, epoch) for epoch in range(1000)]))
    expected = weights.numpy() * 50
    assert ((counts - expected) ** 2 / expected).sum() < 150  # chi-squared with under 99 degrees of freedom


@quick
@given(st.lists(st.integers(1, 50), min_size=1, max_size=6), st.integers(1, 200), st.integers(0, 2**64 - 1))
def test_balanced_classes_are_even_and_so_are_the_samples_of_each(counts, draws, seed):
    labels = np.repeat(np.arange(len(counts)), counts)
    reader = readers.balanced(labelled(*counts), num_samples=draws)
    epochs = [order(reader, epoch, seed=seed) for epoch in range(3)]
    for drawn in (*epochs, np.concatenate(epochs)):
        assert spread(labels[drawn], range(len(counts))) <= 1
        for end, count in zip(np.cumsum(counts), counts, strict=True):
            assert spread(drawn, range(end - count, end)) <= 1


def test_an_epoch_with_fewer_draws_than_classes_takes_them_from_all_over():
    reader = readers.balanced(Numbers(1000), np.arange(1000), num_samples=200)
    epochs = [order(reader, epoch) for epoch in range(5)]
    assert all(np.bincount(epoch // 200, minlength=5).min() > 20 for epoch in epochs)
    assert sorted(np.concatenate(epochs)) == list(range(1000))


def test_shards_are_balanced_by_the_names_of_their_classes():
    names = ["7", "7", "cat", "cat\n", "cat", "cat", "dog", "7", "cat"]
    reader = readers.balanced(readers.tar(write_shards("s", [2, 0, 7], label=names.__getitem__)))
    assert Counter(names[index].strip() for index in order(reader)) == {"7": 3, "cat": 3, "dog": 3}


def test_readers_dataset_keeps_the_weights():
    assert order(readers.dataset(readers.weighted(numbers(3), [0, 1, 0], num_samples=5))).tolist() == [1] * 5


@pytest.mark.parametrize(
    "use",
    [
        lambda reader: list(DataLoader(reader, batch_size=2)),
        lambda reader: Pipeline(Subset(reader, [0, 1]), batch_size=2),
        lambda reader: readers.dataset(Subset(readers.dataset(reader), [0, 1])),
        lambda reader: readers.mix([ConcatDataset([numbers(1), Subset(reader, [0])])]),
    ],
)
def test_what_ignores_the_weights_warns(use, recwarn):
    use(mixed(None))
    assert not recwarn
    for reader in (mixed(), readers.balanced(labelled(3, 1)), readers.mix([mixed()])):
        with pytest.warns(UserWarning, match="ignores its weights"):
            use(reader)


def test_labels_come_from_folders_shards_mixes_or_a_list(photos):
    for path in sorted(photos.glob("a/*"))[1:]:
        path.unlink()
    files, shards = readers.file(photos), readers.tar(write_shards("s", [9, 9], label=lambda n: 7 * (n > 1)))
    for reader, each in [(files, 3), (shards, 9), (readers.mix([files, shards]), 27 / 4)]:
        counts = Counter(reader[index]["label"] for index in order(readers.balanced(reader)))
        assert all(abs(count - each) < 1 for count in counts.values())
    assert readers.balanced(files).classes == ["a", "b", "c"]
    assert Counter(order(readers.balanced(Numbers(4), ["dog", "dog", "cat", "dog"])).tolist())[2] == 2


def sampled_readers():
    shards = readers.tar(write_shards("s", [5, 0, 9, 4, 7], label=lambda n: int(n % 5 == 0)), shards_at_once=2)
    return {
        "mix": readers.mix([numbers(20), numbers(3), numbers(9)], [3, 1, 0.5]),
        "weighted": readers.weighted(numbers(20), np.arange(20), num_samples=31),
        "balanced": readers.balanced(labelled(17, 3, 1)),
        "shards": shards,
        "balanced shards": readers.balanced(shards),
        "nested": readers.mix([readers.balanced(shards), readers.mix([shards, shards], [1, 2])], [2, 1]),
    }


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mix", [3, 26, 4, 10, 19, 1, 22, 20, 11, 16, 8, 21, 18, 17]),
        ("weighted", [2, 18, 5, 15, 13, 10, 19, 13, 16, 10, 11, 16, 17, 17]),
        ("balanced", [20, 18, 17, 19, 10, 20, 17, 20, 18, 6, 16, 20, 13, 0]),
        ("shards", [16, 17, 14, 15, 3, 4, 1, 0, 2, 10, 21, 8, 20, 13]),
        ("balanced shards", [15, 16, 17, 15, 15, 1, 2, 0, 3, 0, 0, 11, 20, 10]),
        ("nested", [35, 65, 16, 17, 1, 0, 61, 60, 3, 0, 2, 68, 15, 15]),
    ],
)
def test_the_orders_that_checkpoints_rely_on_never_change(name, expected):
    assert order(sampled_readers()[name], 3, seed=7)[:14].tolist() == expected


def test_the_orders_of_large_data_never_change_and_do_not_depend_on_where_reading_starts():
    mix = readers.mix([Numbers(75_000_000), Numbers(24_000_000), Numbers(1_000_000)], [0.6, 0.3, 0.1])
    assert order(mix, 2, seed=7, first=90_000_000, rows=4).tolist() == [77377404, 94590013, 88982297, 99265580]
    weights = np.arange(20_000) % 7
    large = [readers.weighted(Numbers(20_000), weights), readers.balanced(Numbers(20_000), weights)]
    assert [order(reader, 2, seed=7, first=19_000, rows=3).tolist() for reader in large] == [
        [6551, 3039, 2931],
        [9615, 7095, 6723],
    ]
    nested = readers.mix([readers.mix(large, [1, 2]), Numbers(5)], [9, 1])
    assert order(pickle.loads(pickle.dumps(nested)), 1, first=16_001).tolist() == order(nested, 1)[16_001:].tolist()


def test_the_order_follows_the_seed_and_the_epoch_only_when_shuffled():
    for reader in sampled_readers().values():
        cases = [(0, 0), (0, 1), (1, 0)]
        assert len({tuple(order(reader, epoch, seed=seed)) for seed, epoch in cases}) == 3
        assert len({tuple(order(reader, epoch, seed=seed, shuffle=False)) for seed, epoch in cases}) == 1


def test_any_position_resumes_on_any_shards_and_batch_size():
    def rows(pipeline, shards, state):
        iterators = [pipeline.iterator("numpy", shard, shards, filler=True) for shard in range(shards)]
        for iterator in iterators:
            iterator.load_state_dict(json.loads(json.dumps(state)))
        batches = [batch for step in zip(*iterators, strict=True) for batch in step]
        pairs = [pair for batch in batches for pair in zip(batch["index"], batch["noise"], strict=True)]
        return [pair for pair in pairs if pair[0] >= 0]

    every = sampled_readers()

    @quick
    @given(st.sampled_from(list(every)), st.integers(0, 20), st.integers(1, 3), st.integers(1, 7), st.booleans())
    def check(name, consumed, shards, batch_size, shuffle):
        pipeline = Pipeline(every[name], [noise], batch_size=5, shuffle=shuffle, num_threads=0)
        iterator = pipeline.iterator("numpy")
        iterator.seek(2)
        whole = rows(pipeline, 1, iterator.state_dict())
        assert len({number for _, number in whole}) == len(whole)  # Each draw has its own augmentation.
        iterator.seek(2, consumed)
        copy = pipeline.replace(reader=pickle.loads(pickle.dumps(every[name])), batch_size=batch_size)
        assert rows(copy, shards, iterator.state_dict()) == whole[consumed:]

    check()


def test_the_built_in_ops_treat_each_draw_of_a_sample_differently(texture):
    reader = readers.weighted(readers.arrays(image=texture(64, 64)[None]), [1], num_samples=6)
    batch = next(Pipeline(reader, [ops.RandomCrop(8)], batch_size=6).iterator("numpy"))
    assert len({image.tobytes() for image in batch["image"]}) == 6


def mixed(weights=(3, 1), second=10, **options):
    return readers.mix([numbers(10), numbers(second)], weights, **options)


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (mixed(), mixed([1, 1]), "ratio of weights was '0.75 : 0.25' and is now '0.5 : 0.5'"),
        (mixed(), mixed(num_samples=30), "num_samples was 20 and is now 30"),
        (mixed(), mixed(second=11), r"in readers\[1\], it had 10 samples and now has 11"),
        (mixed(), readers.mix([numbers(20)]), "read as a mix of 2 readers and is now read as a mix of 1"),
        (labelled(3, 1), readers.balanced(labelled(3, 1)), "read without weights and is now read with balanced"),
        (readers.balanced(numbers(3), [0, 0, 1]), readers.balanced(numbers(3), [0, 1, 1]), "labels that it is bal"),
        (readers.weighted(numbers(2), [1, 2]), readers.weighted(numbers(2), [2, 1]), "weights of its samples"),
        (
            readers.mix([numbers(1), readers.mix([mixed()])]),
            readers.mix([numbers(1), readers.mix([mixed([1, 4])])]),
            r"in readers\[1\], in readers\[0\], its ratio of weights",
        ),
    ],
)
def test_a_change_at_a_resume_is_named(before, after, message):
    state = Pipeline(before, batch_size=2).iterator().state_dict()
    with pytest.raises(ResumeError, match=message):
        Pipeline(after, batch_size=2).iterator().load_state_dict(state)


def test_the_same_shares_written_another_way_resume():
    assert mixed([7, 3]).fingerprint() == mixed([0.7, 0.3]).fingerprint()
    assert order(mixed([7, 3]), 5).tolist() == order(mixed([0.7, 0.3]), 5).tolist()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: readers.mix(numbers(3)), "not a list of readers"),
        (lambda: readers.mix([]), "not a list of readers"),
        (lambda: readers.mix([numbers(3), "photos"]), r"readers\[1\]='photos' is a path"),
        (lambda: readers.mix([numbers(3), []]), r"readers\[1\], a list, has no samples"),
        (lambda: mixed([1]), r"shape \(1,\). Pass 2 finite numbers"),
        (lambda: mixed([1, -1]), r"weights\[1\] is -1"),
        (lambda: mixed([0, 0]), "Every one of the weights is 0"),
        (lambda: mixed(["a", "b"]), "not a list of numbers"),
        (lambda: mixed(num_samples=0), "num_samples=0"),
        (lambda: readers.weighted(numbers(2), [1, np.nan]), r"weights\[1\] is nan"),
        (lambda: readers.balanced(Numbers(3)), r"Numbers does not list a field 'label'.*labels=\["),
        (lambda: readers.balanced(numbers(3), [0, 1]), r"shape is \(2,\)"),
        (lambda: readers.balanced(numbers(2), [0.5, 1]), "fractions"),
        (lambda: readers.weighted(mixed(), np.ones(20)), "which these weights would replace"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_mix_of_folders_with_other_classes_warns(photos):
    first = readers.file(photos)
    assert readers.mix([first, first]).classes == ["a", "b", "c"]
    (photos / "a").rename(photos / "z")
    with pytest.warns(UserWarning, match="one label may stand for two classes"):
        assert readers.mix([first, readers.file(photos)]).classes == []


def test_a_mix_of_box_formats_warns(photos, tmp_path):
    image = {"id": 1, "file_name": str(min(photos.glob("a/*")).relative_to(photos)), "width": 8, "height": 8}
    box = {"id": 1, "image_id": 1, "category_id": 1, "bbox": [1, 1, 2, 2]}
    path = tmp_path / "boxes.json"
    path.write_text(json.dumps({"images": [image], "annotations": [box], "categories": [{"id": 1, "name": "a"}]}))
    sizes, corners = (readers.coco(photos, path, box_format=name) for name in ("xywh", "xyxy"))
    with pytest.warns(UserWarning, match="boxes as xywh and xyxy"):
        readers.mix([sizes, readers.weighted(corners, [1])])


def test_a_seeded_data_set_treats_each_draw_of_a_sample_differently():
    class Noisy(Numbers):
        def __getitem__(self, index):
            return {"x": torch.rand(())}

    seeded = readers.dataset(Noisy(1), seeded=True)
    outside = readers.dataset(readers.weighted(Noisy(1), [1], num_samples=6), seeded=True)
    for reader in (readers.weighted(seeded, [1], num_samples=6), readers.mix([seeded], num_samples=6), outside):
        pipeline = Pipeline(reader, batch_size=6, num_workers=0)
        first, again = (next(pipeline.iterator("numpy"))["x"].tolist() for _ in range(2))
        assert first == again and len(set(first)) == 6


def test_the_trainer_warns_of_weights_deep_inside_a_data_loader():
    rows = [{"x": loaders.X[index], "y": loaders.Y[index], "index": index} for index in range(4)]
    weighted = readers.weighted(rows, [1, 2, 3, 4])
    module = runs.Recorder(lambda: DataLoader(ConcatDataset([readers.dataset(weighted)]), batch_size=2))
    with pytest.warns(UserWarning, match="inside a DataLoader, which ignores its weights"):
        Trainer(max_steps=1, **runs.BARE).fit(module)


def training_mix(batch_size=4, shuffle=True):
    arrays = readers.arrays(x=loaders.X[:9], y=loaders.Y[:9])
    mix = readers.mix([readers.balanced(arrays, "y"), arrays], [3, 1], num_samples=14)
    return runs.Recorder(lambda: Pipeline(mix, [loaders.jitter], batch_size=batch_size, shuffle=shuffle))


def test_training_on_a_mix_resumes_exactly(tmp_path):
    unbroken = runs.assert_resumes_from_everywhere(training_mix, tmp_path)
    assert len(runs.samples(unbroken.trace)) == 14


@pytest.mark.parametrize(("weights", "shuffle", "warned"), [([1, 1], False, 1), (None, False, 0), ([1, 1], True, 0)])
def test_training_without_a_shuffle_warns_if_it_never_reaches_some_samples(weights, shuffle, warned, recwarn):
    mix = readers.mix([loaders.pipeline(size).reader for size in (9, 2)], weights)
    Trainer(max_steps=1, **runs.BARE).fit(runs.Recorder(lambda: Pipeline(mix, batch_size=4, shuffle=shuffle)))
    assert sum("never trained on" in str(warning.message) for warning in recwarn) == warned


@pytest.mark.slow
def test_training_on_a_mix_resumes_on_two_ranks(tmp_path):
    unbroken = runs.run(training_mix, tmp_path / "one")
    path, done = unbroken.saves[0]

    def work():
        return runs.run(lambda: training_mix(2), tmp_path / "two", resume=path, most=0, **ddp(2)).trace

    def rows(trace):
        return [list(zip(*entry[5:7], strict=True)) for entry in trace if entry[0] == "train"]

    first, second = map(rows, on_ranks(2, work))
    assert [left + right for left, right in zip(first, second, strict=True)] == rows(unbroken.trace[done:])
