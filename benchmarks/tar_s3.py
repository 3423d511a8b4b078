"""The bytes and the requests that one shuffled epoch of tar shards takes from S3: moto's server, on loopback.

Each case starts with no block on the disk. Ranks are processes that wait for each other at every batch, as in training.
"""

import multiprocessing
import os
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import fsspec
from common import report

from restrike.data import Pipeline, readers

SHARDS, EACH, SIZE = 12, 40, 50_000
URL = "s3://bench/train-*.tar"
SMALL_CACHE = {"cache_bytes": SHARDS * EACH * SIZE * 2 // 5}
BY_SHARDS = {"shards_at_once": 2, **SMALL_CACHE}
# A title, the reader's options, the ranks, and the workers of each.
CASES = [
    ("Default settings, building the index too", {}, 1, None),
    ("Default settings", {}, 1, None),
    ("Default settings, 2 ranks of 2 workers", {}, 2, 2),
    ("Larger than the cache, 2 shards at once", BY_SHARDS, 1, None),
    ("Larger than the cache, 2 shards at once, 2 ranks of 2 workers", BY_SHARDS, 2, 2),
    ("Larger than the cache, full shuffle, 2 ranks", SMALL_CACHE, 2, None),
]


def rank_epoch(options: dict[str, Any], rank: int, ranks: int, workers: int | None, barrier: Any, seen: Any) -> None:
    warnings.simplefilter("ignore")
    pipeline = Pipeline(readers.tar(URL, **options), batch_size=4, shuffle=True, num_workers=workers)
    with pipeline.iterator("numpy", rank, ranks) as iterator:
        iterator.prefetch_next_epoch = False  # Those bytes would belong to the next epoch.
        for batch in iterator:
            for index in batch["index"].tolist():
                seen[index] += 1
            barrier.wait(120)


def main() -> None:
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support.s3 import serving
    from support.tars import write_shards

    context = multiprocessing.get_context("spawn")
    with serving() as server, tempfile.TemporaryDirectory() as folder:
        paths, store = write_shards(folder, [EACH] * SHARDS, size=SIZE), fsspec.filesystem("s3")
        store.mkdir("bench")
        for path in paths:
            store.put_file(path, f"bench/{Path(path).name}")
        for number, (title, options, ranks, workers) in enumerate(CASES):
            places = {"index_dir": folder, "cache_dir": f"{folder}/{number}"}
            options = {**options, **places, "storage_options": fsspec.config.conf["s3"]}
            barrier, seen = context.Barrier(ranks), context.Array("i", SHARDS * EACH)
            server.sent.clear()
            processes = [
                context.Process(target=rank_epoch, args=(options, rank, ranks, workers, barrier, seen))
                for rank in range(ranks)
            ]
            for process in processes:
                process.start()
            for process in processes:
                process.join()
            assert set(seen[:]) == {1}, "the epoch did not give each sample once"
            sizes = [size for _, size in server.sent if size]
            megabytes = sum(sizes) / 1e6, sum(map(os.path.getsize, paths)) / 1e6
            report(f"{title}, in {len(sizes)} downloads", megabytes[0], "the shards", megabytes[1], "MB", at_most=1.2)


if __name__ == "__main__":
    main()
