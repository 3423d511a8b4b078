"""Rates as ratios to a peer. The two take turns, so that a change in the machine's load falls on both."""

import gc
import statistics
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
from common import BARE, quietly
from gpu_check import models

import restrike


def compared(setting, ours, peer, theirs, unit):
    pairs = [(ours(), theirs()) for _ in range(setting.size(3, 1))]
    mine, other = map(statistics.median, zip(*pairs, strict=True))
    ratios = [first / second for first, second in pairs]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    return f"{statistics.median(ratios):.2f} x {peer} ({spread}); {mine:.0f} and {other:.0f} {unit}"


class Stopwatch(pl.Callback):
    """Times the batches after the first fifth, until the device has done them."""

    def __init__(self, backend, steps):
        self.backend, self.marks, self.times = backend, (steps // 5, steps - 1), []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx in self.marks:
            self.backend.synchronize()
            self.times.append(time.perf_counter())

    def rate(self):
        return (self.marks[1] - self.marks[0]) / (self.times[1] - self.times[0])


class Linear(torch.nn.Linear):
    def forward(self, batch):
        return super().forward(batch["image"].flatten(1))


def steps_per_second(setting, make_net, side, steps):
    batch = next(iter(models.loader(setting.size(64, 4), 64, side)))
    data = torch.utils.data.DataLoader([batch] * steps, batch_size=None)

    def rate(trainer_class):
        watch = Stopwatch(getattr(torch, setting.device), steps)
        flags = {
            **BARE,
            **setting.hardware,
            "logger": pl.loggers.CSVLogger(setting.folder),
            "enable_progress_bar": True,
        }
        with quietly():
            trainer_class(max_epochs=1, callbacks=[watch], **flags).fit(models.Classifier(make_net()), data)
        return watch.rate()

    return compared(setting, partial(rate, restrike.Trainer), "Lightning", partial(rate, pl.Trainer), "steps/s")


class Photos(torch.utils.data.Dataset):
    """The usual ImageNet recipe, with OpenCV."""

    def __init__(self, folder):
        self.paths = sorted(map(str, Path(folder).glob("*/*.jpg")))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        import cv2
        from image_loaders import MEAN, SIDE, STD

        cv2.setNumThreads(0)
        image, rng = cv2.imread(self.paths[index]), np.random.default_rng()
        area, ratio = rng.uniform(0.08, 1) * image[..., 0].size, (4 / 3) ** rng.uniform(-1, 1)
        size = np.minimum(np.sqrt([area / ratio, area * ratio]).astype(int), image.shape[:2])
        top, left = rng.integers(0, image.shape[:2] - size + 1)
        crop = cv2.resize(image[top : top + size[0], left : left + size[1]], (SIDE, SIDE))
        crop = cv2.cvtColor(cv2.flip(crop, 1) if rng.random() < 0.5 else crop, cv2.COLOR_BGR2RGB)
        planes = torch.from_numpy(crop).permute(2, 0, 1).contiguous().float()
        return planes.sub_(255 * torch.tensor(MEAN)[:, None, None]).div_(255 * torch.tensor(STD)[:, None, None])


def loader_batches(setting, folder, rows, threads):
    gc.collect()  # a forked worker may abort if it frees an earlier check's GPU tensors
    photos = Photos(folder)
    endless = torch.utils.data.RandomSampler(photos, num_samples=10**9)
    options = {"sampler": endless, "num_workers": threads, "pin_memory": setting.on_gpu}
    for images in torch.utils.data.DataLoader(photos, rows, **options):
        yield images.to(setting.device, non_blocking=True)


def images_per_second(setting, peer):
    """Decoded, cropped to 224, flipped and normalised to float32, with as many threads or workers each."""
    from image_loaders import dali_batches, restrike_batches, training_pipeline

    from restrike.data.threads import default_threads

    rows, threads = setting.size(64, 4), min(default_threads(1), 8)
    folder, backend = models.photos(setting.folder, setting.size(512, 8)), getattr(torch, setting.device)

    def rate(batches):
        for _ in range(2 * threads + 6):  # more than any has loaded ahead during the other's turn
            next(batches)
        backend.synchronize()
        began, count = time.perf_counter(), 0
        while count < 2 * threads or time.perf_counter() - began < setting.size(2, 0):
            next(batches)
            count += 1
        backend.synchronize()
        return rows * count / (time.perf_counter() - began)

    ours = restrike_batches(training_pipeline(folder, rows, threads), setting.device)
    dali = dali_batches(folder, rows, threads, gpu=setting.size(0, None))
    with closing(dali if peer == "DALI" else loader_batches(setting, folder, rows, threads)) as theirs, closing(ours):
        next(theirs)  # first, so that workers fork before there are threads
        return compared(setting, partial(rate, ours), peer, partial(rate, theirs), f"images/s on {threads} threads")


def checks(setting):
    tiny, resnet = partial(Linear, 3 * 4 * 4, models.CLASSES), partial(models.ResNet, setting.size(64, 2))
    return {
        "steps of one small layer": partial(steps_per_second, setting, tiny, 4, setting.size(500, 10)),
        "steps of a ResNet-18 at 64 x 64": partial(steps_per_second, setting, resnet, 64, setting.size(50, 5)),
        "images into the GPU, beside a DataLoader": partial(images_per_second, setting, "a DataLoader"),
        "images into the GPU, beside DALI": partial(images_per_second, setting, "DALI"),
    }
