"""Trains a small classifier with an IPU's batching. Run it again and it goes on from its last checkpoint.

    python examples/ipu_classifier.py --executor host
    python examples/ipu_classifier.py --executor poptorch --ipus 4

The first needs no IPU. The second needs Graphcore's SDK, and has never run on IPU hardware.
"""

import argparse

import numpy as np
import torch
import torchmetrics
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn

from restrike import LightningModule, Trainer, seed_everything
from restrike.data import Pipeline, readers
from restrike.plugins import IPUPlugin


class Classifier(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=2)

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        loss = nn.functional.cross_entropy(self.net(batch["point"]), batch["label"])  # of one micro-batch
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: dict[str, torch.Tensor]) -> None:
        self.accuracy.update(self.net(batch["point"]), batch["label"])
        self.log("accuracy", self.accuracy, prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.03)


def points(count: int, seed: int) -> Pipeline:
    """Points in the plane, labelled by whether they lie outside a circle."""
    point = np.random.default_rng(seed).normal(size=(count, 2)).astype(np.float32)
    label = (np.linalg.norm(point, axis=1) > 1.2).astype(np.int64)
    return Pipeline(readers.arrays(point=point, label=label), batch_size=8)


def main(arguments: list[str] | None = None) -> Trainer:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--executor", choices=["poptorch", "host"], default="poptorch")
    parser.add_argument("--ipus", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--out", default="runs/ipu", help="where checkpoints and logs go")
    options = parser.parse_args(arguments)

    seed_everything(0)
    # With 2 IPUs a host batch has 8 x 4 x 2 x 2 = 128 rows, and makes 4 updates.
    trainer = Trainer(
        ipus=options.ipus,
        accumulate_grad_batches=2,
        plugins=[IPUPlugin(device_iterations=4, executor=options.executor)],
        max_epochs=options.epochs,
        log_every_n_steps=4,
        default_root_dir=options.out,
        callbacks=[ModelCheckpoint(every_n_train_steps=10)],
    )
    trainer.fit(Classifier(), points(1024, seed=0).replace(shuffle=True), points(300, seed=1), ckpt_path="auto")
    return trainer


if __name__ == "__main__":
    main()
