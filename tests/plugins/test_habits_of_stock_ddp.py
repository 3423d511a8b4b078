"""What a script may do under Lightning's padded samplers either works with ours, or is a quick error."""

import os

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities import CombinedLoader
from torch.utils.data import DataLoader, IterableDataset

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
