"""Readers: random access to samples, each a dict. Anything with `__len__` and such a `__getitem__` is one."""

from restrike.data.readers.array_reader import arrays
from restrike.data.readers.coco_reader import coco
from restrike.data.readers.dataset_reader import dataset
from restrike.data.readers.file_reader import file

__all__ = ["arrays", "coco", "dataset", "file"]
