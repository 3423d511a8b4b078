"""DDP on stand-in devices, whose default process group refuses CPU tensors as NCCL does."""

import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from pytorch_lightning.strategies import DDPStrategy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.utils.data import DataLoader

from restrike import Trainer
from restrike.plugins import DDPPlugin
from support import loaders, standin, sweeps
from support.ranks import ddp, on_ranks
from support.runs import BARE, Recorder, assert_resumes_from_everywhere, run
from support.standin import on_devices


class Uneven(Recorder):
    """Its buffers differ by rank. The last rank has no rows in the last step, and no batch in validation."""

    def __init__(self, rows=13):
        train = partial(DataLoader, loaders.Fixed(rows), batch_size=2, shuffle=True)
        super().__init__(train, partial(DataLoader, loaders.Fixed(1)))
        self.net = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.3), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 2))
        self.register_buffer("centre", torch.zeros(4))

    def log(self, *args, **kwargs):
        super().log(*args, **{**kwargs, "sync_dist": True})

    def loss(self, batch, metric):
        if self.training:
            self.centre.lerp_(batch["x"].mean(dim=0), 0.5)
        self.log("on_host", torch.tensor(0.5), on_epoch=True)
        return super().loss({**batch, "x": batch["x"] - self.centre}, metric)


@pytest.mark.parametrize("count", [2, sweeps.slow(3)])
def test_it_resumes_bit_for_bit(count, tmp_path):
    def work():
        assert_resumes_from_everywhere(Uneven, tmp_path, accumulate_grad_batches=3, **standin.flags(count))
        with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
            dist.broadcast(torch.zeros(1), src=0)

    on_devices(count, work)


def test_a_save_after_fit_goes_on_exactly(tmp_path):
    def work():
        options = {"hooks": (), "limit_val_batches": 0, **standin.flags(2)}
        run(Uneven, tmp_path, max_epochs=1, **options).trainer.save_checkpoint(tmp_path / "final.ckpt")
        resumed = run(Uneven, tmp_path, resume=tmp_path / "final.ckpt", **options)
        assert resumed.ending == run(Uneven, tmp_path, **options).ending

    on_devices(2, work)


@pytest.mark.slow
def test_another_number_of_ranks_and_the_other_stages(tmp_path):
    class Tested(Uneven):
        def test_step(self, batch, batch_idx):
            self.log("rows", self.all_gather(batch["x"]).sum())

        def predict_step(self, batch):
            return batch["index"].tolist()

    def first():
        return run(Uneven, tmp_path, accumulate_grad_batches=2, most=1, **standin.flags(3)).saves[0][0]

    def second():
        trainer = run(Tested, tmp_path, resume=path, accumulate_grad_batches=2, hooks=(), **standin.flags(2)).trainer
        data = DataLoader(loaders.Fixed(7), batch_size=2)
        trainer.test(Tested(), data, ckpt_path=path, verbose=False)
        return [index for batch in trainer.predict(Tested(), data) for index in batch]

    path = on_devices(3, first)[0]
    assert sorted(index for rank in on_devices(2, second) for index in rank) == list(range(7))


def compressed(rank=1, kind=DDPPlugin):
    state = PowerSGDState(None, rank, start_powerSGD_iter=2, min_compression_rate=1)
    return [kind(ddp_comm_state=state, ddp_comm_hook=powerSGD_hook, bucket_cap_mb=0.001)]


@pytest.mark.slow
def test_powersgd_resumes_bit_for_bit_or_warns(tmp_path):
    def work():
        flags = {**standin.flags(2), "strategy": "auto", "hooks": ["on_train_batch_end"], "max_epochs": 1}
        module = partial(Uneven, 20)
        path = assert_resumes_from_everywhere(module, tmp_path, plugins=compressed, **flags).saves[3][0]
        stock = {**flags, "plugins": partial(compressed, kind=DDPStrategy)}
        assert_resumes_from_everywhere(module, tmp_path / "stock", **stock)
        without_hook = run(module, tmp_path / "plain", most=1, **{**flags, "plugins": lambda: [DDPPlugin()]}).saves[0][
            0
        ]
        changed = run(module, tmp_path, resume=path, most=0, plugins=partial(compressed, 2), **flags)
        return changed.warnings, run(module, tmp_path, resume=without_hook, most=0, **stock).warnings

    (changed,), (stock,) = on_devices(2, work)[0]
    assert "['matrix_approximation_rank'] of PowerSGDState have changed" in changed
    assert "PowerSGDState of DDP's communication hook starts afresh" in stock


def test_filler_rows_in_synchronised_statistics_are_named():
    class Synchronised(Uneven):
        def on_fit_start(self):
            self.norm = nn.SyncBatchNorm(4)  # not called, and added after DDP's check: it has no kernels for a CPU

    def work():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            Trainer(max_epochs=1, limit_val_batches=0, **BARE, **ddp(2)).fit(Synchronised())
        return sum("statistics of SyncBatchNorm" in str(one.message) for one in caught)

    assert on_ranks(2, work) == [0, 1]
