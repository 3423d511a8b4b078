"""litdata's streams resume exactly, in its own loader and in torch's."""

import random

import pytest
from torch.utils.data import DataLoader

from support.streams import FAST_FORWARD, Case, across_layouts, assert_streams_resume

litdata = pytest.importorskip("litdata")
pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]  # litdata takes seconds to start each pass

WORKERS, PERSISTENT = {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}
LIMITED = {"limit_train_batches": 3}


@pytest.fixture
def data(tmp_path):
    for name, numbers in (("a", range(18)), ("b", range(50, 58))):
        cache = litdata.streaming.Cache(str(tmp_path / name), chunk_size=4)
        for index, number in enumerate(numbers):
            cache[index] = number
        cache.done()
        cache.merge()
    return tmp_path


def single(data, name="a"):
    return litdata.StreamingDataset(str(data / name), shuffle=True)


def combined(data):
    return litdata.CombinedStreamingDataset([single(data), single(data, "b")], seed=1)


def weighted(data):
    return litdata.CombinedStreamingDataset([single(data), single(data, "b")], 1, [0.7, 0.3], iterate_over_all=False)


def cycling(data):
    parts = [single(data), single(data, "b")]
    return litdata.ParallelStreamingDataset(parts, length=16, transform=lambda pair: 100 * pair[0] + pair[1])


def jitter(numbers):
    return [number + random.random() for number in numbers]


def case(dataset, says=FAST_FORWARD, flags=None, loader=None, batch_size=4, **options):
    loader = loader or litdata.StreamingDataLoader
    return Case(lambda data: loader(dataset(data), batch_size=batch_size, **options), says, flags or {})


OWN_LOADER = {
    "single": case(single, None),
    "single, limited": case(single, None, LIMITED),
    "single, replayed": case(single, None, {"resume_data": "replay"}),
    "workers": case(single, None, **WORKERS),
    "workers that draw": case(single, collate_fn=jitter, **WORKERS),
    "threads": case(single, backend="thread", **WORKERS),
    "persistent workers, limited": case(single, flags=LIMITED, **PERSISTENT),
    "combined": case(combined),
    "combined, limited": case(combined, flags=LIMITED),
    "combined, workers": case(combined, **WORKERS),
    "weighted": case(weighted),
    "cycling": case(cycling),
}
TORCH_LOADER = {
    "single": case(single, loader=DataLoader),
    "limited": case(single, flags=LIMITED, loader=DataLoader),
    "workers": case(single, loader=DataLoader, **WORKERS),
    "combined": case(combined, loader=DataLoader),
}


@pytest.mark.parametrize("cases", [OWN_LOADER, TORCH_LOADER], ids=["StreamingDataLoader", "DataLoader"])
def test_streams(cases, data, tmp_path):
    assert_streams_resume(cases, data, tmp_path / "runs")


def test_two_ranks(data, tmp_path):
    cases = {"single": case(single, None, batch_size=2), "combined": case(combined, batch_size=2)}
    assert_streams_resume(cases, data, tmp_path / "runs", ranks=2)


@pytest.mark.parametrize("workers", [0, 1])
def test_another_number_of_ranks(workers, data, tmp_path):
    def make(rows):
        dataset = litdata.StreamingDataset(str(data / "a"), shuffle=True, drop_last=True)
        return litdata.StreamingDataLoader(dataset, batch_size=rows, num_workers=workers)

    unbroken, _ = across_layouts(make, tmp_path / "unbroken", [(2, 1, None)])
    epochs, said = across_layouts(make, tmp_path / "resumed", [(2, 1, 1), (1, 2, 1), (1, 2, 1), (2, 1, None)])
    assert (epochs, said) == (unbroken, [])
    with pytest.raises(AssertionError, match=r"ResumeError.*would go back from sample 2.*Keep the global batch at 2"):
        across_layouts(make, tmp_path / "refused", [(1, 2, 0), (1, 3, None)])
