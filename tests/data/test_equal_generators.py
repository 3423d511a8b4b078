"""Generators that a data set keeps in step stay in step in workers, as under stock Lightning."""

import random
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, Dataset

from restrike import LightningModule, ResumeWarning, Trainer, seed_everything
from support.runs import BARE, scramble

MAKERS = {
    "NumPy": np.random.default_rng,
    "RandomState": np.random.RandomState,
    "Python": random.Random,
    "torch": lambda seed: torch.Generator().manual_seed(seed),
}


def draw(generator):
    return torch.rand((), generator=generator).item() if isinstance(generator, torch.Generator) else generator.random()


class Transform:
    def __init__(self, generator):
        self.generator = generator

    def __call__(self):
        return draw(self.generator)


def nested(generator, depth=12):
    transform = Transform(generator)
    return transform if depth == 0 else partial(lambda inner: inner(), nested(generator, depth - 1))


PLACES = {
    "a transform": Transform,
    "a closure": lambda generator: lambda: draw(generator),
    "a dict": lambda generator: partial(lambda held: draw(held["mask"]), {"mask": generator}),
    "a helper": lambda generator: partial(lambda held: draw(held.rng), SimpleNamespace(rng=generator)),
    "deep inside": nested,
}


class Pairs(Dataset):
    def __init__(self, make=np.random.default_rng, place=Transform):
        self.image, self.mask, self.other = make(7), place(make(7)), make(8)

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.tensor([draw(self.image), self.mask(), draw(self.other)])


class Collects(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.rows = torch.nn.Parameter(torch.ones(())), []

    def training_step(self, batch):
        self.rows += batch.tolist()
        return self.weight * batch.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def rows_of(dataset, trainer=Trainer, ckpt_path=None, **flags):
    seed_everything(0) if ckpt_path is None else scramble()
    flags = {**BARE, "enable_checkpointing": "callbacks" in flags, **flags}
    trainer(max_epochs=2, **flags).fit(module := Collects(), DataLoader(dataset, 4, num_workers=1), ckpt_path=ckpt_path)
    return module.rows


@pytest.mark.parametrize(
    ("kind", "place"), [*((kind, "a transform") for kind in MAKERS), *(("NumPy", place) for place in list(PLACES)[1:])]
)
def test_equal_generators_draw_alike_and_others_do_not(kind, place):
    for trainer in (pl.Trainer, Trainer):
        images, masks, others = zip(*rows_of(Pairs(MAKERS[kind], PLACES[place]), trainer), strict=True)
        assert images == masks and not set(images) & set(others)
    assert len(set(images)) == 32  # stock Lightning repeats each epoch's draws


def test_they_resume_exactly(tmp_path, recwarn):
    unbroken = rows_of(
        Pairs(), callbacks=[pl.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1)]
    )
    assert rows_of(Pairs(), ckpt_path=tmp_path / "step=3.ckpt") == unbroken[12:]
    assert ResumeWarning not in [warning.category for warning in recwarn]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="the file holds the optimizer state of a newer torch")
def test_a_file_of_a_run_that_seeded_them_apart_says_so():
    with pytest.warns(ResumeWarning, match="Pairs keeps generators in equal states"):
        rows = rows_of(Pairs(), ckpt_path=Path(__file__).with_name("equal_generators_0.1.1.ckpt"))
    assert len(rows) == 20 and all(image == mask for image, mask, _ in rows)
