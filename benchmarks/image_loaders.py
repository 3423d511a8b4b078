"""Endless batches of augmented images from Restrike and its peers. Each gives float32 [batch, 3, side, side].

For files the recipe is: decode, random resized crop, flip, normalise. For arrays: pad by 4, random crop, flip,
normalise.
"""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from restrike.data import Pipeline, ops, readers

MEAN, STD, SIDE = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 224


def training_pipeline(
    folder: str, batch_size: int, threads: int | None, cache_bytes: int = 0, side: int = SIDE
) -> Pipeline:
    steps = [
        ops.Decode(cache_bytes=cache_bytes),
        ops.RandomResizedCrop(side),
        ops.RandomFlip(),
        ops.Normalize(MEAN, STD),
    ]
    return Pipeline(
        readers.file(folder), steps, batch_size=batch_size, shuffle=True, num_threads=threads, last_batch="drop"
    )


def restrike_batches(pipeline: Pipeline, device: str | None = None) -> Iterator[Any]:
    with pipeline.iterator(device=device) as iterator:
        while True:
            for batch in iterator:
                yield batch["image"]


def dali_batches(folder: str, batch_size: int, threads: int, gpu: int | None = None, side: int = SIDE) -> Iterator[Any]:
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=batch_size, num_threads=threads, device_id=gpu, seed=0)
    def graph() -> Any:
        files, labels = fn.readers.file(file_root=folder, random_shuffle=True)
        crops = fn.decoders.image_random_crop(files, device="cpu" if gpu is None else "mixed")
        images = fn.resize(crops, size=[side, side])
        mean, std = ([255 * value for value in values] for values in (MEAN, STD))
        mirror = fn.random.coin_flip()
        return fn.crop_mirror_normalize(images, dtype=types.FLOAT, mean=mean, std=std, mirror=mirror), labels

    pipeline = graph()
    pipeline.build()
    while True:
        yield pipeline.run()[0]  # Left in DALI's own buffers, which spares it the copy to torch.


def torchvision_batches(folder: str, batch_size: int, workers: int, side: int = SIDE) -> Iterator[Any]:
    import torch
    from torchvision import datasets, io
    from torchvision.transforms import v2

    steps = [v2.RandomResizedCrop(side), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)]
    dataset = datasets.ImageFolder(
        folder,
        v2.Compose([*steps, v2.Normalize(MEAN, STD, inplace=True)]),
        loader=lambda path: io.decode_image(path, mode=io.ImageReadMode.RGB),
    )
    return _loaded(dataset, batch_size, workers)


def grain_batches(folder: str, batch_size: int, workers: int, side: int = SIDE) -> Iterator[Any]:
    """Grain has no image ops, so it runs `_with_opencv`."""
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    files = grain.MapDataset.source(_files(folder)).seed(0).shuffle().repeat()
    images = files.random_map(partial(_with_opencv, side=side)).to_iter_dataset(grain.ReadOptions(num_threads=0))
    return iter(images.batch(batch_size).mp_prefetch(grain.MultiprocessingOptions(num_workers=workers)))


def spdl_batches(folder: str, batch_size: int, threads: int, side: int = SIDE) -> Iterator[Any]:
    """SPDL's threads run `_with_opencv`, since its own decoder needs FFmpeg on the system. Each makes whole batches."""
    from spdl.pipeline import PipelineBuilder

    files, rng = _files(folder), np.random.default_rng(0)

    def load(seed: int) -> np.ndarray:
        own = np.random.default_rng(seed)
        return np.stack([_with_opencv(files[index], own, side) for index in own.integers(len(files), size=batch_size)])

    seeds = iter(lambda: int(rng.integers(2**32)), None)
    pipeline = (
        PipelineBuilder().add_source(seeds).pipe(load, concurrency=threads).add_sink(2).build(num_threads=threads)
    )
    with pipeline.auto_stop():
        yield from pipeline


def restrike_array_batches(batch_size: int) -> Iterator[Any]:
    images, labels = _cifar_like()
    steps = [ops.Pad(40, centered=True), ops.RandomCrop(32), ops.RandomFlip(), ops.Normalize(MEAN, STD)]
    reader = readers.arrays(image=images, label=labels)
    return restrike_batches(Pipeline(reader, steps, batch_size=batch_size, shuffle=True, last_batch="drop"))


def torchvision_array_batches(batch_size: int, workers: int) -> Iterator[Any]:
    """torchvision's own CIFAR10 class, with the usual transforms."""
    from torchvision import datasets, transforms

    dataset = datasets.CIFAR10.__new__(datasets.CIFAR10)  # Its constructor wants the real files.
    images, labels = _cifar_like()
    dataset.data, dataset.targets, dataset.target_transform = images, labels.tolist(), None
    steps = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    dataset.transform = transforms.Compose([*steps, transforms.Normalize(MEAN, STD, inplace=True)])
    return _loaded(dataset, batch_size, workers)


def _loaded(dataset: Any, batch_size: int, workers: int) -> Iterator[Any]:
    from torch.utils.data import DataLoader, RandomSampler

    # One endless epoch, or a small folder would charge it for a restart every few batches.
    sampler = RandomSampler(dataset, num_samples=10**9)
    loader = DataLoader(dataset, batch_size, sampler=sampler, num_workers=workers, multiprocessing_context="fork")
    return (images for images, _ in loader)


def _cifar_like() -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.integers(0, 256, (50_000, 32, 32, 3), np.uint8), rng.integers(0, 10, 50_000)


def _files(folder: str) -> list[str]:
    return sorted(map(str, Path(folder).glob("*/*")))


def _with_opencv(path: str, rng: np.random.Generator, side: int) -> np.ndarray:
    """The recipe as a user would write it. Its resize does not antialias, which is less work than the others do."""
    import cv2

    cv2.setNumThreads(0)
    image = cv2.imread(path)
    rows, columns = image.shape[:2]
    area, ratio = rows * columns * rng.uniform(0.08, 1), (4 / 3) ** rng.uniform(-1, 1)
    height, width = min(rows, round(math.sqrt(area / ratio))), min(columns, round(math.sqrt(area * ratio)))
    top, left = rng.integers(rows - height + 1), rng.integers(columns - width + 1)
    image = cv2.resize(image[top : top + height, left : left + width], (side, side))
    if rng.random() < 0.5:
        image = cv2.flip(image, 1)
    planes = np.array(cv2.split(image)[::-1], np.float32)
    planes -= 255 * np.float32(MEAN)[:, None, None]
    planes /= 255 * np.float32(STD)[:, None, None]
    return planes
