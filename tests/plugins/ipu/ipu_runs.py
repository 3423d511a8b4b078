"""A module whose steps an IPU could trace, and Trainers for it."""

import pytorch_lightning as pl
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader

from restrike import Callback, LightningModule, Trainer
from restrike.plugins import IPUPlugin
from support import loaders
from support.runs import BARE

FLAGS = {**BARE, "accelerator": "auto", "max_epochs": 1, "num_sanity_val_steps": 0}


def rows(size, batch_size=2, **options):
    return DataLoader(loaders.Fixed(size), batch_size=batch_size, **options)


def adam(parameters):
    return torch.optim.Adam(parameters, lr=0.02)


class Classifier(LightningModule):
    def __init__(self, optimizer=adam, middle=nn.Identity):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.net = nn.Sequential(nn.Linear(4, 6), middle(), nn.Tanh(), nn.Linear(6, 2))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=2)
        self.make_optimizer = optimizer
        self.trace = []
        self.python_calls = 0

    def training_step(self, batch, batch_idx):
        self.python_calls += 1
        loss = nn.functional.cross_entropy(self.net(batch["x"]), batch["y"])
        self.log("loss", loss, on_step=True, on_epoch=True)
        return {"loss": loss, "index": batch["index"], "batch_idx": batch_idx}

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        logits = self.net(batch["x"])
        self.accuracy(logits, batch["y"])
        self.log_dict({"val_loss": nn.functional.cross_entropy(logits, batch["y"]), "accuracy": self.accuracy})
        self.log("index_sum", batch["index"].float().sum(), reduce_fx="sum")
        self.log("largest", logits.max(), reduce_fx="max")

    test_step = validation_step

    def predict_step(self, batch):
        return {"index": batch["index"], "logits": self.net(batch["x"])}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        rate = self.trainer.optimizers[0].param_groups[0]["lr"]
        self.trace.append(("train", self.global_step, batch["index"].tolist(), outputs["loss"].item(), rate))

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())

    def samples(self):
        return [index for entry in self.trace if entry[0] == "train" for index in entry[2]]


class Seen(Callback):
    def __init__(self):
        self.batches, self.outputs = [], []

    def on_train_batch_end(self, trainer, module, outputs, batch, *numbers):
        self.batches.append(batch)
        self.outputs.append(outputs)

    on_test_batch_end = on_train_batch_end


def ipu_trainer(executor="host", iterations=2, accumulation=1, replicas=2, **flags):
    plugin = IPUPlugin(iterations, executor)
    flags = {**FLAGS, **({"accelerator": "cpu"} if executor == "host" else {}), **flags}
    return Trainer(ipus=replicas, accumulate_grad_batches=accumulation, plugins=[plugin], **flags)


def stock_trainer(**flags):
    return pl.Trainer(**{**FLAGS, "accelerator": "cpu", **flags})


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)
