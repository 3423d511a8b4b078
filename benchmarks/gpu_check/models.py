"""Small networks with the layers whose GPU kernels differ most, and made-up data for them."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from restrike import LightningModule

CLASSES, WORDS, LENGTH = 10, 100, 16


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        first, second = _convolution(inputs, outputs, 3, stride), _convolution(outputs, outputs, 3, 1)
        self.body = nn.Sequential(first, nn.ReLU(), second)
        self.shortcut = _convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.body(x) + self.shortcut(x)).relu()


def _convolution(inputs, outputs, size, stride):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class ResNet(nn.Module):
    """With `width=64`, it has ResNet-18's four stages."""

    def __init__(self, width):
        super().__init__()
        layers = [_convolution(3, width, 3, 2), nn.ReLU(), Block(width, width, 1), Block(width, width, 1)]
        for inputs in (width, 2 * width, 4 * width):
            layers += [Block(inputs, 2 * inputs, 2), Block(2 * inputs, 2 * inputs, 1)]
        self.body, self.head = nn.Sequential(*layers), nn.Sequential(nn.Dropout(0.1), nn.Linear(8 * width, CLASSES))

    def forward(self, batch):
        return self.head(self.body(batch["image"]).mean((2, 3)))  # adaptive pooling has no deterministic backward


class Transformer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, 4 * width), nn.Parameter(torch.randn(LENGTH, 4 * width))
        layers = [nn.TransformerEncoderLayer(4 * width, 4, 8 * width, 0.1, batch_first=True) for _ in range(2)]
        self.body, self.head = nn.Sequential(*layers), nn.Linear(4 * width, CLASSES)

    def forward(self, batch):
        return self.head(self.body(self.words(batch["text"]) + self.places).mean(1))


class LSTM(nn.Module):
    """cuDNN draws the dropout between its two layers."""

    def __init__(self, width):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, width), nn.Linear(width, CLASSES)
        self.body = nn.LSTM(width, width, num_layers=2, dropout=0.3, batch_first=True)

    def forward(self, batch):
        return self.head(self.body(self.words(batch["text"]))[0].mean(1))


class Classifier(LightningModule):
    """Its own code never waits for the device."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def loss(self, batch):
        return nn.functional.cross_entropy(self.net(batch), batch["label"].flatten().long())

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-3)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99), "interval": "step"}]


def loader(count, batch_size, side=32, **options):
    rng = torch.Generator().manual_seed(0)
    images = torch.randn(count, 3, side, side, generator=rng)
    texts = torch.randint(WORDS, (count, LENGTH), generator=rng)
    rows = [
        {"image": image, "text": text, "label": text[0] % CLASSES} for image, text in zip(images, texts, strict=True)
    ]
    return DataLoader(rows, batch_size, **options)


def pipeline(count, batch_size, side=32):
    from restrike.data import Pipeline, ops, readers

    rng = np.random.default_rng(0)
    image, label = rng.integers(0, 256, (count, side, side, 3), np.uint8), rng.integers(0, CLASSES, count)
    steps = [ops.RandomFlip(), ops.Normalize((0.5, 0.4, 0.3), (0.2, 0.3, 0.4))]
    return Pipeline(readers.arrays(image=image, label=label), steps, batch_size=batch_size, shuffle=True, num_threads=2)


def photos(folder, count):
    """A folder of JPEGs for each of two classes, of ImageNet's usual size in pixels: shapes, with grain on top."""
    import cv2

    rng, root = np.random.default_rng(0), folder / f"photos{count}"
    for number in range(0 if root.exists() else count):
        shapes = cv2.resize(rng.integers(0, 216, (24, 32, 3), np.uint8), (500, 375), interpolation=cv2.INTER_CUBIC)
        (root / str(number % 2)).mkdir(parents=True, exist_ok=True)
        pixels = cv2.add(shapes, rng.integers(0, 24, shapes.shape, np.uint8))
        cv2.imwrite(str(root / str(number % 2) / f"{number}.jpg"), pixels)
    return str(root)
