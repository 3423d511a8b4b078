"""Samples drawn from several readers in set proportions."""

import bisect
import itertools
import warnings
from collections.abc import Sequence

import numpy as np

from restrike.data import checks
from restrike.data.fingerprint import INNER, Fingerprint, fingerprint
from restrike.data.lost_weights import read_for_data_loader
from restrike.data.readers.coco_reader import CocoReader
from restrike.data.sampling import Mixed, OrderedReader, has_weights, order_of
from restrike.data.types import Reader, Sample
from restrike.data.values import as_numpy


def mix(
    readers: Sequence[Reader], weights: Sequence[float] | None = None, *, num_samples: int | None = None
) -> "MixReader":
    """Draws from several readers in set proportions. A reader repeats no sample before it has given all of them.

    A batch's `index` counts through the readers' samples end to end.

    >>> from restrike.data import Pipeline, readers
    >>> web, books = readers.arrays(x=range(6)), readers.arrays(x=[10, 11])
    >>> pipeline = Pipeline(mix([web, books], weights=[1, 1]), batch_size=8)
    >>> next(pipeline.iterator(output="numpy"))["x"].tolist()
    [0, 10, 1, 11, 2, 10, 3, 11]

    Args:
        readers: Readers whose samples have the same fields.
        weights: Each reader's share of the draws, whatever its size. By default, shares follow the sizes.
        num_samples: The draws in an epoch. By default, as many as in the readers' own epochs together.
    """
    return MixReader(readers, weights, num_samples)


class MixReader(OrderedReader):
    """Made by `readers.mix`.

    Attributes:
        readers: The readers that it draws from.
        classes: The names of the classes, if all the readers have the same ones.
    """

    order: Mixed

    def __init__(self, readers: Sequence[Reader], weights: Sequence[float] | None, num_samples: int | None) -> None:
        if not isinstance(readers, list | tuple) or not readers:
            raise TypeError(f"readers={readers!r:.80} is not a list of readers. Pass one, as in readers.mix([a, b]).")
        for number, reader in enumerate(readers):
            checks.reader(f"readers[{number}]", reader)
        self.readers = tuple(readers)
        self._starts = [0, *itertools.accumulate(map(len, readers))]
        orders = [order_of(reader) for reader in readers]
        sizes = [order.size for order in orders]
        size = sum(sizes) if num_samples is None else checks.whole_number("num_samples", num_samples, least=1)
        shares = sizes if weights is None else checks.weights(weights, len(readers), "reader").tolist()
        self.order = Mixed(orders, self._starts, shares, size)
        self.only_joins = weights is None and num_samples is None
        self.classes = _common_classes(readers)
        if len(formats := sorted(_box_formats(self))) > 1:
            warnings.warn(
                f"The readers of a mix give boxes as {' and '.join(formats)}, so a batch would hold both. Give them "
                "the same box_format.",
                stacklevel=3,
            )
        limits = [getattr(reader, "max_boxes", None) for reader in readers]
        self.max_boxes = None if None in limits else max(limit or 0 for limit in limits)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Sample:
        number, own = self._locate(index)
        sample = self.readers[number][own]
        if isinstance(sample, dict) and "index" in sample and np.array_equal(sample["index"], own):
            return {**sample, "index": index}
        return sample

    def __getitems__(self, indices: list[int]) -> list[Sample]:
        return read_for_data_loader(self, indices)

    @property
    def has_weights(self) -> bool:
        return not self.only_joins or any(map(has_weights, self.readers))

    def source_of(self, index: object) -> np.ndarray:
        """The number of the reader that each of a batch's `index` came from. Padding stays -1."""
        indices = as_numpy(index.cpu() if hasattr(index, "cpu") else index)
        return np.searchsorted(self._starts, indices, side="right") - 1

    def sample_name(self, index: int) -> str:
        number, own = self._locate(index)
        name = getattr(self.readers[number], "sample_name", None)
        return f"sample {own} of readers[{number}]" + (f", {name(own)}" if callable(name) else "")

    def fingerprint(self) -> Fingerprint:
        return {
            "sampling": f"as a mix of {len(self.readers)} readers",
            "ratio of weights": " : ".join(f"{float(share):.12g}" for share in self.order.shares),
            "num_samples": self.order.size,
            **{
                f"readers[{number}]{INNER}{key}": value
                for number, reader in enumerate(self.readers)
                for key, value in fingerprint(reader).items()
            },
        }

    def _locate(self, index: int) -> tuple[int, int]:
        index = range(len(self))[index]
        number = bisect.bisect_right(self._starts, index) - 1
        return number, index - self._starts[number]


def _box_formats(reader: object) -> set[str]:
    if isinstance(reader, CocoReader):
        return {reader.box_format}
    return set().union(*map(_box_formats, getattr(reader, "readers", ()) if isinstance(reader, OrderedReader) else ()))


def _common_classes(readers: Sequence[Reader]) -> list[str] | dict[int, str]:
    named = {
        number: classes
        for number, reader in enumerate(readers)
        if isinstance(classes := getattr(reader, "classes", None), list | dict) and classes
    }
    first = next(iter(named), 0)
    for number, classes in named.items():
        if classes != named[first]:
            warnings.warn(
                f"readers[{first}] and readers[{number}] of a mix have different classes, and each keeps its own "
                "numbers, so one label may stand for two classes. Give them the same classes, or renumber in an op.",
                stacklevel=4,
            )
            return []
    return named.get(first, [])
