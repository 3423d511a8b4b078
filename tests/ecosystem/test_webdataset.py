"""WebDataset's pipelines resume exactly if their shuffles have seeds, and say so if they do not."""

import random
from dataclasses import replace

import pytest
from torch.utils.data import DataLoader

from support.streams import FAST_FORWARD, Case, assert_streams_resume

wds = pytest.importorskip("webdataset")

WORKERS, PERSISTENT = {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}


@pytest.fixture
def shards(tmp_path):
    paths = [str(tmp_path / f"{number}.tar") for number in range(4)]
    for number, path in enumerate(paths):
        with open(path, "wb") as file, wds.TarWriter(file) as writer:
            for index in range(5 * number, 5 * number + 5):
                writer.write({"__key__": str(index), "cls": index})
    return paths


def number_of(sample):
    return int(sample["cls"])


def samples(*before, after=()):
    return wds.DataPipeline(*before, wds.tarfile_to_samples(), *after, wds.map(number_of))


def detshuffled(shards):
    before = wds.SimpleShardList(shards), wds.detshuffle(4, seed=1), wds.split_by_worker
    return samples(*before, after=[wds.detshuffle(6, 4, seed=2)])


def fluent(shards):
    return wds.WebDataset(shards, shardshuffle=4, detshuffle=True, seed=1).shuffle(6, seed=2).map(number_of)


def own_generator(shards):
    return wds.WebDataset(shards, shardshuffle=False).shuffle(6, rng=random.Random(2)).map(number_of)


def resampled(shards):
    return samples(wds.ResampledShards(shards, deterministic=True), after=[wds.detshuffle(6, 4)]).with_epoch(10)


def unseeded(shards):
    return wds.WebDataset(shards, shardshuffle=False).shuffle(20).map(number_of)


def case(pipeline, flags=None, **options):
    return Case(lambda shards: DataLoader(pipeline(shards), 4, **options), FAST_FORWARD, flags or {})


def web_loader(**options):
    def make(shards):
        loader = wds.WebLoader(detshuffled(shards), batch_size=None, **options)
        return loader.compose(wds.detshuffle(5, 3, seed=3)).batched(4, collation_fn=list)

    return Case(make, FAST_FORWARD)


QUICK = {"detshuffle": case(detshuffled), "WebLoader, persistent workers": web_loader(**PERSISTENT)}
OTHERS = {
    "workers": case(detshuffled, **WORKERS),
    "persistent workers": case(detshuffled, **PERSISTENT),
    "persistent workers, limited": case(detshuffled, {"limit_train_batches": 3}, **PERSISTENT),
    "fluent": case(fluent),
    "own generator": case(own_generator),
    "own generator, persistent workers": case(own_generator, **PERSISTENT),
    "resampled": case(resampled),
    "resampled, persistent workers": case(resampled, **PERSISTENT),
    "WebLoader": web_loader(),
    "WebLoader, workers": web_loader(**WORKERS),
    "no seed": replace(case(unseeded), says=(FAST_FORWARD, "gave other batches"), like_stock=False, exact=False),
}


@pytest.mark.parametrize("cases", [QUICK, pytest.param(OTHERS, marks=pytest.mark.slow)], ids=["common", "others"])
def test_streams(cases, shards, tmp_path):
    assert_streams_resume(cases, shards, tmp_path / "runs")
