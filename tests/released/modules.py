"""The modules and callbacks of the released set-ups. A change to what one computes makes the saved files useless."""

import os
import random
import shutil
import signal
import tempfile
from functools import partial
from pathlib import Path

import fsspec
import torch
import torchmetrics
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

from restrike import Callback, LightningModule
from support import dali, loaders
from support.runs import EarlySaver, Recorder


class Stateful(Recorder):
    """Keeps state in the ways that users do: in hooks, lists, generators, buffers, metrics and frozen layers."""

    def __init__(self, *args):
        super().__init__(*args)
        self.outputs, self.val_outputs, self.rng = [], [], random.Random(2)
        self.auroc = torchmetrics.AUROC("binary")
        self.register_buffer("epochs_begun", torch.tensor(0))

    def on_train_start(self):
        self.scale = 1 + torch.rand(())

    def on_train_epoch_start(self):
        self.epochs_begun += 1
        self.offset = torch.rand(())
        self.log("begun", self.epochs_begun.float())

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == 2:
            self.net[0].requires_grad_(False)
            self.net[1].eval()

    def training_step(self, batch, batch_idx):
        x = batch["x"] * self.scale + self.offset + self.rng.random()
        loss = super().training_step({**batch, "x": x}, batch_idx)
        self.outputs.append(loss.detach())
        self.auroc.update(x[:, 0], batch["y"])
        return loss

    def on_validation_batch_end(self, outputs, batch, batch_idx):
        self.val_outputs.append(batch["x"].sum())

    def on_validation_epoch_end(self):
        self.log("val_sum", torch.stack(self.val_outputs).sum())
        self.val_outputs.clear()

    def on_validation_end(self):
        self.trace.append(("validated", self.training))

    def on_train_epoch_end(self):
        self.log_dict({"median": torch.stack(self.outputs).median(), "auroc": self.auroc.compute()})
        self.trace.append(("collected", len(self.outputs), torch.rand(()).item()))
        self.outputs.clear()
        self.auroc.reset()


class TwoOptimizers(Recorder):
    """Steps one optimizer at each batch, and the other at every third batch of an epoch."""

    def __init__(self):
        super().__init__(val=list)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        for optimizer in self.optimizers()[: 2 if batch_idx % 3 == 2 else 1]:
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.RMSprop(self.net[0].parameters()), torch.optim.Adam(self.net[3].parameters())]


class OnPlateau(Recorder):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.5)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"}}


class Reloading(Recorder):
    def train_dataloader(self):
        return loaders.QUIET["random subset"]() if self.current_epoch % 2 else loaders.pipeline(9)


class Tunable(Recorder):
    batch_size = 2

    def train_dataloader(self):
        return DataLoader(loaders.Fixed(), batch_size=self.batch_size)


class Distributed(Recorder):
    """Its gradients fill several buckets, and its buffer and its list of outputs differ by rank."""

    def __init__(self, train):
        super().__init__(train, partial(DataLoader, loaders.Fixed(7), batch_size=2))
        self.net.insert(2, nn.Linear(8, 8))
        self.register_buffer("centre", torch.zeros(4))
        self.rows = []

    def log(self, *args, **kwargs):
        super().log(*args, **{**kwargs, "sync_dist": True})

    def on_train_batch_start(self, batch, batch_idx):
        batch["x"] -= self.centre.lerp_(batch["x"].mean(dim=0), 0.5)
        self.rows.append(len(batch["x"]))

    def on_train_epoch_end(self):
        self.trace.append(("rows", sum(self.rows)))
        self.rows.clear()


class OnIPU(LightningModule):
    """An IPU traces a step once, so the record is made in a hook."""

    def __init__(self, train, bias=True):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 6, bias), nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Linear(6, 2))
        self.train_dataloader, self.val_dataloader = train, lambda: DataLoader(loaders.Fixed(11), batch_size=2)
        self.trace = []

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := nn.functional.cross_entropy(self.net(batch["x"]), batch["y"]), on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_mean", self.net(batch["x"] + torch.rand_like(batch["x"])).mean())

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.trace.append(("train", self.global_step, batch["index"].tolist(), outputs["loss"].item()))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.05)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5), "interval": "step"}]


def in_jax():
    import jax
    import optax

    from restrike import JaxModule

    class Linear(JaxModule):
        def __init__(self):
            super().__init__({"w": jax.numpy.full(4, 0.5)}, jax.random.key(3))
            self.train_dataloader, self.val_dataloader = partial(loaders.pipeline, 20), partial(loaders.pipeline, 8)
            self.trace = []

        def loss(self, params, batch, key):
            keep = 1 if key is None else jax.random.bernoulli(key, 0.8, batch["x"].shape)
            return ((batch["x"] * keep @ params["w"] - batch["y"]) ** 2).mean()

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.trace.append(("train", self.global_step, batch["index"].tolist(), outputs["loss"].item()))

        def configure_optimizers(self):
            return optax.adam(optax.exponential_decay(0.1, 1, 0.9))

    return Linear()


def on_dali(kind, **options):
    samples = dali.Samples(Path(tempfile.mkdtemp(dir=".")), 7)
    train = partial(getattr(samples, kind), reader={"shuffle_after_epoch": True}, batch_size=2, **options)
    return dali.Model(train, partial(samples.file, batch_size=4))


class PlainSaver(EarlySaver):
    """An ordinary callback, which does not save again in a start hook that a resume repeats."""

    def save(self, trainer, module, *args):
        if not trainer.is_resuming:
            super().save(trainer, module)


class Best(ModelCheckpoint):
    """Its folder is in memory, so that the paths in its state are the same on every machine."""

    def __init__(self, folder=None, hooks=(), most=0, every=2):
        options = {"monitor": "loss_step", "save_top_k": 2, "enable_version_counter": False}
        super().__init__(f"memory://released/{every}", "{step}", every_n_train_steps=every, **options)
        self.folder, self.most, self.saves = folder, most, []

    def _save_checkpoint(self, trainer, filepath):
        trace = trainer.lightning_module.trace
        trace.append(("saved", filepath, sorted(self.best_k_models)))
        super()._save_checkpoint(trainer, filepath)
        if len(self.saves) < self.most:
            path = self.folder / f"{len(self.saves)}.ckpt"
            with fsspec.open(filepath) as source, fsspec.open(path, "wb") as copy:
                shutil.copyfileobj(source, copy)
            self.saves.append((path, len(trace)))


class Stop(Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *args):
        trainer.should_stop |= trainer.global_step == self.step


class Preempt(Callback):
    def __init__(self, hook, step):
        setattr(self, hook, self.strike)
        self.step = step

    def strike(self, trainer, *args):
        if trainer.global_step == self.step:
            self.step = None
            os.kill(os.getpid(), signal.SIGTERM)
