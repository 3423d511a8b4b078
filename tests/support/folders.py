"""A tiny fit, for the tests of what happens in a checkpoint folder."""

import os
import warnings
from dataclasses import dataclass

import torch
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from torch.utils.data import DataLoader

from restrike import LightningModule, ResumeWarning, Trainer
from support.runs import QUIET

SCORES = [5.0, 1.0, 4.0, 2.0, 6.0, 0.5, 7.0, 8.0]  # by epoch, which has two steps


class Killed(BaseException):
    """Stands for a kill: nothing is saved on the way out."""


class Tiny(LightningModule):
    def __init__(self, lr=0.1):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.layer, self.steps, self.nan_at = torch.nn.Linear(1, 1), [], None

    def training_step(self, batch):
        self.steps.append(self.global_step)
        loss = (self.layer(batch[:, None].float()) - 1).square().mean()
        return loss * float("nan") if self.global_step == self.nan_at else loss

    def validation_step(self, batch):
        self.log("score", SCORES[self.current_epoch % len(SCORES)], batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)

    def train_dataloader(self):
        return DataLoader([0, 1, 1, 0], batch_size=2)

    def val_dataloader(self):
        return DataLoader([0])


@dataclass
class Fit:
    trainer: Trainer
    steps: list  # those that it trained
    warnings: list


def trainer_with(*callbacks, **flags):
    return Trainer(callbacks=list(callbacks), **{**QUIET, "logger": False, "num_sanity_val_steps": 0, **flags})


def fit(steps, *callbacks, ckpt_path="auto", module=None, nan_at=None, **flags):
    module, trainer = module or Tiny(), trainer_with(*callbacks, max_steps=steps, **flags)
    module.nan_at = nan_at
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(module, ckpt_path=ckpt_path)
    return Fit(trainer, module.steps, [str(one.message) for one in caught if one.category is ResumeWarning])


def every(steps, folder="run", filename="{step}", **options):
    return ModelCheckpoint(folder, filename, every_n_train_steps=steps, **options)


def at_step(step, action):
    return LambdaCallback(on_train_batch_start=lambda trainer, *_: action() if trainer.global_step == step else None)


def steps_in(folder="run"):
    """By name, for every file that is there but the self-check's notes."""
    names = set(os.listdir(folder)) - {".restrike-self-check.json"}
    return {name: torch.load(f"{folder}/{name}", weights_only=True)["global_step"] for name in names}
