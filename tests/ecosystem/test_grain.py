"""Grain's data sets, loaders and iterators resume exactly, from their iterator's state."""

import pytest
import torch

from support.streams import FAST_FORWARD, Case, across_layouts, assert_streams_resume

grain = pytest.importorskip("grain")
pytestmark = pytest.mark.slow

LIMITED = {"limit_train_batches": 4}


def jitter(number, rng):
    return number + rng.random()


def shuffled():
    return grain.MapDataset.range(18).seed(1).shuffle().random_map(jitter)


def windowed(_):
    numbers = shuffled().to_iter_dataset(grain.ReadOptions(2, 4)).filter(lambda number: int(number) % 7)
    return grain.experimental.WindowShuffleIterDataset(numbers, window_size=5, seed=2).batch(4)


def endless(_):
    return shuffled().repeat().to_iter_dataset(grain.ReadOptions(2, 4)).batch(4)


class Numbers:
    """Its `repr` holds an address, so Grain refuses the state of a loader over another instance."""

    def __len__(self):
        return 18

    def __getitem__(self, index):
        return int(index)


def loader(source):
    sampler = grain.samplers.IndexSampler(18, shuffle=True, num_epochs=1, seed=1)
    return grain.DataLoader(data_source=source, sampler=sampler, operations=[grain.transforms.Batch(4)])


CASES = {
    "MapDataset": Case(lambda _: shuffled().batch(4)),
    "IterDataset": Case(windowed),
    "IterDataset, replayed": Case(windowed, flags={"resume_data": "replay"}),
    "endless": Case(endless, flags=LIMITED),
    "iterator": Case(lambda data: iter(endless(data)), flags=LIMITED),
    "iterator, replayed": Case(lambda data: iter(endless(data)), flags={**LIMITED, "resume_data": "replay"}),
    "DataLoader": Case(lambda _: loader(list(range(18)))),
    "DataLoader that refuses its state": Case(lambda _: loader(Numbers()), FAST_FORWARD),
}


def test_streams(tmp_path):
    assert_streams_resume(CASES, None, tmp_path)


def test_two_ranks(tmp_path):
    case = Case(lambda _: shuffled()[torch.distributed.get_rank() :: 2].to_iter_dataset().batch(2))
    assert_streams_resume({"sliced by rank": case}, None, tmp_path, ranks=2)


def test_only_an_elastic_iterator_takes_another_number_of_ranks(tmp_path):
    def place():
        is_connected = torch.distributed.is_initialized()
        return (torch.distributed.get_rank(), torch.distributed.get_world_size()) if is_connected else (0, 1)

    def elastic(rows):
        shards = grain.sharding.ShardOptions(*place())
        return grain.experimental.ElasticIterator(grain.MapDataset.range(99), rows * shards.shard_count, shards)

    def sliced(rows):
        return shuffled()[place()[0] :: place()[1]].to_iter_dataset().batch(rows)

    # The second stop is at the end of the first epoch.
    epochs, said = across_layouts(elastic, tmp_path, [(2, 2, 1), (1, 3, 2), (2, 3, None)], **LIMITED)
    assert [index for steps in epochs for step in steps for index in step] == list(range(8 + 6 + 24)) and not said
    with pytest.raises(AssertionError, match=r"ResumeError.*one rank's part.*ElasticIterator"):
        across_layouts(sliced, tmp_path / "refused", [(2, 2, 1), (1, 4, None)])
