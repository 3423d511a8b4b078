"""Trains a classifier from tar shards with RandAugment, MixUp and class balance. It needs torchvision.

    python examples/tar_classifier.py "shards/train-{000..127}.tar" --classes 10

Each sample of a shard has an image and a `.cls` file. Stop it at any time and run the same command again: it goes on
exactly.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn
from torchvision.transforms import v2

from restrike import LightningModule, Trainer, seed_everything
from restrike.data import Pipeline, ops, readers


class Classifier(LightningModule):
    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.network = nn.Sequential()
        for before, after in ((3, 16), (16, 32), (32, 64)):
            self.network.extend([nn.Conv2d(before, after, 3, stride=2, padding=1), nn.BatchNorm2d(after), nn.ReLU()])
        self.network.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1), nn.Linear(64, num_classes)])

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        # After MixUp, each label is a row of class probabilities.
        loss = nn.functional.cross_entropy(self.network(batch["image"]), batch["label"])
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def main(arguments: list[str] | None = None) -> Classifier:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shards", help="a path or URL, with braces or a glob")
    parser.add_argument("--classes", type=int, required=True)
    parser.add_argument("--out", type=Path, default="runs/tar-classifier", help="where checkpoints and logs go")
    parser.add_argument("--size", type=int, default=96, help="the side of the network's input")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--workers", type=int, help="worker processes; by default the pipeline chooses")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--max-steps", type=int, default=-1)
    parser.add_argument("--save-every", type=int, default=20, help="steps between checkpoints")
    options = parser.parse_args(arguments)

    train = Pipeline(
        readers.balanced(readers.tar(options.shards)),
        [
            ops.Decode(),
            ops.RandomResizedCrop(options.size),
            ops.RandomFlip(),
            ops.Transform(v2.RandAugment(), takes="pil"),
            ops.Normalize(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
        ],
        batch_size=options.batch_size,
        shuffle=True,
        num_workers=options.workers,
        collate=v2.MixUp(alpha=0.2, num_classes=options.classes),
    )

    seed_everything(0)
    model = Classifier(options.classes)
    Trainer(
        max_epochs=options.epochs,
        max_steps=options.max_steps,
        deterministic=True,
        default_root_dir=options.out,
        callbacks=[ModelCheckpoint(options.out / "checkpoints", every_n_train_steps=options.save_every)],
    ).fit(model, train, ckpt_path="auto")
    return model


if __name__ == "__main__":
    main()
