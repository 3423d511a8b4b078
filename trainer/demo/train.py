"""One training process of the demo. Nothing in the module or the data knows about resuming."""

import argparse
import hashlib
import json
import logging
import os
import signal
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import nn

from restrike import Callback, LightningModule, Trainer, seed_everything
from restrike.compat.lightning import NAMESPACE, pl
from restrike.data import Pipeline, PipelineDataModule, ops, readers
from restrike.data.types import Sample


def random_shift(sample: Sample, rng: np.random.Generator) -> Sample:
    return {**sample, "image": np.roll(sample["image"], rng.integers(-1, 2, size=2), axis=(0, 1))}


class Digits(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(
            *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 4 * 4, 10)),
        )

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(self.net(batch["image"]), batch["label"])

    def validation_step(self, batch: dict[str, torch.Tensor]) -> None:
        correct = self.net(batch["image"]).argmax(dim=1) == batch["label"]
        self.log("accuracy", correct.float().mean(), prog_bar=True, batch_size=len(correct))

    def configure_optimizers(self) -> pl.utilities.types.OptimizerLRScheduler:
        optimizer = torch.optim.AdamW(self.parameters())
        steps = int(self.trainer.estimated_stepping_batches)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Killer(Callback):
    def __init__(self, kill_at: int | None) -> None:
        self.kill_at = kill_at
        self.first: dict[str, int] = {}

    def on_train_batch_start(self, trainer: pl.Trainer, module: LightningModule, batch: object, batch_idx: int) -> None:
        self.first = self.first or {"first_epoch": trainer.current_epoch, "first_batch": batch_idx}
        if trainer.global_step == self.kill_at:
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))


def train(images: Path, output: Path, kill_at: int | None, resume: bool) -> None:
    seed_everything(1 if resume else 0)
    load, normalize = [ops.Decode(), ops.Resize((16, 16))], ops.Normalize([0.3] * 3, [0.4] * 3)
    data = PipelineDataModule(
        train=Pipeline(readers.file(images / "train"), [*load, random_shift, normalize], batch_size=32, shuffle=True),
        val=Pipeline(readers.file(images / "val"), [*load, normalize], batch_size=128),
    )
    killer, saver = Killer(kill_at), pl.callbacks.ModelCheckpoint(output, every_n_train_steps=25, save_last=True)
    callbacks = [killer, pl.callbacks.TQDMProgressBar(refresh_rate=15), saver]
    trainer = Trainer(accelerator="cpu", max_epochs=6, callbacks=callbacks, logger=False, enable_model_summary=False)
    trainer.fit(model := Digits(), datamodule=data, ckpt_path=output / "last.ckpt" if resume else None)
    weights = hashlib.sha256(b"".join(value.numpy().tobytes() for value in model.state_dict().values())).hexdigest()
    result = {"accuracy": trainer.callback_metrics["accuracy"].item(), "weights": weights, **killer.first}
    (output / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("images", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--kill-at", type=int)
    parser.add_argument("--resume", action="store_true")
    logging.getLogger(NAMESPACE).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", ".*(exists and is not empty|LeafSpec|GPU available but not used)")
    torch.set_num_threads(1)  # the model is too small to gain from more
    train(**vars(parser.parse_args()))
