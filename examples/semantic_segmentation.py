"""Trains a small network to give each pixel its class. Stop it at any time; the same command goes on exactly.

    python examples/semantic_segmentation.py IMAGE_FOLDER MASK_FOLDER --classes 21

A mask has its image's name, and holds a class from 0 for each pixel, or 255 where there is none, as in Pascal VOC.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn

from restrike import LightningModule, Trainer, seed_everything
from restrike.data import Pipeline, PipelineDataModule, ops, readers

IGNORE = 255


def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, padding=1), nn.GroupNorm(4, outputs), nn.SiLU())


class Segmenter(LightningModule):
    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.fine = block(3, 16)
        self.coarse = nn.Sequential(block(16, 32, 2), block(32, 64, 2), block(64, 16))
        self.head = nn.Sequential(block(32, 16), nn.Conv2d(16, num_classes, 1))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        fine = self.fine(images)
        coarse = nn.functional.interpolate(self.coarse(fine), fine.shape[2:])
        return self.head(torch.cat([fine, coarse], dim=1))

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        # One row for each pixel, since torch has no deterministic GPU kernel for the loss of whole images.
        logits, classes = self(batch["image"]).movedim(1, -1).flatten(0, 2), batch["mask"].flatten().long()
        labelled = (classes != IGNORE).sum().clamp(min=1)  # A crop may have no labelled pixel.
        loss = nn.functional.cross_entropy(logits, classes, ignore_index=IGNORE, reduction="sum") / labelled
        self.log_dict({"loss": loss, "accuracy": (logits.argmax(1) == classes).sum() / labelled}, prog_bar=True)
        return loss

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(self.parameters(), lr=5e-3)


def main(arguments: list[str] | None = None) -> Segmenter:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", type=Path)
    parser.add_argument("masks", type=Path)
    parser.add_argument("--list", type=Path, help="a text file with the names to train on")
    for name, default in {"--classes": 21, "--size": 128, "--batch-size": 8, "--epochs": 30, "--max-steps": -1}.items():
        parser.add_argument(name, type=int, default=default)
    parser.add_argument("--save-every", type=int, default=20, help="steps between checkpoints")
    parser.add_argument("--out", type=Path, default="runs/segmenter", help="where checkpoints and logs go")
    options = parser.parse_args(arguments)

    reader, size = readers.segmentation(options.images, options.masks, options.list, ignore=IGNORE), options.size
    augment = [ops.Resize(longer_side=size * 5 // 4), ops.Pad(size), ops.RandomCrop(size), ops.RandomFlip()]
    steps = [ops.Decode(), *augment, ops.Normalize(mean=0.45, std=0.25)]
    data = PipelineDataModule(train=Pipeline(reader, steps, batch_size=options.batch_size, shuffle=True))

    seed_everything(0)
    model = Segmenter(options.classes)
    checkpoints = ModelCheckpoint(options.out / "checkpoints", every_n_train_steps=options.save_every)
    limits = {"max_epochs": options.epochs, "max_steps": options.max_steps}
    trainer = Trainer(**limits, deterministic=True, default_root_dir=options.out, callbacks=[checkpoints])
    trainer.fit(model, datamodule=data, ckpt_path="auto")
    return model


if __name__ == "__main__":
    main()
