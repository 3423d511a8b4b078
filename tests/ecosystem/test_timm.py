"""A tiny ViT with stochastic depth, under timm's augmentation, mixup, optimizer, scheduler and weight average."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from support.hidden import EACH_BATCH, Fits
from support.new_process import assert_resumes_in_new_process

timm = pytest.importorskip("timm")
Image = pytest.importorskip("PIL.Image")
pytestmark = pytest.mark.slow


class Photos(Dataset):
    def __init__(self):
        self.transform = timm.data.create_transform(16, is_training=True, auto_augment="rand-m9-mstd0.5", re_prob=0.5)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        pixels = np.random.default_rng(index).integers(0, 256, (24, 24, 3), np.uint8)
        return self.transform(Image.fromarray(pixels)), index % 3


def vit():
    sizes = {"img_size": 16, "patch_size": 8, "embed_dim": 8, "depth": 2, "num_heads": 2}
    return timm.models.VisionTransformer(num_classes=3, drop_path_rate=0.3, **sizes)


class Classifier(Fits):
    def __init__(self, workers):
        super().__init__(lambda: DataLoader(Photos(), 4, shuffle=True, num_workers=workers), vit, self.mixed_loss)
        self.mixup, self.average = timm.data.Mixup(0.8, 1.0, num_classes=3), timm.utils.ModelEmaV3(self.net, 0.9)

    def mixed_loss(self, net, batch):
        images, targets = self.mixup(*batch)
        return torch.nn.functional.cross_entropy(net(images), targets)

    def on_before_zero_grad(self, optimizer):
        self.average.update(self.net, self.global_step)

    def configure_optimizers(self):
        from timm.optim import create_optimizer_v2
        from timm.scheduler import CosineLRScheduler

        optimizer = create_optimizer_v2(self.net, "lamb", lr=0.01, weight_decay=0.1)
        return [optimizer], [{"scheduler": CosineLRScheduler(optimizer, 6, warmup_t=2), "interval": "step"}]

    def lr_scheduler_step(self, scheduler, metric):
        scheduler.step(self.global_step)


@pytest.mark.parametrize("workers", [0, 2])
def test_it_resumes(workers, tmp_path):
    assert_resumes_in_new_process(partial(Classifier, workers), tmp_path, saves=[4], **EACH_BATCH)
