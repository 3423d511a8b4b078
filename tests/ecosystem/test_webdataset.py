"""WebDataset's pipelines resume exactly if their shuffles have seeds, and say so if they do not."""

import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from restrike import LightningModule, ResumeWarning, Trainer
from support.runs import QUIET, Saver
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
    before = wds.SimpleShardList(shards), wds.detshuffle(4, seed=1), wds.split_by_node, wds.split_by_worker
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
    "persistent workers, limited": case(detshuffled, {"limit_train_batches": 3}, **PERSISTENT),
    "fluent": case(fluent),
    "own generator, persistent workers": case(own_generator, **PERSISTENT),
    "resampled": case(resampled),
    "resampled, persistent workers": case(resampled, **PERSISTENT),
    "WebLoader, workers": web_loader(**WORKERS),
    "no seed": replace(case(unseeded), says=(FAST_FORWARD, "gave other batches"), like_stock=False, exact=False),
}


@pytest.mark.parametrize("cases", [QUICK, pytest.param(OTHERS, marks=pytest.mark.slow)], ids=["common", "others"])
def test_streams(cases, shards, tmp_path):
    assert_streams_resume(cases, shards, tmp_path / "runs")


@pytest.mark.slow
def test_two_ranks(shards, tmp_path):
    assert_streams_resume({"detshuffle": case(detshuffled)}, shards, tmp_path / "runs", ranks=2)


class Old(LightningModule):
    """The module and the data of the two files that 0.1.2 saved. An epoch has four batches."""

    def __init__(self, shards):
        super().__init__()
        self.n, self.shards, self.trace = torch.nn.Linear(1, 1), shards, []

    def train_dataloader(self):
        pipeline = samples(wds.SimpleShardList(self.shards), after=[wds.slice(16), wds.detshuffle(6, 4, seed=2)])
        return DataLoader(pipeline, 4)

    def training_step(self, batch, batch_idx):
        self.trace.append(batch.tolist())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_files_that_hold_no_count_of_epochs(shards, tmp_path):
    def resumed(path, says, hooks=()):
        module, saver = Old(shards), Saver(tmp_path, hooks, most=1)
        with pytest.warns(ResumeWarning, match=says):
            Trainer(max_epochs=3, logger=False, callbacks=[saver], **QUIET).fit(module, ckpt_path=path)
        return module.trace

    loader = Old(shards).train_dataloader()
    whole = [batch.tolist() for _ in range(3) for batch in loader]
    first, second = (Path(__file__).with_name(f"detshuffle_step_{step}_0.1.2.ckpt") for step in (2, 6))
    assert resumed(first, FAST_FORWARD, ["on_train_batch_end"]) == whole[2:]
    assert resumed(tmp_path / "0.ckpt", FAST_FORWARD) == whole[3:]
    assert resumed(second, "goes back to the first epoch's order") == whole[2:8]
