"""Hugging Face `datasets` streams resume exactly, in the saved epoch and in all later ones."""

import os
import random
from dataclasses import replace

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from support.streams import FAST_FORWARD, Case, across_layouts, assert_streams_resume, torch_rank

datasets = pytest.importorskip("datasets")
StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

WORKERS, PERSISTENT = {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}


def plain(first=0, size=22):
    return datasets.Dataset.from_dict({"id": list(range(first, first + size))}).to_iterable_dataset(4)


def shuffled():
    return plain().shuffle(seed=1, buffer_size=6, max_buffer_input_shards=2)


def interleaved():
    return datasets.interleave_datasets([plain(size=12), plain(100, 12).shuffle(2, buffer_size=4)], [0.5, 0.5], seed=3)


def alternating():
    return datasets.interleave_datasets([plain(size=10), plain(100, 10)])


def filtered():
    return plain(size=40).skip(3).filter(lambda row: row["id"] % 3).take(21)


def exhausting():
    return datasets.interleave_datasets([plain(size=4), plain(100, 10)], stopping_strategy="all_exhausted")


def packed():
    """Rows of three, out of documents of one to three tokens."""

    def pack(documents):
        tokens = [token for number in documents["id"] for token in [number] * (1 + number % 3)]
        return {"id": [tokens[begin : begin + 3] for begin in range(0, len(tokens) - 2, 3)]}

    return plain(size=28).map(pack, batched=True, batch_size=5).with_format("torch")


def noisy():
    return plain().map(lambda row: {"id": row["id"] + random.random()})


def generated():
    def rows():
        yield from ({"id": number} for number in random.sample(range(22), 22))

    return datasets.IterableDataset.from_generator(rows)


class Packer:
    """Keeps the tokens that fill no row for its next call."""

    def __init__(self):
        self.rest = []

    def __call__(self, documents):
        self.rest.extend(token for number in documents["id"] for token in [number] * (1 + number % 3))
        return {"id": [self.rest.pop(0) + 100 * self.rest.pop(0) for _ in range(len(self.rest) // 2)]}


def packed_with_rest():
    return plain(size=23).map(Packer(), batched=True, batch_size=5)


class Packing(IterableDataset):
    def __init__(self):
        self.stream = shuffled()

    def set_epoch(self, epoch):
        self.stream.set_epoch(epoch)

    def __iter__(self):
        tokens = []
        for row in self.stream:
            tokens += [row["id"]] * (1 + row["id"] % 3)
            while len(tokens) >= 2:
                yield {"id": torch.tensor(tokens[:2])}
                del tokens[:2]


class PackingWithState(Packing):
    """Its state forgets the tokens that wait for a row."""

    def state_dict(self):
        return self.stream.state_dict()

    def load_state_dict(self, state):
        self.stream.load_state_dict(state)


class Masking:
    rng = None

    def __call__(self, rows):
        self.rng = self.rng or random.Random(1)
        return [row["id"] + self.rng.random() for row in rows]


def set_epoch(loader, epoch):
    loader.dataset.set_epoch(epoch)


def case(stream, says=FAST_FORWARD, loader=DataLoader, epochs=set_epoch, flags=None, **options):
    return Case(lambda _: loader(stream(), 4, **options), says, flags or {}, epochs, like_stock=stream is not noisy)


QUICK = {
    "plain": case(plain, None, epochs=None),
    "shuffled": case(shuffled),
    "shuffled, persistent workers": case(shuffled, **PERSISTENT),
    "in a packing data set": case(Packing),
}
OTHERS = {
    "plain, set_epoch": case(plain, None),
    "plain, limited": case(plain, None, epochs=None, flags={"limit_train_batches": 4}),
    "plain, replayed": case(plain, None, flags={"resume_data": "replay"}),
    "random transform": case(noisy),
    "generator that shuffles, limited": case(generated, flags={"limit_train_batches": 4}),
    "packer with a rest, limited": case(packed_with_rest, flags={"limit_train_batches": 4}),
    "shuffled, no set_epoch": case(shuffled, epochs=None),
    "shuffled, limited": case(shuffled, flags={"limit_train_batches": 4}),
    "shuffled, workers": case(shuffled, **WORKERS),
    "shuffled, quick": replace(case(shuffled, ("not exactly", "ran out"), flags={"resume_data": "quick"}), exact=False),
    "interleaved": case(interleaved),
    "interleaved, workers": case(interleaved, **WORKERS),
    "alternating": case(alternating, None),
    "all exhausted": case(exhausting, None),
    "filtered": case(filtered, None),
    "packed": case(packed, None),
    "packed, workers": case(packed, **WORKERS),
    "in a packing data set, workers": case(Packing, **WORKERS),
    "in a packing data set with a state": case(PackingWithState),
}
TORCHDATA = {
    "plain": case(plain, None, StatefulDataLoader, epochs=None),
    "random transform, workers": case(noisy, loader=StatefulDataLoader, **WORKERS),
    "collator that makes a generator": case(plain, loader=StatefulDataLoader, collate_fn=Masking(), **WORKERS),
    "shuffled": case(shuffled, loader=StatefulDataLoader),
    "shuffled, workers": case(shuffled, loader=StatefulDataLoader, **WORKERS),
    "shuffled, persistent workers": case(shuffled, loader=StatefulDataLoader, **PERSISTENT),
    "interleaved": case(interleaved, loader=StatefulDataLoader, epochs=None),
    "interleaved, workers": case(interleaved, loader=StatefulDataLoader, **WORKERS),
    "packed": case(packed, None, StatefulDataLoader),
    "packed, workers": case(packed, None, StatefulDataLoader, epochs=None, **WORKERS),
    "in a packing data set": case(Packing, loader=StatefulDataLoader),
}


def test_common_streams(tmp_path):
    assert_streams_resume(QUICK, None, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("cases", [OTHERS, TORCHDATA], ids=["DataLoader", "StatefulDataLoader"])
def test_other_streams(cases, tmp_path):
    assert_streams_resume(cases, None, tmp_path)


@pytest.mark.slow
def test_two_ranks(tmp_path):
    def split(stream):
        from datasets.distributed import split_dataset_by_node

        return lambda: split_dataset_by_node(stream(), torch.distributed.get_rank(), 2)

    cases = {
        "plain": case(split(lambda: plain(size=30)), None),
        "shuffled": case(split(shuffled)),
    }
    assert_streams_resume(cases, None, tmp_path, ranks=2)


@pytest.mark.slow
def test_another_number_of_ranks_needs_the_end_of_an_epoch(tmp_path):
    def make(rows):
        from datasets.distributed import split_dataset_by_node

        ranks = int(os.environ["WORLD_SIZE"])
        return DataLoader(split_dataset_by_node(plain(size=24), torch_rank(), ranks), rows)

    epochs, said = across_layouts(make, tmp_path, [(2, 3, 4), (1, 6, None)])
    assert [sorted(index for step in steps for index in step) for steps in epochs] == [list(range(24))] * 2
    assert not said
    with pytest.raises(AssertionError, match=r"ResumeError.*split_dataset_by_node gave to one rank.*end of an epoch"):
        across_layouts(make, tmp_path / "refused", [(2, 3, 1), (1, 6, None)])
