"""What modules do to their parameters, under FSDP and in one process of stock Lightning."""

import copy

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.strategies import ModelParallelStrategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

from restrike import Trainer
from restrike.plugins import FSDPPlugin
from restrike.plugins.fsdp import sharded
from support.language_model import weights_of
from support.ranks import on_ranks
from support.runs import BARE

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not sharded.has_new_torch(), reason="needs torch 2.7")]


class Net(pl.LightningModule):
    """The head has fewer rows than there are ranks."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.head = nn.Linear(3, 3), nn.Linear(3, 1)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(3, 3), nn.Tanh()) for _ in range(2)))

    def forward(self, x):
        return self.head(self.blocks(self.first(x)))

    def training_step(self, x):
        return (self(x) - x[:, :1]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD([{"params": [one], "lr": getattr(one, "rate", 0.1)} for one in self.parameters()])


class Marked(Net):
    def __init__(self):
        super().__init__()
        self.head.weight.rate = 0.5
        self.first.weight.register_hook(torch.tril)

    def on_train_start(self):
        self.blocks[0][0].weight.register_hook(torch.triu)


class EarlyOptimizer(Net):
    """LightningCLI makes its optimizer as early. Adagrad has a state from the start."""

    def __init__(self):
        super().__init__()
        self.optimizer = torch.optim.Adagrad(self.parameters(), 0.1, initial_accumulator_value=0.5)

    def configure_optimizers(self):
        return self.optimizer


class ShardsItself(Marked):
    def configure_model(self):
        for one in (*self.blocks, self.first, self.head) if self.device_mesh else ():
            torch.distributed.fsdp.fully_shard(one, mesh=self.device_mesh["data_parallel"])


class ShardsLate(ShardsItself, EarlyOptimizer):
    pass


class Bounded(nn.Linear):
    def forward(self, x):
        self.weight.data = torch.renorm(self.weight.data, 2, 0, 0.3)
        return super().forward(x)


class Changing(Net):
    def __init__(self):
        super().__init__()
        self.blocks[0][0] = Bounded(3, 3)

    def training_step(self, x):
        self.head.weight.data.clamp_(-0.1, 0.1)
        self.first.requires_grad_(self.global_step != 1)
        return super().training_step(x)

    def on_train_batch_end(self, *_):
        self.blocks[1][0].load_state_dict({"bias": torch.arange(3.0) / 9}, strict=False)


class Distilling(Net):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(nn.Sequential(self.first, self.blocks)).requires_grad_(False)

    def follow(self):
        students = (*self.first.parameters(), *self.blocks.parameters())
        for student, teacher in zip(students, self.teacher.parameters(), strict=True):
            teacher.data = (teacher.data + student.data) / 2

    def on_train_batch_end(self, *_):
        self.follow()

    def training_step(self, x):
        self.follow()
        return super().training_step(x) + (self.first(x) - self.teacher(x)).square().mean()


class Swapping(Net):
    """As a callback does around an evaluation with averaged weights."""

    def on_train_start(self):
        self.others = [one.detach() / 2 for one in self.parameters()]

    def on_train_batch_end(self, *_):
        for number, one in enumerate(self.parameters()):
            one.data, self.others[number] = self.others[number], one.data


class CallsBeforeUpdate(Net):
    def on_before_optimizer_step(self, optimizer):
        self(torch.ones(1, 3))


class Penalised(Net):
    def training_step(self, x):
        (slope,) = torch.autograd.grad(self(x.requires_grad_()).sum(), x, create_graph=True)
        return super().training_step(x) + slope.square().mean()


def rows(batch_size):
    return DataLoader(torch.randn(11, 3, generator=torch.Generator().manual_seed(0)), batch_size)


def fitted(module, strategy="fsdp2"):
    Trainer(max_epochs=1, devices=2, strategy=strategy, **BARE).fit(module, rows(2))
    return weights_of(module)


def expected(module):
    pl.Trainer(max_epochs=1, devices=1, **BARE).fit(module, rows(4))
    return weights_of(module)


def test_what_is_done_to_parameters_counts():
    def work():
        from torch.distributed.fsdp import MixedPrecisionPolicy

        for kind, strategy in (
            (Marked, "fsdp2"),
            (EarlyOptimizer, "fsdp2"),
            (ShardsItself, "fsdp2"),
            (ShardsLate, "fsdp2"),
            (ShardsLate, ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)),
            (Changing, "fsdp2"),
            (Distilling, "fsdp2"),
            (Swapping, "fsdp2"),
            (CallsBeforeUpdate, FSDPPlugin(reshard_after_forward=False)),
            (Penalised, FSDPPlugin(policy=())),
        ):
            assert_close({kind: fitted(kind(), strategy)}, {kind: expected(kind())})
        modules = Net(), Net()
        for module, fit in zip(modules, (fitted, expected), strict=True):
            fit(module)
            torch.manual_seed(torch.distributed.get_rank() if fit is fitted else 0)
            module.head = nn.Linear(3, 1)
            fit(module)
        assert_close(*map(weights_of, modules))
        halved = FSDPPlugin(mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        module = Changing()
        module.blocks[1].requires_grad_(False)
        plain, frozen = copy.deepcopy(module), module.blocks[1][0].weight.clone()
        assert_close(weights := fitted(module, halved), expected(plain), rtol=0, atol=5e-3)
        assert torch.equal(weights["blocks.1.0.weight"], frozen)

    on_ranks(2, work)


def test_what_cannot_work_is_named():
    class Stale(Net):
        def __init__(self):
            super().__init__()
            self.decayed = [self.head.weight]

        def training_step(self, x):
            return super().training_step(x) + self.decayed[0].square().sum()

    def work():
        sparse = Net()
        sparse.table = nn.Embedding(3, 3, sparse=True)
        with pytest.raises(MisconfigurationException, match=r"sparse gradients of \['table'\]"):
            fitted(sparse)
        with pytest.raises(MisconfigurationException, match=r"Linear\.weight from before the module was sharded"):
            fitted(Stale())
        with pytest.raises(RuntimeError, match=r"FSDP has freed.*gradient penalty"):
            fitted(Penalised())
        fitted(module := Net())
        if torch.distributed.get_rank() == 0:
            with pytest.warns(UserWarning, match="only this rank's part"):
                module.first.weight.norm().item()

    on_ranks(2, work)
