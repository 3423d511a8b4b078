"""What a script may do under Lightning's DDP either works here, or is named."""

import os
import warnings

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities import CombinedLoader
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from restrike import Trainer
from support.ranks import on_ranks
from support.runs import BARE


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(9))


class Acting(pl.LightningModule):
    def __init__(self, act):
        super().__init__()
        self.act, self.results, self.weight = act, [], torch.nn.Parameter(torch.ones(1))

    def validation_step(self, batch):
        try:
            self.results.append(self.act(self))
        except RuntimeError as error:
            self.results.append("refused" if "some ranks have no batch" in str(error) else str(error))

    predict_step = validation_step

    def on_train_epoch_start(self):
        self.trainer.train_dataloader.sampler.set_epoch(self.current_epoch)

    def training_step(self, batch):
        self.results += batch.tolist()
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def results(act, loader, call="validate", **flags):
    trainer = Trainer(strategy=DDPStrategy(), devices=2, **{**BARE, **flags})
    getattr(trainer, call)(module := Acting(act), loader)
    return module.results


def total(module):
    return module.all_gather(torch.ones(1)).sum().item()


COLLECTIVES = [
    total,
    lambda module: module.all_gather(torch.tensor(1.0)).sum().item(),
    lambda module: module.trainer.strategy.reduce(torch.tensor(1.0), reduce_op="sum").item(),
    lambda module: module.trainer.strategy.barrier() or 2,
    lambda module: module.trainer.strategy.broadcast(2),
    lambda module: dist.all_gather_object([None, None], 1) or 2,
]


@pytest.mark.slow
def test_steps_that_talk_to_other_ranks(tmp_path):
    def work():
        uneven, logger = DataLoader(range(3)), CSVLogger(tmp_path, version=f"of rank {os.environ['LOCAL_RANK']}")
        cycled = CombinedLoader([DataLoader(range(2)), DataLoader(range(6))], "max_size_cycle")
        return {
            "uneven": [results(act, uneven, call) for act in COLLECTIVES for call in ("validate", "predict")],
            "stream": results(total, DataLoader(Stream()), limit_val_batches=2),
            "cycled": results(total, cycled),
            "folder": results(lambda module: module.trainer.log_dir, uneven, logger=logger),
        }

    even, folder = {"stream": [2, 2], "cycled": [2, 2, 2]}, str(tmp_path / "lightning_logs" / "of rank 0")
    assert on_ranks(2, work) == [
        {"uneven": [[2, "refused"]] * 12, "folder": [folder] * 2, **even},
        {"uneven": [[2]] * 12, "folder": [folder], **even},
    ]


@pytest.mark.slow
def test_set_epoch_may_be_called_as_on_lightnings_sampler():
    def work():
        loaders = [DataLoader(range(4)), DataLoader(range(4), shuffle=True)]
        return [results(None, loader, "fit", max_epochs=1, limit_val_batches=0) for loader in loaders]

    assert [sorted(first + second) for first, second in zip(*on_ranks(2, work), strict=True)] == [[0, 1, 2, 3]] * 2


class Linear(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(torch.nn.Linear(1, 1))

    def training_step(self, batch):
        return self.net(batch.float().reshape(-1, 1)).sin().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class MadeStatic(Linear):
    reductions = 0

    def on_fit_start(self):
        def counting(state, bucket):
            self.reductions += 1
            return allreduce_hook(state, bucket)

        if hasattr(self.trainer.model, "_comm_hooks"):  # torch 2.0 keeps no list of them
            self.trainer.model.register_comm_hook(None, counting)
        self.trainer.model._set_static_graph()


@pytest.mark.slow
def test_the_graph_may_be_made_static_after_wrapping():
    def weights(kind):
        loader = DataLoader(range(9), sampler=DistributedSampler(range(9), 3, int(os.environ["LOCAL_RANK"])))
        kind(strategy=DDPStrategy(), devices=3, max_epochs=2, **BARE).fit(module := MadeStatic(), loader)
        return [one.item() for one in module.parameters()], module.reductions

    for ours, stock in on_ranks(3, lambda: (weights(Trainer), weights(pl.Trainer))):
        assert ours == stock


class Growing(Linear):
    def on_train_epoch_end(self):
        self.net.append(layer := torch.nn.Linear(1, 1))
        self.trainer.optimizers[0].add_param_group({"params": list(layer.parameters())})


class Around:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __iter__(self):
        return iter(self.inner)


@pytest.mark.slow
def test_what_lightning_gets_wrong_in_silence_is_named():
    def said(module, loader, **flags):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            Trainer(strategy=DDPStrategy(), devices=2, max_epochs=2, **BARE, **flags).fit(module, loader)
        signs = ("such as net.1.weight", "split twice", "lose the batch size")
        return [sign for sign in signs if any(sign in str(one.message) for one in caught)]

    def work():
        data = range(8)
        own = DistributedSampler(data, 2, int(os.environ["LOCAL_RANK"]))
        wrapped, batched = (
            DataLoader(data, sampler=Around(own)),
            DataLoader(data, batch_sampler=BatchSampler(own, 2, False), collate_fn=torch.tensor),
        )
        return [
            said(Growing(), DataLoader(data, sampler=own)),
            said(Linear(), wrapped),
            said(Linear(), batched),
            said(Linear(), wrapped, use_distributed_sampler=False),
        ]

    first, *others = on_ranks(2, work)[0]
    assert (first, others) == (["such as net.1.weight"], [["split twice"], ["lose the batch size"], []])
