"""Readers: random access to samples, each a dict. Anything with `__len__` and such a `__getitem__` is one."""

from restrike.data.readers.array_reader import arrays
from restrike.data.readers.coco_reader import coco
from restrike.data.readers.dataset_reader import dataset
from restrike.data.readers.file_reader import file
from restrike.data.readers.mix_reader import mix
from restrike.data.readers.segmentation_reader import segmentation
from restrike.data.readers.tar_reader import tar
from restrike.data.readers.weighted_reader import balanced, weighted

__all__ = ["arrays", "balanced", "coco", "dataset", "file", "mix", "segmentation", "tar", "weighted"]
