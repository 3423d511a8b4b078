"""Under DDP, parameters that are unused, frozen or unfrozen on the way: one process is the independent answer."""

import warnings

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

from restrike import Trainer
from restrike.plugins import DDPPlugin
from restrike.plugins.gradient_sync import MISSES_ACCUMULATED_USE
from support import sweeps
from support.ranks import on_ranks
from support.runs import BARE


class Base(pl.LightningModule):
    finds_unused, uses_views, accumulation, callbacks = False, False, 2, list

    def __init__(self, folder=None):
        super().__init__()
        torch.manual_seed(0)
        self.backbone, self.head, self.other = nn.Linear(4, 16), nn.Linear(16, 4), nn.Linear(16, 4)
        self.folder, self.seen = folder, []

    def loss(self, batch, batch_idx):
        hidden = self.backbone(batch).tanh()
        return (self.head(hidden) + self.other(hidden) - batch).square().mean()

    def training_step(self, batch, batch_idx):
        return self.loss(batch, batch_idx)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.folder and batch_idx == 2:
            self.trainer.save_checkpoint(self.folder / f"{self.current_epoch}.ckpt")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9, weight_decay=0.1)


class Experts(Base):
    finds_unused = True

    def loss(self, batch, batch_idx):
        return ((self.other if batch_idx % 2 else self.head)(self.backbone(batch)) - batch).square().mean()


class Finetuned(Base):
    def callbacks(self):
        return [pl.callbacks.BackboneFinetuning(1)]

    def configure_optimizers(self):
        return torch.optim.SGD([one for one in self.parameters() if one.requires_grad], 0.1)


class UnfrozenInTheStep(Base):
    """Only while gradients accumulate, with a part that is never used, and with a hook that reads the gradients."""

    def __init__(self, *args):
        super().__init__(*args)
        self.backbone.unused = nn.Parameter(torch.ones(1))
        self.backbone.requires_grad_(False)

    def training_step(self, batch, batch_idx):
        self.backbone.requires_grad_(batch_idx in (0, 1, 2))
        return self.loss(batch, batch_idx)

    def on_after_backward(self):
        if self.trainer.fit_loop.batch_idx == 1:
            self.backbone.weight.grad /= self.backbone.weight.grad.norm()


class UnfrozenByALoadHook(Base):
    def __init__(self, *args):
        super().__init__(*args)
        self.backbone.requires_grad_(False)

    def on_train_start(self):
        self.backbone.requires_grad_(True)

    def on_load_checkpoint(self, checkpoint):
        self.backbone.requires_grad_(True)


class Frozen(Base):
    def on_train_batch_start(self, batch, batch_idx):
        self.backbone.requires_grad_(batch_idx < 3)


class FrozenAndFound(Frozen):
    finds_unused = True


class Toggled(Base):
    """Two optimizers, each of which accumulates reduced gradients while the other's parameters are frozen."""

    accumulation = 1

    def __init__(self, *args):
        super().__init__(*args)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            self.toggle_optimizer(optimizer)
            self.manual_backward(self.loss(batch, batch_idx))
            if batch_idx % 2:
                optimizer.step()
                optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        parts = [*self.backbone.parameters(), *self.head.parameters()], self.other.parameters()
        return [torch.optim.SGD(part, 0.1, weight_decay=0.1) for part in parts]


class ToggledAndFound(Toggled):
    finds_unused = True


class Sparse(UnfrozenByALoadHook):
    def __init__(self, *args):
        super().__init__(*args)
        self.backbone = nn.Embedding(5, 16, sparse=True).requires_grad_(False)

    def loss(self, batch, batch_idx):
        hidden = self.backbone(batch.argmax(1))
        return (self.head(hidden) + self.other(hidden) - batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class InBuckets(Base):
    uses_views = True


class KeptInBuckets(InBuckets):
    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        optimizer.zero_grad(set_to_none=False)


class KeptAndFound(KeptInBuckets):
    finds_unused = True


def weights(kind, count, folder=None, resume=None, trainer=Trainer):
    module, rows = kind(folder), torch.randn(36, 4, generator=torch.Generator().manual_seed(1))
    flags = {"accumulate_grad_batches": kind.accumulation, "callbacks": module.callbacks(), "devices": count, **BARE}
    if count > 1:
        flags["strategy"] = DDPPlugin(find_unused_parameters=kind.finds_unused, gradient_as_bucket_view=kind.uses_views)
    trainer(max_epochs=2, **flags).fit(module, DataLoader(rows, batch_size=6 // count), ckpt_path=resume)
    return torch.cat([one.detach().flatten() for one in module.parameters()])


QUICK = [Finetuned, UnfrozenInTheStep, Frozen, *([] if MISSES_ACCUMULATED_USE else [Experts])]
OTHERS = [UnfrozenByALoadHook, Toggled, ToggledAndFound, Sparse, *([] if MISSES_ACCUMULATED_USE else [FrozenAndFound])]
VIEWS = [InBuckets, KeptInBuckets, KeptAndFound]


@pytest.mark.parametrize(
    ("count", "kinds"), [(3, QUICK), sweeps.slow(3, OTHERS), sweeps.slow(2, QUICK + OTHERS), sweeps.slow(3, VIEWS)]
)
def test_the_replicas_train_as_one_process_and_resume_exactly(count, kinds, tmp_path):
    def work():
        return [(weights(kind, count, tmp_path), weights(kind, count, resume=tmp_path / "1.ckpt")) for kind in kinds]

    for kind, *ranks in zip(kinds, *on_ranks(count, work), strict=True):
        first = ranks[0][0]
        torch.testing.assert_close(first, weights(kind, 1, trainer=pl.Trainer), msg=kind.__name__)
        assert [[torch.equal(first, one) for one in rank] for rank in ranks] == [[True] * 2] * count, kind.__name__


@pytest.mark.skipif(not MISSES_ACCUMULATED_USE, reason="this torch averages them")
def test_an_old_torch_that_leaves_accumulated_gradients_out_is_named():
    def work():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            weights(Experts, 2)
        return any("the replicas may drift apart" in str(one.message) for one in caught)

    assert on_ranks(2, work)[0]


@pytest.mark.slow
@pytest.mark.skipif(MISSES_ACCUMULATED_USE, reason="this torch never averages them")
def test_a_file_that_did_not_note_the_unreduced_gradients(tmp_path):
    def work():
        unbroken = weights(Experts, 2, tmp_path)
        checkpoint = torch.load(tmp_path / "1.ckpt")
        for rank in checkpoint["restrike"]["ranks"]:
            rank["components"]["plugin"]["state"].pop("sync", None)
        torch.save(checkpoint, path := tmp_path / f"older{torch.distributed.get_rank()}.ckpt")
        return torch.equal(unbroken, weights(Experts, 2, resume=path))

    assert on_ranks(2, work) == [True, True]
