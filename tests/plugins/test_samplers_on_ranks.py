"""Samplers in real processes: from several ranks to one and back, and the files of 0.1.3."""

import json
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from restrike import LightningModule, ResumeError, seed_everything
from support import loaders, samplers, sweeps
from support.ranks import on_ranks
from support.runs import run

OLD = Path(__file__).parent / "samplers_0.1.3"


class Noting(LightningModule):
    def __init__(self, make):
        super().__init__()
        self.make, self.net, self.trace = make, torch.nn.Linear(4, 2), []

    def train_dataloader(self):
        return self.make(self.global_rank, self.trainer.world_size)

    def training_step(self, batch, batch_idx):
        self.trace.append([self.current_epoch, batch["index"].tolist() if self.trainer.strategy.share else []])
        return torch.nn.functional.cross_entropy(self.net(batch["x"]), batch["y"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.2, momentum=0.9)


def fit(make, folder, ranks, **flags):
    flags = {"devices": ranks, "strategy": "ddp", "logger": False, "most": 2, **flags}
    return run(lambda: Noting(make), folder, hooks=["on_train_batch_end"], **flags)


def stretch(names, folder, ranks, resume=None, **options):
    """For each loader, at a global batch of 6: the epoch and the samples of each step, and the final weights."""

    def work():
        outcomes = {}
        for name in names:

            def make(rank, count, name=name):
                return samplers.loader(name, 6 // count, rank, count, **options)

            done = fit(make, folder / name, ranks, resume=resume and resume / name / "1.ckpt")
            assert not done.warnings
            outcomes[name] = done.trace, done.ending[3]
        return outcomes

    by_rank, whole = on_ranks(ranks, work), {}
    for name in names:
        steps = zip(*(outcomes[name][0] for outcomes in by_rank), strict=True)
        samples = [(step[0][0], sorted(index for _, rows in step for index in rows)) for step in steps]
        whole[name] = samples, by_rank[0][name][1]
    return whole


@pytest.mark.parametrize(
    ("counts", "workers"), [((2, 1, 2), 0), sweeps.slow((1, 3, 2), 0), sweeps.slow((3, 2, 1), 1)], ids=str
)
def test_every_step_has_the_unbroken_runs_samples_and_gradient(counts, workers, tmp_path):
    names = ["shuffled", "weighted", "yielding", "distributed"]
    unbroken = stretch(names, tmp_path / "0", counts[0], num_workers=workers)
    for number, count in enumerate(counts[1:], 1):
        resumed = stretch(names, tmp_path / str(number), count, tmp_path / str(number - 1), num_workers=workers)
        for name in names[:-1]:
            assert resumed[name][0] == unbroken[name][0][2 * number :], name
            torch.testing.assert_close(resumed[name][1], unbroken[name][1], rtol=1e-5, atol=1e-6)
        steps = unbroken["distributed"][0][: 2 * number] + resumed["distributed"][0]
        assert sorted(index for epoch, rows in steps if epoch == 0 for index in rows) == list(range(samplers.SIZE))


@pytest.mark.slow
def test_all_ranks_hear_that_one_of_them_has_another_order(tmp_path):
    def make(rank, _):
        return DataLoader(loaders.Fixed(), 2, sampler=[(index + rank) % 18 for index in range(18)])

    def work():
        with pytest.raises(ResumeError, match=r"gives another order.*the rank.*resume_data=False"):
            fit(make, tmp_path, 2, resume=tmp_path / "1.ckpt", most=0)

    fit(make, tmp_path, 1, strategy="auto")
    on_ranks(2, work)


def old_run(name, folder, ranks, **flags):
    """The files in `OLD` are this function's second save under 0.1.3, and its traces from there on."""
    return fit(lambda *place: samplers.loader(name, 2, *place), folder, ranks, **flags).trace


@pytest.mark.parametrize(("name", "ranks"), [("shuffled", 1), sweeps.slow("yielding", 2)])
def test_a_file_of_0_1_3_goes_on_as_it_would_have(name, ranks, tmp_path):
    def work():
        seed_everything(7)  # as the script would. Lightning takes its sampler's seed from there
        once = old_run(name, tmp_path, ranks, resume=OLD / f"{name}.ckpt")
        return once, old_run(name, tmp_path, ranks, resume=tmp_path / "1.ckpt", most=0)

    expected = json.loads((OLD / "traces.json").read_text())[name]
    assert on_ranks(ranks, work) == [(trace, trace[2:]) for trace in expected]


def test_a_file_of_0_1_3_with_no_count_of_samples_is_refused_with_the_cure(tmp_path):
    with pytest.raises(ResumeError, match=r"read by 2 rank.*kept only each rank's own position.*after a resume"):
        old_run("yielding", tmp_path, 1, resume=OLD / "yielding.ckpt", strategy="auto")
