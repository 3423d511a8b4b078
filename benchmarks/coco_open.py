"""Time and memory to open a COCO-train-sized annotation file, beside NVIDIA DALI's reader and pycocotools.

    python benchmarks/coco_open.py FOLDER

FOLDER is a scratch folder. The first run generates 118,000 images and 860,000 annotations there, about 460 MB of JSON.
Each contender runs in a process of its own, and its imports are not timed. A first opening includes saving the index,
and a second one reads it.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from common import report

IMAGES, ANNOTATIONS, CATEGORIES, HEIGHT, WIDTH = 118_000, 860_000, 80, 480, 640
# File systems limit how many names one file may have.
LINKS_PER_FILE = 1000
CONTENDERS = ("Restrike", "Restrike again", "DALI", "Restrike with masks", "Restrike with masks again", "pycocotools")
# The most that each may take of DALI's time.
LIMITS = {"Restrike": 1, "Restrike again": 0.2}


def generate(folder: Path, images: int = IMAGES, annotations: int = ANNOTATIONS) -> None:
    """Writes `images/` and `instances.json`, with the fields of COCO's own file, unless they are there."""
    if (folder / "instances.json").exists():
        return
    (folder / "images").mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    jpeg = cv2.imencode(".jpg", cv2.resize(rng.integers(0, 256, (12, 16, 3), np.uint8), (WIDTH, HEIGHT)))[1].tobytes()
    ids = (rng.permutation(5 * images)[:images] + 1).tolist()
    paths = [folder / "images" / f"{image_id:012}.jpg" for image_id in ids]
    for position, path in enumerate(paths):
        path.unlink(missing_ok=True)
        if position % LINKS_PER_FILE:
            os.link(paths[position - position % LINKS_PER_FILE], path)
        else:
            path.write_bytes(jpeg)
    common = {"license": 1, "height": HEIGHT, "width": WIDTH, "date_captured": "2013-11-14 11:18:45"}
    listing = {
        "images": [
            {
                "id": image_id,
                "file_name": path.name,
                "coco_url": f"http://images.example.org/train2017/{path.name}",
                "flickr_url": f"http://photos.example.org/8186/{image_id}_4e622c8349_z.jpg",
                **common,
            }
            for image_id, path in zip(ids, paths, strict=True)
        ],
        "categories": [{"id": number + 1, "name": f"class {number}"} for number in range(CATEGORIES)],
    }
    outlines = [json.dumps([outline(rng)], separators=(",", ":")) for _ in range(5000)]
    owners, labels = rng.choice(ids, annotations).tolist(), rng.integers(1, CATEGORIES + 1, annotations).tolist()
    boxes = rng.uniform(1, HEIGHT / 2, (annotations, 4)).round(2).tolist()
    with open(folder / "partial.json", "w") as file:
        file.write(json.dumps(listing, separators=(",", ":"))[:-1] + ',"annotations":[')
        for number, (x, y, width, height) in enumerate(boxes):
            file.write(
                f'{"," if number else ""}{{"segmentation":{outlines[number % len(outlines)]},"area":{width * height},'
                f'"iscrowd":0,"image_id":{owners[number]},"bbox":[{x},{y},{width},{height}],'
                f'"category_id":{labels[number]},"id":{number}}}'
            )
        file.write("]}")
    (folder / "partial.json").rename(folder / "instances.json")


def outline(rng: np.random.Generator) -> list[float]:
    angles = np.sort(rng.uniform(0, 2 * np.pi, rng.integers(6, 49)))
    points = rng.uniform(120, 360, 2) + rng.uniform(10, 120) * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    return points.round(2).ravel().tolist()


def opener(name: str, root: str, annotations: str) -> Callable[[], object]:
    if name == "pycocotools":
        from pycocotools.coco import COCO

        return lambda: COCO(annotations)
    if name == "DALI":
        from nvidia.dali import fn, pipeline_def

        @pipeline_def(batch_size=1, num_threads=2, device_id=None)
        def graph() -> object:
            return tuple(fn.readers.coco(file_root=root, annotations_file=annotations))

        return graph().build
    from restrike.data import readers

    return lambda: readers.coco(root, annotations, masks="masks" in name, index_dir=Path(root).with_name("index"))


def memory_mb(field: str) -> float:
    """`VmHWM` is the peak of this process, and `VmRSS` what it holds now. Linux only."""
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="leaves out pycocotools, which is slow")
    parser.add_argument("--measure", choices=CONTENDERS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    annotations = options.folder / "instances.json"
    if options.measure:
        open_file = opener(options.measure, str(options.folder / "images"), str(annotations))
        start = time.perf_counter()
        _held = open_file()
        print(time.perf_counter() - start, memory_mb("VmHWM"), memory_mb("VmRSS"), flush=True)
        os._exit(0)  # Freeing pycocotools' objects would take seconds.

    generate(options.folder)
    results: dict[str, list[list[float]]] = {}
    for _ in range(options.rounds):
        shutil.rmtree(options.folder / "index", ignore_errors=True)
        for name in CONTENDERS[:-1] if options.quick else CONTENDERS:
            command = [sys.executable, __file__, str(options.folder), "--measure", name]
            output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
            results.setdefault(name, []).append([float(word) for word in output.splitlines()[-1].split()])

    print(f"{annotations.stat().st_size / 1e6:.0f} MB of JSON, median of {options.rounds} rounds")
    medians = {
        name: [statistics.median(column) for column in zip(*rows, strict=True)] for name, rows in results.items()
    }
    for name, (seconds, peak, held) in medians.items():
        title = f"Opening COCO, {name} (peak {peak:.0f} MB, {held:.0f} MB held)"
        report(title, seconds, "DALI", medians["DALI"][0], "s", at_most=LIMITS.get(name))


if __name__ == "__main__":
    main()
