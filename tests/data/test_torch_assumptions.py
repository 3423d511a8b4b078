"""What the sources assume about torch's and torchdata's loaders, where a change upstream would raise no error."""

import multiprocessing

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler

from restrike.data.sources import torch_compat


class Five(IterableDataset):
    def __iter__(self):
        return iter(range(5))


@pytest.fixture
def stateful_loader():
    return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader


@pytest.fixture(params=["torch", "torchdata"])
def loader_class(request):
    return DataLoader if request.param == "torch" else request.getfixturevalue("stateful_loader")


def test_persistent_workers_belong_to_the_live_iterator_and_can_be_stopped(loader_class):
    others = set(multiprocessing.active_children())
    loader = loader_class(range(4), num_workers=1, persistent_workers=True)
    iterator = iter(loader)
    assert vars(loader)[torch_compat.LIVE_ITERATOR] is iterator
    (worker,) = set(multiprocessing.active_children()) - others
    torch_compat.stop_workers(loader)
    assert not worker.is_alive()


@pytest.mark.parametrize(("batch_size", "indices"), [(2, [[3, 1], [0]]), (None, [3, 1, 0])])
def test_a_copy_takes_its_indices_from_what_it_is_given(loader_class, batch_size, indices):
    loader = loader_class(range(4), batch_size, collate_fn=lambda batch: batch)
    assert list(torch_compat.with_batches(loader, indices)) == indices


def test_a_short_last_batch_exhausts_an_iterable_data_set():
    iterator = iter(DataLoader(Five(), 2))
    assert [torch_compat.is_dataset_exhausted(iterator) for _ in iterator] == [False, False, True]


def test_torchdatas_loader_and_samplers_are_recognised(stateful_loader):
    loader = stateful_loader(range(4), 2, shuffle=True)
    assert torch_compat.is_torchdata(loader) and torch_compat.iterates_as_torch_does(loader)
    assert torch_compat.is_stock(loader.batch_sampler, BatchSampler)
    assert torch_compat.is_stock(loader.batch_sampler.sampler, RandomSampler)


def test_torchdata_forgets_a_loaded_state_and_an_iterator_made_for_its_state(stateful_loader):
    saved, loaded, asked = (stateful_loader(range(4), 2) for _ in range(3))
    next(iter(saved))
    loaded.load_state_dict(saved.state_dict())
    asked.state_dict()
    for loader in (loaded, asked):
        copy = torch_compat.with_batches(loader, loader.batch_sampler)
        torch_compat.drop_loaded_state(copy)
        assert torch.cat(list(copy)).tolist() == [0, 1, 2, 3]
