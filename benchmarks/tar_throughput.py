"""Samples per second from shuffled tar shards on the local disk, beside webdataset's on the same two cores.

    python benchmarks/tar_throughput.py FOLDER

FOLDER has a folder of JPEGs per class. webdataset writes the shards from them. Restrike has its default settings, and
webdataset is held to its better result with no workers or two. They take turns. It needs Linux.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import image_loaders as loaders
from common import report, report_rounds
from image_throughput import race

from restrike.data import Pipeline, readers

BATCH, SHARDS, EACH = 32, 8, 250


def write_shards(photos: str, folder: str) -> list[str]:
    import webdataset

    files = readers.file(photos)
    with webdataset.ShardWriter(f"{folder}/train-%03d.tar", maxcount=EACH, verbose=0) as writer:
        for number in range(SHARDS * EACH):
            sample = files[number % len(files)]
            writer.write({"__key__": f"{number:06}", "jpg": sample["image"], "cls": sample["label"]})
    return sorted(map(str, Path(folder).glob("*.tar")))


def restrike(shards: list[str], photos: str | None) -> Iterator[Any]:
    steps = loaders.training_pipeline(photos, BATCH, None).ops if photos else []
    reader = readers.tar(shards, index_dir=Path(shards[0]).parent)
    return loaders.restrike_batches(Pipeline(reader, steps, batch_size=BATCH, shuffle=True))


def peer(shards: list[str], workers: int, augment: bool) -> Iterator[Any]:
    import torch
    import webdataset
    from torchvision import transforms

    data = webdataset.WebDataset(shards, shardshuffle=SHARDS).repeat().shuffle(200)
    if augment:
        steps = [transforms.RandomResizedCrop(loaders.SIDE), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
        transform = transforms.Compose([*steps, transforms.Normalize(loaders.MEAN, loaders.STD, inplace=True)])
        data = data.decode("pil").to_tuple("jpg", "cls").map_tuple(transform, None)
    else:
        data = data.to_tuple("jpg", "cls").map_tuple(None, int)
    torch.set_num_threads(1)
    context = "fork" if workers else None  # the default on Linux, which this spawned process has lost
    yield from torch.utils.data.DataLoader(
        data.batched(BATCH), None, num_workers=workers, multiprocessing_context=context
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--seconds", type=float, default=0.5, help="the timed part of each turn")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        shards, seconds = write_shards(options.folder, folder), []
        for _ in range(2):
            begin = time.perf_counter()
            readers.tar(shards, index_dir=folder)
            seconds.append(time.perf_counter() - begin)
        report(f"Opening {SHARDS * EACH} samples with the kept index", seconds[1], "building it", seconds[0], "s")
        for title, augment in (("Files' bytes and labels", False), ("Decoded and augmented", True)):
            peers = {(f"webdataset, {count} workers", 2): partial(peer, shards, count, augment) for count in (0, 2)}
            ours = {("Restrike", 2): partial(restrike, shards, options.folder if augment else None)}
            rates = {key: [turn.rate for turn in turns] for key, turns in race(ours | peers, BATCH, options).items()}
            best = max(peers, key=lambda key: statistics.median(rates[key]))
            pairs = list(zip(rates["Restrike", 2], rates[best], strict=True))
            report_rounds(title, best[0], pairs, "samples/s", at_least=1.5)


if __name__ == "__main__":
    main()
