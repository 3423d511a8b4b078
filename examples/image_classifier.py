"""Trains a small image classifier. Stop it at any time and run the same command again: it goes on exactly.

    python examples/image_classifier.py TRAIN_FOLDER [--val VAL_FOLDER]

Each folder has a folder of images per class.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn

from restrike import LightningModule, Trainer, seed_everything
from restrike.data import Pipeline, PipelineDataModule, ops, readers

NORMALIZE = ops.Normalize(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


class Classifier(LightningModule):
    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.features = nn.Sequential()
        for before, after in ((3, 16), (16, 32), (32, 64), (64, 128)):
            self.features.extend([nn.Conv2d(before, after, 3, stride=2, padding=1), nn.BatchNorm2d(after), nn.ReLU()])
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(128, num_classes))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.features(images).mean((2, 3)))

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        loss = nn.functional.cross_entropy(self(batch["image"]), batch["label"])
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: dict[str, torch.Tensor]) -> None:
        correct = self(batch["image"]).argmax(1) == batch["label"]
        self.log("accuracy", correct.float().mean(), prog_bar=True, batch_size=len(correct))

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def main(arguments: list[str] | None = None) -> Classifier:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", type=Path)
    parser.add_argument("--val", type=Path)
    parser.add_argument("--out", type=Path, default="runs/image-classifier", help="where checkpoints and logs go")
    parser.add_argument("--size", type=int, default=96, help="the side of the network's input")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--max-steps", type=int, default=-1)
    parser.add_argument("--save-every", type=int, default=20, help="steps between checkpoints")
    options = parser.parse_args(arguments)

    photos = readers.file(options.train)
    augment = [ops.RandomResizedCrop(options.size), ops.RandomFlip(), ops.ColorJitter(0.2, 0.2, 0.2)]
    decode = ops.Decode(cache_bytes=2**30)
    train = Pipeline(photos, [decode, *augment, NORMALIZE], batch_size=options.batch_size, shuffle=True)
    val = None
    if options.val:
        held_out = readers.file(options.val)
        if differing := sorted(set(held_out.classes) ^ set(photos.classes)):  # Labels would name other classes.
            parser.error(f"only one of the two folders has the classes {differing}. Add them, even as empty folders.")
        middle = [ops.Resize(shorter_side=options.size * 8 // 7), ops.CenterCrop(options.size)]
        val = Pipeline(held_out, [decode, *middle, NORMALIZE], batch_size=options.batch_size)

    seed_everything(0)
    model = Classifier(len(photos.classes))
    trainer = Trainer(
        max_epochs=options.epochs,
        max_steps=options.max_steps,
        deterministic=True,
        default_root_dir=options.out,
        callbacks=[ModelCheckpoint(options.out / "checkpoints", every_n_train_steps=options.save_every)],
    )
    trainer.fit(model, datamodule=PipelineDataModule(train=train, val=val), ckpt_path="auto")
    trainer.save_checkpoint(options.out / "checkpoints" / "final.ckpt")  # The last step may lie between two saves.
    return model


if __name__ == "__main__":
    main()
