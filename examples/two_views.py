"""Learns from two random views of each image and no labels, as SimCLR does.

    python examples/two_views.py FOLDER

Stop it at any time and run the same command again: it goes on exactly.
"""

import argparse
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn

from restrike import LightningModule, Trainer, seed_everything
from restrike.data import Pipeline, ops, readers


def random_blur(sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    if rng.random() < 0.5:
        sample["image"] = cv2.GaussianBlur(sample["image"], (0, 0), rng.uniform(0.1, 2))
    return sample


class SimCLR(LightningModule):
    def __init__(self, temperature: float = 0.2) -> None:
        super().__init__()
        self.temperature = temperature
        self.encoder = nn.Sequential()
        for before, after in ((3, 16), (16, 32), (32, 64)):
            self.encoder.extend([nn.Conv2d(before, after, 3, stride=2, padding=1), nn.BatchNorm2d(after), nn.ReLU()])
        self.head = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 32))

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        views = batch["image"].flatten(0, 1)  # From [rows, 2, 3, height, width]: the two of an image are neighbours.
        points = nn.functional.normalize(self.head(self.encoder(views).mean((2, 3))))
        similarity = (points @ points.T / self.temperature).fill_diagonal_(-torch.inf)
        loss = nn.functional.cross_entropy(similarity, torch.arange(len(views), device=self.device) ^ 1)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def main(arguments: list[str] | None = None) -> SimCLR:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="it holds folders of images")
    parser.add_argument("--out", type=Path, default="runs/two-views", help="where checkpoints and logs go")
    parser.add_argument("--size", type=int, default=96, help="the side of the network's input")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--max-steps", type=int, default=-1)
    parser.add_argument("--save-every", type=int, default=20, help="steps between checkpoints")
    options = parser.parse_args(arguments)

    view = [
        ops.RandomResizedCrop(options.size, scale=(0.2, 1)),
        ops.RandomFlip(),
        ops.ColorJitter(0.4, 0.4, 0.4),
        random_blur,
        ops.Normalize(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
    ]
    steps = [ops.Decode(), ops.Views(view, 2)]
    train = Pipeline(readers.file(options.folder), steps, batch_size=options.batch_size, shuffle=True)

    seed_everything(0)
    model = SimCLR()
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
