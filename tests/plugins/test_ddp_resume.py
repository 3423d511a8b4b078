"""Resuming under DDP, on the same number of ranks and on another."""

from functools import partial

import pytest
import torch
from pytorch_lightning.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader

from restrike import ResumeError
from restrike.plugins import DDPPlugin
from support import loaders, sweeps
from support.ranks import ddp, on_ranks
from support.runs import Recorder, assert_resumes_from_everywhere, run

SIZE = 25  # leaves a last step of one row under a global batch of 6 or 12


class Synced(Recorder):
    def log(self, *args, **kwargs):
        super().log(*args, **{**kwargs, "sync_dist": True})


class Wide(Synced):
    """Has several gradient buckets, and a buffer that differs by rank between broadcasts and moves the loss."""

    def __init__(self, *args):
        super().__init__(*args)
        self.net = nn.Sequential(nn.Linear(4, 64), nn.Dropout(0.3), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2))
        self.register_buffer("centre", torch.zeros(4))

    def training_step(self, batch, batch_idx):
        self.centre.lerp_(batch["x"].mean(dim=0), 0.5)
        return super().training_step({**batch, "x": batch["x"] - self.centre}, batch_idx)


@pytest.mark.parametrize(
    ("count", "source"),
    [
        (2, lambda: loaders.pipeline(SIZE, batch_size=3)),
        (2, lambda: DataLoader(loaders.Noisy(SIZE), batch_size=3, shuffle=True, num_workers=1)),
        sweeps.slow(2, lambda: DataLoader(loaders.Noisy(), batch_size=2, sampler=loaders.LazySampler())),
        sweeps.slow(2, lambda: loaders.torchdata(loaders.Counted(), shuffle=True)),
        sweeps.slow(3, lambda: loaders.pipeline(SIZE, batch_size=2)),
        (3, lambda: DataLoader(loaders.Noisy(SIZE), batch_size=2, shuffle=True)),
        sweeps.slow(3, lambda: DataLoader(loaders.Noisy(), batch_sampler=loaders.RememberingBatchSampler())),
    ],
    ids=["2 pipeline", "2 workers", "2 sampler", "2 stateful", "3 pipeline", "3 shuffled", "3 batch sampler"],
)
def test_the_same_layout_resumes_bit_for_bit(count, source, tmp_path):
    def work():
        flags = {"accumulate_grad_batches": 3, "val_check_interval": 2, "devices": count}
        flags["plugins"] = lambda: [DDPPlugin(bucket_cap_mb=0.001)]
        return assert_resumes_from_everywhere(partial(Wide, source), tmp_path, **flags).ending[-1]

    weights = on_ranks(count, work)
    assert all(one["net.0.weight"] == weights[0]["net.0.weight"] for one in weights)


def test_a_stock_ddp_strategy_runs_and_resumes(tmp_path):
    def work():
        module, strategy = partial(Synced, lambda: {"a": loaders.shuffled(), "b": loaders.pipeline()}), DDPStrategy
        unbroken = assert_resumes_from_everywhere(
            module, tmp_path, plugins=lambda: [strategy()], devices=2, max_epochs=1
        )
        return isinstance(unbroken.trainer.strategy, DDPStrategy), type(unbroken.trainer.strategy).__name__

    assert on_ranks(2, work) == [(True, "DDPStrategy")] * 2


class Steady(Synced):
    """Nothing in it depends on how rows are dealt to ranks, but for rounding."""

    def __init__(self, make, rows):
        super().__init__(partial(make, rows), lambda: DataLoader(loaders.Fixed(7), batch_size=2), dropout=0.0)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        torch.rand(len(batch["y"]))  # moves the global generator by an amount that depends on the layout
        if self.trainer.strategy.share:
            self.trace.append(("real", self.current_epoch, batch["index"].tolist()))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.2, momentum=0.9)


