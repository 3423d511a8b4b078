"""Small tar shards, written with the standard library."""

import io
import tarfile
from pathlib import Path


def write_tar(path, members, format=tarfile.PAX_FORMAT):
    """`members` is a dict from names to bytes, or a list of such pairs."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w", format=format) as archive:
        for name, data in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return str(path)


def content(number, size=0):
    return f"image {number} ".encode().ljust(size, b".")


def write_shards(folder, counts, *, size=0, label=lambda number: number % 3):
    """Sample `number`, counted over all the shards, has `content(number, size)` as its image."""
    paths, first = [], 0
    for shard, count in enumerate(counts):
        members = {}
        for number in range(first, first + count):
            members |= {f"{number:05}.jpg": content(number, size), f"{number:05}.cls": str(label(number)).encode()}
        paths.append(write_tar(Path(folder) / f"train-{shard:03}.tar", members))
        first += count
    return paths
