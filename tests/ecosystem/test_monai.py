"""MONAI's transforms each keep a RandomState, and its batches are a subclass of Tensor."""

from functools import partial

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, Dataset

from restrike import Trainer
from support.hidden import EACH_BATCH, Fits, Traces
from support.new_process import assert_resumes_in_new_process
from support.runs import BARE

monai = pytest.importorskip("monai")
pytestmark = pytest.mark.slow

IMAGES = list(torch.arange(12 * 16.0).reshape(12, 1, 4, 4) / 100)


def flips():
    transforms = monai.transforms
    return transforms.Compose([transforms.RandFlip(0.5, 0), transforms.RandRotate90(0.5)]).set_random_state(7)


class Pairs(Dataset):
    def __init__(self):
        self.for_images, self.for_masks = flips(), flips()

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.for_images(IMAGES[0]).as_tensor(), self.for_masks(IMAGES[0]).as_tensor()


def arrays():
    return monai.data.ArrayDataset([IMAGES[0]] * 12, flips(), [IMAGES[0]] * 12, flips())


@pytest.mark.parametrize("trainer", [pl.Trainer, Trainer])
@pytest.mark.parametrize("data", [Pairs, arrays])
def test_equal_seeds_flip_images_and_masks_alike_in_workers(data, trainer):
    trainer(max_epochs=1, **BARE).fit(module := Traces(lambda: DataLoader(data(), 4, num_workers=2)))
    images, masks = ([row for batch in module.trace for row in batch[place]] for place in (0, 1))
    assert images == masks and len(set(map(str, images))) > 2


def loader(workers):
    transforms = monai.transforms
    noisy = transforms.Compose([transforms.RandFlipd("image", 0.5), transforms.RandGaussianNoised("image", 1.0)])
    rows = monai.data.Dataset([{"image": image} for image in IMAGES], noisy.set_random_state(0))
    both = monai.data.ZipDataset([rows, arrays()])
    return monai.data.DataLoader(both, batch_size=4, shuffle=True, num_workers=workers)


def loss(net, batch):
    value = (net(batch[0]["image"]) - batch[1]).square().mean()
    assert isinstance(value, monai.data.MetaTensor)
    return value


@pytest.mark.parametrize("workers", [0, 2])
def test_it_resumes_with_a_logged_metatensor(workers, tmp_path):
    module = partial(Fits, partial(loader, workers), partial(torch.nn.Conv2d, 1, 1, 1), loss)
    assert_resumes_in_new_process(module, tmp_path, saves=[4], **EACH_BATCH)
    assert b"monai.data.meta_tensor" not in (tmp_path / "unbroken" / "4.ckpt").read_bytes()
