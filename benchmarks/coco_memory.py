"""Memory of a COCO training pipeline with masks, after each of 20 epochs. Linux only.

    python benchmarks/coco_memory.py FOLDER

FOLDER has `images/` and `instances.json`. If it has not, a small data set is generated there.
"""

import argparse
import statistics
from pathlib import Path

from coco_open import generate, memory_mb

from restrike.data import Pipeline, ops, readers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--no-masks", action="store_true")
    options = parser.parse_args()
    generate(options.folder, images=500, annotations=3600)
    reader = readers.coco(options.folder / "images", options.folder / "instances.json", masks=not options.no_masks)
    steps = [ops.Decode(), ops.RandomResizedCrop(224), ops.RandomFlip(), ops.Normalize(0.5, 0.25)]
    held = []
    with Pipeline(reader, steps, batch_size=16, shuffle=True, num_threads=2).iterator("numpy") as iterator:
        for _ in range(options.epochs):
            held.append(statistics.median(memory_mb("VmRSS") for _ in iterator))
    print(f"{len(reader)} images. Median MB held in each epoch: {' '.join(f'{mb:.0f}' for mb in held)}")
    quarter = max(1, options.epochs // 4)
    first, last = statistics.mean(held[:quarter]), statistics.mean(held[-quarter:])
    print(f"last {quarter} epochs / first {quarter} epochs: {last / first:.3f}")


if __name__ == "__main__":
    main()
