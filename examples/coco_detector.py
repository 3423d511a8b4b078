"""Trains a small detector on COCO data. Stop it at any time and run the same command again: it goes on exactly.

    python examples/coco_detector.py IMAGE_FOLDER ANNOTATIONS.json

The image is a grid of cells. A cell predicts the class and the box of the object whose centre it holds.
"""

import argparse
import itertools
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn

from restrike import LightningModule, Trainer, seed_everything
from restrike.data import Pipeline, PipelineDataModule, ops, readers

WIDTHS = (3, 16, 32, 64, 96)


class Detector(LightningModule):
    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.network = nn.Sequential()
        for channels in itertools.pairwise(WIDTHS):
            self.network.extend([nn.Conv2d(*channels, 5, stride=2, padding=2), nn.GroupNorm(8, channels[1]), nn.SiLU()])
        self.network.append(nn.Conv2d(WIDTHS[-1], 4 + num_classes, 3, padding=1))

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """For each cell, a box as normalised xyxy, and a logit for each class."""
        cells = self.network(images).permute(0, 2, 3, 1)
        steps = (torch.arange(cells.shape[1], device=self.device) + 0.5) / cells.shape[1]
        centres = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), dim=-1)
        reach = (cells[..., :4] - 2).sigmoid()
        # The offset starts every cell off as background, which most of them are.
        return torch.cat([centres - reach[..., :2], centres + reach[..., 2:]], dim=-1), cells[..., 4:] - 5

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        predicted_boxes, logits = self(batch["image"])
        real = (batch["labels"] >= 0) & ~batch["iscrowd"]  # Padding has the label -1.
        image, boxes, labels = real.nonzero()[:, 0], batch["boxes"][real], batch["labels"][real]
        side = logits.shape[1]
        column, row = ((boxes[:, :2] + boxes[:, 2:]) / 2 * side).long().clamp(max=side - 1).T
        present = torch.zeros_like(logits)
        present[image, row, column, labels] = 1
        class_loss = nn.functional.binary_cross_entropy_with_logits(logits, present, reduction="sum")
        box_loss = (predicted_boxes[image, row, column] - boxes).abs().sum()
        loss = (class_loss + 5 * box_loss) / max(len(boxes), 1)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(self.parameters(), lr=2e-3)


def main(arguments: list[str] | None = None) -> Detector:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", type=Path)
    parser.add_argument("annotations", type=Path)
    for name, default in {"--size": 192, "--batch-size": 8, "--epochs": 30, "--max-steps": -1}.items():
        parser.add_argument(name, type=int, default=default)
    parser.add_argument("--save-every", type=int, default=20, help="steps between checkpoints")
    parser.add_argument("--out", type=Path, default="runs/detector", help="where checkpoints and logs go")
    options = parser.parse_args(arguments)

    coco = readers.coco(options.images, options.annotations, box_format="normalized_xyxy", contiguous_labels=True)
    augment = [ops.RandomResizedCrop(options.size, scale=(0.5, 1)), ops.RandomFlip()]
    steps = [ops.Decode(), *augment, ops.Normalize(mean=0.45, std=0.25)]
    data = PipelineDataModule(train=Pipeline(coco, steps, batch_size=options.batch_size, shuffle=True))

    seed_everything(0)
    model = Detector(len(coco.classes))
    checkpoints = ModelCheckpoint(options.out / "checkpoints", every_n_train_steps=options.save_every)
    limits = {"max_epochs": options.epochs, "max_steps": options.max_steps}
    trainer = Trainer(**limits, deterministic=True, default_root_dir=options.out, callbacks=[checkpoints])
    trainer.fit(model, datamodule=data, ckpt_path="auto")
    return model


if __name__ == "__main__":
    main()
