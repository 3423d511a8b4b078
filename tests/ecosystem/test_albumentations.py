"""albumentations keeps generators in each `Compose`, and shares them with the transforms inside."""

from functools import partial

import numpy as np
import pytest
import pytorch_lightning as pl
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset

from restrike import Trainer
from support import sweeps
from support.hidden import EACH_BATCH, Traces
from support.new_process import assert_resumes_in_new_process
from support.runs import BARE

A = pytest.importorskip("albumentations")


def flips():
    return A.Compose([A.HorizontalFlip(), A.OneOf([A.VerticalFlip(p=1), A.RandomRotate90(p=1)])], seed=7)


class Pairs(Dataset):
    def __init__(self):
        self.for_images, self.for_masks = flips(), {"mask": flips()}
        self.noise = A.Compose([A.OneOf([A.GaussNoise(p=1), A.RandomBrightnessContrast(p=1)], p=1)], seed=1)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        pixels = np.arange(12, dtype=np.uint8).reshape(2, 2, 3) * 20
        transforms = self.for_images, self.for_masks["mask"], self.noise
        return [transform(image=pixels)["image"].copy() for transform in transforms]


def nested(workers):
    return DataLoader(ConcatDataset([Subset(Subset(Pairs(), range(12)), range(12))]), 4, num_workers=workers)


@pytest.mark.parametrize("trainer", [sweeps.slow(pl.Trainer), Trainer])
def test_equal_seeds_flip_images_and_masks_alike_in_workers(trainer):
    trainer(max_epochs=1, **BARE).fit(module := Traces(partial(nested, 2)))
    images, masks = ([row for batch in module.trace for row in batch[place]] for place in (0, 1))
    assert images == masks and len(set(map(str, images))) > 2


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_it_resumes_deep_inside_other_data_sets(workers, tmp_path):
    assert_resumes_in_new_process(partial(Traces, partial(nested, workers)), tmp_path, saves=[4], **EACH_BATCH)
