"""Images per second of the usual training pipelines with default settings, beside their peers' on the same cores.

    python benchmarks/image_throughput.py FOLDER

FOLDER has a folder of JPEGs per class. The small JPEGs are cut from them. Each contender has a process of its own,
held to one core or to two (on Linux). They take turns, so that a change in the machine's load falls on all of them.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import image_loaders as loaders
import numpy as np
from common import report, report_rounds

from restrike.data import Pipeline, extensions_in_use, ops, readers

# More than any contender loads ahead, so that none is credited with work done during another's turn.
UNTIMED_BATCHES = 10
# Long enough for workers to start and caches to fill.
WARM_UP_SECONDS = 5
PHOTO_BATCH, SMALL_BATCH, SMALL_SIDE, SMALL_FILES = 50, 128, 64, 6400
LEAST_MAIN_RATE = 30_000
NO_EXTENSIONS = "Restrike, no C extensions"

Batches = Callable[[], Iterator[Any]]
# A contender's name and its number of cores.
Key = tuple[str, int]


class Turn(NamedTuple):
    rate: float
    main_cpu: float  # seconds per image, in the process that receives the batches


def serve(make: Batches, batch_size: int, cores: int, line: Connection) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    batches = make()
    for seconds in iter(line.recv, None):
        for _ in range(UNTIMED_BATCHES):
            next(batches)
        start, cpu, images = time.perf_counter(), time.process_time(), 0
        while time.perf_counter() - start < seconds:
            # Two at a time, since two workers deliver in pairs.
            next(batches), next(batches)
            images += 2 * batch_size
        turn = Turn(images / (time.perf_counter() - start), (time.process_time() - cpu) / images)
        time.sleep(min(1, UNTIMED_BATCHES * batch_size / turn.rate))  # It still loads ahead.
        line.send(tuple(turn))
    batches.close()


def race(contenders: dict[Key, Batches], batch_size: int, options: argparse.Namespace) -> dict[Key, list[Turn]]:
    context, lines = multiprocessing.get_context("spawn"), {}

    def turn(key: Key, seconds: float) -> Turn:
        lines[key].send(seconds)
        return Turn(*lines[key].recv())

    with contextlib.ExitStack() as stack:
        for key, make in contenders.items():
            lines[key], theirs = context.Pipe()
            process = context.Process(target=serve, args=(make, batch_size, key[1], theirs))
            process.start()
            theirs.close()
            stack.callback(process.join)
            stack.callback(lines[key].send, None)
            turn(key, WARM_UP_SECONDS if key[0].startswith("Restrike") else 0.1)
        rounds = [[turn(key, options.seconds) for key in contenders] for _ in range(options.rounds)]
    return dict(zip(contenders, map(list, zip(*rounds, strict=True)), strict=True))


def restrike(folder: str, batch_size: int, **settings: int) -> Iterator[Any]:
    return loaders.restrike_batches(loaders.training_pipeline(folder, batch_size, None, **settings))


def without_extensions(make: Batches) -> Iterator[Any]:
    os.environ["RESTRIKE_NO_EXTENSIONS"] = "1"
    return make()


def file_contenders(folder: str, batch_size: int, side: int, others: bool) -> dict[Key, Batches]:
    peers = {"torchvision": loaders.torchvision_batches, "Grain": loaders.grain_batches, "SPDL": loaders.spdl_batches}
    ours = partial(restrike, folder, batch_size, side=side)
    return {
        **{("Restrike", cores): ours for cores in (1, 2)},
        (NO_EXTENSIONS, 2): partial(without_extensions, ours),
        **{("DALI", cores): partial(loaders.dali_batches, folder, batch_size, cores, side=side) for cores in (1, 2)},
        **{(name, 2): partial(make, folder, batch_size, 2, side=side) for name, make in peers.items() if others},
    }


def write_small_jpegs(photos: str, folder: Path) -> None:
    crops = Pipeline(readers.file(photos), [ops.Decode(), ops.RandomResizedCrop(SMALL_SIDE)], batch_size=PHOTO_BATCH)
    with crops.iterator("numpy") as iterator:
        written = 0
        while written < SMALL_FILES:
            for image in np.concatenate([batch["image"] for batch in iterator])[: SMALL_FILES - written]:
                (folder / str(written % 10)).mkdir(exist_ok=True)
                cv2.imwrite(str(folder / str(written % 10) / f"{written}.jpg"), image[..., ::-1])
                written += 1


def print_results(title: str, turns: dict[Key, list[Turn]], targets: dict[tuple[str, str], float | None]) -> None:
    rates = {key: np.array([turn.rate for turn in own]) for key, own in turns.items()}
    gains = {name: rates[name, 2] / rates[name, 1] for name, cores in rates if cores == 1}
    print(f"\n{title}")
    for (name, cores), own in turns.items():
        rate, cpu = map(statistics.median, zip(*own, strict=True))
        print(f"  {name}, {cores} core(s): {rate:,.0f} images/s, {cpu * 1e6:.1f} us of main-process CPU each")
    for (name, peer), least in targets.items():
        report_rounds(name, peer, list(zip(rates[name, 2], rates[peer, 2], strict=True)), "images/s", at_least=least)
    for name in gains.keys() - {"DALI"}:
        ours, one = statistics.median(rates[name, 2]), statistics.median(rates[name, 1])
        report(f"{name}, 2 cores", ours, "1 core", one, "images/s", ratio=statistics.median(gains[name]), at_least=1)
    if "DALI" in gains:
        pairs = list(zip(gains["Restrike"], gains["DALI"], strict=True))
        report_rounds("Gain from a second core", "DALI's", pairs, "x", at_least=0.9)
    most = 1 / statistics.median(turn.main_cpu for turn in turns["Restrike", 2])
    report("Most that one rank can be fed", most, "wanted", LEAST_MAIN_RATE, "images/s", at_least=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--recipes", nargs="+", default=["photos", "small", "arrays"], help="photos, small or arrays")
    parser.add_argument("--seconds", type=float, default=1, help="the timed part of each turn")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--only-dali", action="store_true", help="leave out the other peers for files")
    options = parser.parse_args()

    print("C extensions in use:", extensions_in_use())
    if "photos" in options.recipes:
        contenders = file_contenders(options.folder, PHOTO_BATCH, loaders.SIDE, not options.only_dali)
        for cores in (1, 2):
            contenders["Restrike, warm cache", cores] = partial(
                restrike, options.folder, PHOTO_BATCH, cache_bytes=2**32
            )
        targets = {("Restrike", "DALI"): 1.7, ("Restrike, warm cache", "DALI"): 5.0, (NO_EXTENSIONS, "DALI"): None}
        print_results("Photos", race(contenders, PHOTO_BATCH, options), targets)
    if "small" in options.recipes:
        with tempfile.TemporaryDirectory() as folder:
            write_small_jpegs(options.folder, Path(folder))
            turns = race(file_contenders(folder, SMALL_BATCH, SMALL_SIDE, not options.only_dali), SMALL_BATCH, options)
        print_results(f"{SMALL_SIDE}-pixel JPEGs", turns, {("Restrike", "DALI"): 1, (NO_EXTENSIONS, "DALI"): None})
    if "arrays" in options.recipes:
        contenders = {("Restrike", cores): partial(loaders.restrike_array_batches, SMALL_BATCH) for cores in (1, 2)}
        contenders["torchvision", 2] = partial(loaders.torchvision_array_batches, SMALL_BATCH, 2)
        print_results("32-pixel arrays", race(contenders, SMALL_BATCH, options), {("Restrike", "torchvision"): 5})


if __name__ == "__main__":
    main()
