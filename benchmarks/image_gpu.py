"""Images per second that reach a CUDA GPU through the device stage, beside normalising on the host. It needs a GPU.

    python benchmarks/image_gpu.py FOLDER --threads 8

FOLDER has a folder of images per class. The cache is warm, so that decoding does not hide the cost of the copy.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Iterator

import torch
from image_loaders import restrike_batches, training_pipeline

# More than any contender loads ahead, so that none is credited with work done during another's turn.
UNTIMED_BATCHES = 6


def batches_per_second(batches: Iterator[torch.Tensor], count: int) -> float:
    for _ in range(UNTIMED_BATCHES):
        next(batches)
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        next(batches)
    torch.cuda.synchronize()
    return count / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=50)
    parser.add_argument("--batches", type=int, default=24, help="timed batches in each turn")
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA GPU, and torch sees none.")
    pipeline = training_pipeline(options.folder, options.batch_size, options.threads, cache_bytes=4 * 2**30)
    contenders = {
        "float32, .cuda()": (images.cuda() for images in restrike_batches(pipeline)),
        "float32, pinned": (images.pin_memory().cuda(non_blocking=True) for images in restrike_batches(pipeline)),
        "device stage": restrike_batches(pipeline, device="cuda"),
    }
    for _ in range(3 * len(pipeline.iterator())):
        first, *others = (next(batches) for batches in contenders.values())
        if not all(torch.equal(first, other) for other in others):
            sys.exit("The contenders' batches differ.")
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(options.rounds):
        for name, batches in contenders.items():
            rates[name].append(options.batch_size * batches_per_second(batches, options.batches))
    print(f"{torch.cuda.get_device_name()}, {options.threads} threads, median of {options.rounds} rounds")
    baseline = statistics.median(rates["float32, .cuda()"])
    for name, values in rates.items():
        print(f"{name:20}{statistics.median(values):9.0f} images/s{statistics.median(values) / baseline:7.2f} x")


if __name__ == "__main__":
    main()
