"""Images per second of the usual ImageNet training pipeline, beside NVIDIA DALI's and torchvision's on the CPU.

    python benchmarks/image_throughput.py FOLDER

FOLDER has a folder of JPEGs per class. Each contender decodes, takes a random resized crop of 224, flips, and
normalises to float32. They take turns, so that a change in the machine's load falls on all of them.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from common import report_rounds

from restrike.data import Pipeline, ops, readers

MEAN, STD, SIDE = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 224
# More than any contender loads ahead, so that none is credited with work done during another's turn.
UNTIMED_BATCHES = 6
COMPARISONS = (("Restrike", "DALI", 1.3), ("Restrike", "torchvision", 1.5), ("Restrike, warm cache", "DALI", 4))


def training_pipeline(folder: str, batch_size: int, threads: int, cache_bytes: int = 0) -> Pipeline:
    steps = [
        ops.Decode(cache_bytes=cache_bytes),
        ops.RandomResizedCrop(SIDE),
        ops.RandomFlip(),
        ops.Normalize(MEAN, STD),
    ]
    return Pipeline(
        readers.file(folder), steps, batch_size=batch_size, shuffle=True, num_threads=threads, last_batch="drop"
    )


def restrike_batches(pipeline: Pipeline, device: str | None = None) -> Iterator[torch.Tensor]:
    with pipeline.iterator(device=device) as iterator:
        while True:
            for batch in iterator:
                yield batch["image"]


def dali_batches(folder: str, batch_size: int, threads: int, gpu: int | None = None) -> Iterator[Any]:
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=batch_size, num_threads=threads, device_id=gpu, seed=0)
    def graph() -> Any:
        files, labels = fn.readers.file(file_root=folder, random_shuffle=True)
        crops = fn.decoders.image_random_crop(files, device="cpu" if gpu is None else "mixed")
        images = fn.resize(crops, size=[SIDE, SIDE])
        mean, std = ([255 * value for value in values] for values in (MEAN, STD))
        mirror = fn.random.coin_flip()
        return fn.crop_mirror_normalize(images, dtype=types.FLOAT, mean=mean, std=std, mirror=mirror), labels

    pipeline = graph()
    pipeline.build()
    while True:
        yield pipeline.run()[0]  # Left in DALI's own buffers, which spares it the copy to torch.


def torchvision_batches(folder: str, batch_size: int, threads: int) -> Iterator[torch.Tensor]:
    from torchvision import datasets, io
    from torchvision.transforms import v2

    steps = [v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)]
    dataset = datasets.ImageFolder(
        folder,
        v2.Compose([*steps, v2.Normalize(MEAN, STD, inplace=True)]),
        loader=lambda path: io.decode_image(path, mode=io.ImageReadMode.RGB),
    )
    # One endless epoch, or a small folder would charge it for a restart every few batches.
    sampler = torch.utils.data.RandomSampler(dataset, num_samples=10**9)
    loader = torch.utils.data.DataLoader(
        dataset, batch_size, sampler=sampler, num_workers=threads, multiprocessing_context="fork"
    )
    for images, _ in loader:
        yield images


def batches_per_second(batches: Iterator[Any], count: int, finish: Callable[[], None] = lambda: None) -> float:
    for _ in range(UNTIMED_BATCHES):
        next(batches)
    finish()
    start = time.perf_counter()
    for _ in range(count):
        next(batches)
    finish()
    return count / (time.perf_counter() - start)


def parse_arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=50)
    parser.add_argument("--batches", type=int, default=24, help="timed batches in each turn")
    parser.add_argument("--rounds", type=int, default=11)
    return parser.parse_args()


def main() -> None:
    options = parse_arguments(__doc__)
    settings = options.folder, options.batch_size, options.threads
    cached = training_pipeline(*settings, cache_bytes=4 * 2**30)
    contenders = {
        "torchvision": torchvision_batches(*settings),  # First, so that it forks before there are threads.
        "DALI": dali_batches(*settings),
        "Restrike": restrike_batches(training_pipeline(*settings)),
        "Restrike, warm cache": restrike_batches(cached),
    }
    for batches in contenders.values():
        next(batches)
    for _ in range(3 * len(cached.iterator())):
        next(contenders["Restrike, warm cache"])

    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(options.rounds):
        for name, batches in contenders.items():
            rates[name].append(options.batch_size * batches_per_second(batches, options.batches))

    print(f"{len(cached.reader)} images, {options.threads} threads, median of {options.rounds} rounds")
    for name, peer, least in COMPARISONS:
        report_rounds(name, peer, list(zip(rates[name], rates[peer], strict=True)), "images/s", at_least=least)


if __name__ == "__main__":
    main()
