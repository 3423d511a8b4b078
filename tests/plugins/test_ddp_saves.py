"""What a save and a resume cost each rank, and what the file holds once."""

import ctypes
import errno
import os
import re
import sys
import weakref
from pathlib import Path
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader

from restrike import Trainer
from restrike.plugins import DDPPlugin
from restrike.state import gathering, spool
from support import standin
from support.ranks import on_ranks
from support.runs import BARE

WIDTH = 256
LAYER = WIDTH * WIDTH * 4  # bytes


class Module(pl.LightningModule):
    """It saves after an update, and while it accumulates."""

    def __init__(self, folder=None, depth=4):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.folder = nn.Sequential(*[nn.Linear(WIDTH, WIDTH) for _ in range(depth)]), folder
        self.register_buffer("bank", torch.zeros(2, 4, 128, WIDTH // 4), persistent=False)
        self.register_buffer("twin", self.bank.clone(), persistent=False)

    def training_step(self, batch, batch_idx):
        self.bank += 1
        self.twin += 1
        return (self.net(batch) * self.bank.mean()).square().mean()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.folder and batch_idx in (1, 2):
            self.trainer.save_checkpoint(self.folder / f"{batch_idx}.ckpt")

    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):  # so the reduced gradients are saved too
        optimizer.zero_grad()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(module, count, resume=None, **flags):
    rows = DataLoader(torch.randn(48, WIDTH, generator=torch.Generator().manual_seed(0)), batch_size=12 // count)
    flags = {**BARE, "strategy": "ddp" if count > 1 else "auto", "devices": count, **flags}
    Trainer(max_epochs=1, accumulate_grad_batches=2, **flags).fit(module, rows, ckpt_path=resume)
    return {name: value.detach().cpu() for name, value in [*module.named_parameters(), *module.named_buffers()]}


def assert_resumes_exactly(folder, count, **flags):
    unbroken = fit(Module(folder), count, **flags)
    torch.testing.assert_close(fit(Module(), count, folder / "2.ckpt", **flags), unbroken, rtol=0, atol=0)
    return unbroken


def test_equal_state_is_stored_once_and_the_rest_for_each_rank(tmp_path):
    unbroken = on_ranks(2, lambda: assert_resumes_exactly(tmp_path, 2, async_checkpoints=True))[0]
    layers = [(tmp_path / f"{number}.ckpt").stat().st_size / LAYER for number in (1, 2)]
    # Four of weights, the two buffers, four for each set of gradients, and random states.
    assert 10 < layers[0] < 11.5 and layers[1] - layers[0] == pytest.approx(4, abs=0.2)
    first, second = (rank["components"]["gradients"] for rank in torch.load(tmp_path / "2.ckpt")["restrike"]["ranks"])
    assert first.keys() == second.keys() and not torch.equal(first["net.0.weight"], second["net.0.weight"])
    torch.testing.assert_close(fit(Module(), 1, tmp_path / "2.ckpt"), unbroken)


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
def test_what_was_loaded_is_freed_before_the_first_step(tmp_path):
    class Watching(Module):
        loaded = ()

        def on_load_checkpoint(self, checkpoint):
            gradients = checkpoint["restrike"]["ranks"][0]["components"]["gradients"]
            self.loaded = [weakref.ref(part["net.0.weight"]) for part in (checkpoint["state_dict"], gradients)]

        def on_train_batch_start(self, batch, batch_idx):
            self.kept = [reference() is not None for reference in self.loaded]

    flags = {"enable_checkpointing": True, "default_root_dir": tmp_path}
    fit(Watching(tmp_path), 1, **flags)
    fit(module := Watching(), 1, tmp_path / "2.ckpt", **flags)
    assert module.kept == [False, False]


class OnEveryRank(DDPPlugin):
    def save_checkpoint(self, checkpoint, filepath, storage_options=None):
        self.checkpoint_io.save_checkpoint(checkpoint, f"{filepath}.{self.global_rank}")


@pytest.mark.slow
def test_a_strategy_that_writes_on_every_rank_has_all_ranks_state_there(tmp_path):
    def work():
        unbroken = fit(Module(tmp_path), 3, strategy=OnEveryRank())
        resumed = fit(Module(), 3, tmp_path / f"2.ckpt.{(dist.get_rank() + 1) % 3}", strategy=OnEveryRank())
        torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)

    on_ranks(3, work)


@pytest.mark.slow
def test_without_a_host_group_the_state_goes_through_the_devices(tmp_path):
    def work():
        with mock.patch("restrike.compat.host_groups._can_connect", return_value=False):
            options = {name: value for name, value in standin.flags(3).items() if name != "devices"}
            assert_resumes_exactly(tmp_path, 3, **options)

    standin.on_devices(3, work)


def peak_of(work):
    def high_water():
        return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    Path("/proc/self/clear_refs").write_text("5")
    before = high_water()
    work()
    return high_water() - before


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_no_ranks_memory_grows_with_their_number(tmp_path):
    depth, small, large = 64, tmp_path / "3", tmp_path / "5"  # from three up, DDP is set up alike

    def peaks(count, own, other):
        ctypes.CDLL(None).mallopt(-3, 2**16)  # M_MMAP_THRESHOLD: freed tensors leave the process at once
        gathering._BLOCK = 4 * LAYER  # as in a large model, what is in transit is a small part of the gradients
        fit(Module(own), count)  # loads all code
        runs = [
            lambda: fit(Module(own, depth), count),
            lambda: fit(Module(own, depth), count, async_checkpoints=True),
            lambda: fit(Module(None, depth), count, own / "2.ckpt"),
            lambda: fit(Module(None, depth), count, other / "2.ckpt"),
        ]
        return [peak_of(run) / (depth * LAYER) for run in runs]

    five = torch.tensor(on_ranks(5, lambda: peaks(5, large, large))).amax(0)
    three = torch.tensor(on_ranks(3, lambda: peaks(3, small, large))).amax(0)
    assert (five[:3] < three[:3] + 0.5).all() and three[3] < three[2] + 1.5, (three, five)  # in sets of gradients


def test_a_full_temporary_folder_is_named():
    full = mock.patch.object(os, "posix_fallocate", side_effect=OSError(errno.ENOSPC, "No space"), create=True)
    with full, pytest.raises(OSError, match=r"needs 1 MiB in .* No space. Set TMPDIR"):
        spool.Spool([2**20])


VALUES = st.recursive(
    st.sampled_from([0, 1, False, True, 0.0, -0.0, 1.0, "0", None]),
    lambda inner: st.lists(inner, max_size=2) | st.tuples(inner) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(VALUES, VALUES)
def test_sharing_with_rank_zero_changes_no_value(own, first):
    assert repr(gathering._shared(own, first)) == repr(own)