SOURCES = {
    "pipeline": lambda rows: loaders.pipeline(SIZE, batch_size=rows),
    "shuffled": lambda rows: DataLoader(loaders.Fixed(SIZE), batch_size=rows, shuffle=True),
    "sequential": lambda rows: DataLoader(loaders.Fixed(SIZE), batch_size=rows),
}


def part_of_a_run(count, rows, folder, resume=None):
    """For each source: the samples of each step over all ranks, and how the run ended."""

    def work():
        parts = {}
        for name, make in SOURCES.items():
            path = resume and resume / name / "2.ckpt"
            flags = {"accumulate_grad_batches": 2, "hooks": ["on_train_batch_end"], "most": 3, **ddp(count)}
            done = run(partial(Steady, make, rows), folder / name, resume=path, **flags)
            assert not done.warnings
            parts[name] = [entry[1:] for entry in done.trace if entry[0] == "real"], done.ending, done.trace
        return parts

    ranks, whole = on_ranks(count, work), {}
    for name in SOURCES:
        steps = []
        for epoch in (0, 1):
            each = [[rows for at, rows in rank[name][0] if at == epoch] for rank in ranks]
            steps += [[row for own in each for rows in own[n : n + 1] for row in rows] for n in range(len(each[0]))]
        means = [entry[2] for entry in ranks[0][name][2] if entry[0] == "logged" and "loss_epoch" in entry[2]]
        whole[name] = steps, ranks[0][name][1], means
    return whole


@pytest.mark.parametrize(("before", "after"), [(2, 1), sweeps.slow(1, 2), (2, 3)])
def test_another_number_of_ranks_with_the_global_batch_kept(before, after, tmp_path):
    unbroken = part_of_a_run(before, 6 // before, tmp_path / "unbroken")
    resumed = part_of_a_run(after, 6 // after, tmp_path / "resumed", resume=tmp_path / "unbroken")
    for name in SOURCES:
        (steps, ending, means), (later_steps, later_ending, later_means) = unbroken[name], resumed[name]
        assert sorted(row for step in steps[:5] for row in step) == list(range(SIZE))
        assert later_steps == steps[3:]
        assert later_ending[:2] == ending[:2]
        torch.testing.assert_close(later_ending[3], ending[3], rtol=1e-5, atol=1e-6)
        assert later_ending[2]["val_loss"] == pytest.approx(ending[2]["val_loss"], rel=1e-5)
        for mean, later in zip(means, later_means, strict=True):
            assert (later["loss_epoch"], later["accuracy_epoch"]) == pytest.approx(
                (mean["loss_epoch"], mean["accuracy_epoch"])
            )


def test_another_global_batch_goes_on_with_the_unconsumed_samples(tmp_path):
    unbroken = part_of_a_run(2, 2, tmp_path / "unbroken")
    resumed = part_of_a_run(3, 3, tmp_path / "resumed", resume=tmp_path / "unbroken")
    for name in SOURCES:
        before, after = ([row for step in run_[name][0] for row in step] for run_ in (unbroken, resumed))
        assert after == before[12:]


def test_what_cannot_be_split_anew_is_refused_by_name(tmp_path):
    module = partial(Recorder, loaders.QUIET["stateful stream"])
    path = on_ranks(2, lambda: run(module, tmp_path, max_epochs=1, **ddp(2)).saves[0][0])[0]
    with pytest.raises(
        ResumeError, match=r"train loader \(DataLoader over \w+\) was read by 2 rank.*resume_data=False"
    ):
        run(module, tmp_path, resume=path, hooks=())
    assert run(module, tmp_path, resume=path, hooks=(), resume_data=False).trace[0][:4] == ("train", 0, 0, 1)


def test_all_ranks_hear_that_no_checkpoint_is_intact(tmp_path):
    def work():
        with pytest.raises(ResumeError) as raised:
            run(Recorder, tmp_path, resume="auto", logger=False, **ddp(2))
        return str(raised.value)

    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints" / "last.ckpt").write_bytes(b"PK")
    assert ["none is intact" in message for message in on_ranks(2, work)] == [True, True]
