"""Trains a small CNN on a folder of JPEGs, one folder for each class, that a DALI graph loads.

Stop it at any time and run it again: it goes on from its last checkpoint, with the same crops and flips.

    pip install ".[dali]"
    python examples/dali_classifier.py PHOTOS
"""

import argparse
from functools import partial
from pathlib import Path

import torch
from nvidia.dali import fn, pipeline_def
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn

from restrike import LightningModule, Trainer, seed_everything
from restrike.data.dali import DALIPipeline


@pipeline_def
def photos(folder, decoder, shard_id=0, num_shards=1):
    files, labels = fn.readers.file(
        file_root=str(folder), shuffle_after_epoch=True, shard_id=shard_id, num_shards=num_shards, name="Reader"
    )
    images = fn.random_resized_crop(fn.decoders.image(files, device=decoder), size=(32, 32))
    return fn.crop_mirror_normalize(images, mean=[128.0], std=[64.0], mirror=fn.random.coin_flip()), labels


class SmallCNN(LightningModule):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(3, 16, 4, stride=4), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 8 * 8, classes))

    def training_step(self, batch: dict[str, torch.Tensor], batch_idx: int) -> torch.Tensor:
        labels = batch["label"].flatten().long()  # DALI's are int32, of shape [B, 1]
        loss = nn.functional.cross_entropy(self.net(batch["image"]), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def main(arguments: list[str] | None = None) -> Trainer:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, default="runs/dali", help="where checkpoints and logs go")
    parser.add_argument("--decoder", choices=["cpu", "mixed"], default="cpu", help="mixed uses a GPU; untested")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args(arguments)

    seed_everything(0)
    graph = partial(photos, options.folder, options.decoder)
    train = DALIPipeline(graph, output_map=["image", "label"], reader_name="Reader", batch_size=options.batch_size)
    model = SmallCNN(classes=sum(path.is_dir() for path in options.folder.iterdir()))
    every_fifth = ModelCheckpoint(options.out / "checkpoints", every_n_train_steps=5)
    trainer = Trainer(max_steps=options.steps, callbacks=[every_fifth], default_root_dir=options.out)
    trainer.fit(model, train, ckpt_path="auto")
    return trainer


if __name__ == "__main__":
    main()
