"""Images per second of `ops.Transform`, beside a DataLoader that runs the same torchvision transform.

    python benchmarks/transform_throughput.py FOLDER

FOLDER has a folder of JPEGs per class. The transform is a random resized crop of 224, a flip, RandAugment,
normalising and random erasing, on PIL images. The pipeline has its default settings, and the DataLoader a worker for
each core. They take turns.
"""

import argparse
import time
from collections.abc import Iterator
from typing import Any

import joblib
import torch
from common import report_rounds
from torchvision import datasets, transforms

from restrike.data import Pipeline, ops, readers

# More than either loads ahead, so that neither is credited with work done during the other's turn.
UNTIMED_BATCHES = 8
TRANSFORM = transforms.Compose(
    [
        transforms.RandomResizedCrop(224),
        transforms.RandomHorizontalFlip(),
        transforms.RandAugment(),
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        transforms.RandomErasing(0.25),
    ]
)


def endless(batches: Any) -> Iterator[object]:
    while True:
        yield from batches


def rate(batches: Iterator[object], count: int) -> float:
    for _ in range(UNTIMED_BATCHES):
        next(batches)
    start = time.perf_counter()
    for _ in range(count):
        next(batches)
    seconds = time.perf_counter() - start
    time.sleep(0.5)  # Its workers fill their queues before the other's turn.
    return count / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--batches", type=int, default=20, help="timed batches in each turn")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    photos = datasets.ImageFolder(options.folder, TRANSFORM)
    # One endless epoch, or a small folder would charge it for a restart every few batches.
    sampler = torch.utils.data.RandomSampler(photos, num_samples=10**9)
    workers = joblib.cpu_count()
    theirs = iter(torch.utils.data.DataLoader(photos, options.batch_size, sampler=sampler, num_workers=workers))
    steps = [ops.Decode(), ops.Transform(TRANSFORM, channels_first=True)]
    pipeline = Pipeline(
        readers.file(options.folder), steps, batch_size=options.batch_size, shuffle=True, last_batch="drop"
    )
    with pipeline.iterator() as iterator:
        ours, start = endless(iterator), time.perf_counter()
        while not iterator.worker_pids and time.perf_counter() < start + 120:
            next(ours)
        print(f"{len(iterator.worker_pids)} workers took over after {time.perf_counter() - start:.1f} s")
        rates = [[rate(batches, options.batches) for batches in (ours, theirs)] for _ in range(options.rounds)]
    pairs = [(mine * options.batch_size, other * options.batch_size) for mine, other in rates]
    report_rounds("ops.Transform", f"DataLoader with {workers} workers", pairs, "images/s", at_least=1)


if __name__ == "__main__":
    main()
