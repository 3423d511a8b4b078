"""Samples of one reader, drawn by a weight for each or equally often from each class."""

from typing import TYPE_CHECKING, Any

import numpy as np

from restrike.data import checks
from restrike.data.fingerprint import Fingerprint, array_digest, fingerprint
from restrike.data.lost_weights import read_for_data_loader
from restrike.data.readers.array_reader import ArrayReader
from restrike.data.readers.file_reader import FileReader
from restrike.data.readers.mix_reader import MixReader
from restrike.data.readers.tar_reader import TarReader
from restrike.data.sampling import Balanced, EachOnce, Order, OrderedReader, Shards, Weighted, order_of
from restrike.data.types import Reader, Sample
from restrike.data.values import as_numpy

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


def weighted(reader: Reader, weights: Any, *, num_samples: int | None = None) -> "WeightedReader":
    """Draws each sample in proportion to its weight. Its count in an epoch is less than 2 away from its share.

    >>> from restrike.data import Pipeline, readers
    >>> reader = weighted(readers.arrays(x=[10, 11, 12]), [1, 0, 3], num_samples=4)
    >>> next(Pipeline(reader, batch_size=4).iterator(output="numpy"))["x"].tolist()
    [10, 12, 12, 12]

    Args:
        reader: Where the samples come from.
        weights: A list, array or tensor with a number of at least 0 for each sample.
        num_samples: The draws in an epoch. By default, as many as the reader has samples.
    """
    size, shards = _size_and_shards(reader, num_samples)
    order = Weighted(checks.weights(weights, len(reader), "sample"), size, shards)
    return WeightedReader(reader, order, {"sampling": "by weights", "sample_weights": array_digest(order.ends)})


def balanced(reader: Reader, labels: Any = "label", *, num_samples: int | None = None) -> "WeightedReader":
    """Draws equally often from each class. A class repeats no sample before it has given all of them.

    >>> from restrike.data import Pipeline, readers
    >>> reader = balanced(readers.arrays(label=[0, 0, 0, 1]))
    >>> next(Pipeline(reader, batch_size=4).iterator(output="numpy"))["label"].tolist()
    [0, 1, 0, 1]

    Args:
        reader: Where the samples come from.
        labels: The field that holds the class, for `readers.file`, `readers.tar`, `readers.arrays` and mixes of them.
            Or a list, array or tensor with a class for each sample, such as a torchvision dataset's `targets`.
        num_samples: The draws in an epoch. By default, as many as the reader has samples.
    """
    size, shards = _size_and_shards(reader, num_samples)
    classes = _numbered(_column(reader, labels) if isinstance(labels, str) else labels, len(reader))
    known_by: Fingerprint = {"sampling": "with balanced classes", "balanced_labels": array_digest(classes)}
    return WeightedReader(reader, Balanced(classes, size, shards), known_by)


class WeightedReader(OrderedReader):
    """Made by `readers.weighted` and `readers.balanced`. Its samples and their indices are those of `readers[0]`."""

    def __init__(self, reader: Reader, order: Order, known_by: Fingerprint) -> None:
        self.readers, self.order, self._known_by = (reader,), order, known_by
        self.classes = getattr(reader, "classes", [])
        self.max_boxes = getattr(reader, "max_boxes", None)

    def __len__(self) -> int:
        return len(self.readers[0])

    def __getitem__(self, index: int) -> Sample:
        return self.readers[0][index]

    def __getitems__(self, indices: list[int]) -> list[Sample]:
        return read_for_data_loader(self, indices)

    def sample_name(self, index: int) -> str:
        name = getattr(self.readers[0], "sample_name", None)
        return name(index) if callable(name) else f"of a {type(self.readers[0]).__name__}"

    def fingerprint(self) -> Fingerprint:
        return {**fingerprint(self.readers[0]), **self._known_by, "num_samples": self.order.size}


def _size_and_shards(reader: Reader, num_samples: int | None) -> tuple[int, Shards | None]:
    checks.reader("reader", reader)
    size = len(reader) if num_samples is None else checks.whole_number("num_samples", num_samples, least=1)
    if isinstance(order := order_of(reader), EachOnce):
        return size, order.shards
    if not _has_plain_order(reader):
        raise ValueError(
            "reader has weights, num_samples or a mix of shard-wise shuffles of its own, which these weights would "
            "replace. Weight or balance each reader first, and then pass them to readers.mix."
        )
    return size, None


def _has_plain_order(reader: Reader) -> bool:
    if isinstance(reader, MixReader):
        return reader.only_joins and all(map(_has_plain_order, reader.readers))
    return isinstance(order := order_of(reader), EachOnce) and order.shards is None


def _column(reader: Reader, field: str) -> "ArrayLike":
    """One field of every sample, without reading any file."""
    if type(reader) is MixReader:
        return np.concatenate([_column(inner, field) for inner in reader.readers])
    if type(reader) is TarReader and (labels := reader.labels(field)) is not None:
        return labels
    if type(reader) is FileReader and field == "label":
        return [reader.unread_sample(index)["label"] for index in range(len(reader))]
    if type(reader) is ArrayReader and field in reader[0]:
        return reader._fields[field]
    raise ValueError(
        f"This {type(reader).__name__} does not list a field {field!r} for its samples. Pass the class of each "
        "sample as labels=[...], such as a torchvision dataset's `targets`."
    )


def _numbered(labels: object, count: int) -> np.ndarray:
    """Each sample's class, numbered from 0 with no gaps."""
    cure = f"Pass one integer or name for each of the reader's {count} samples."
    try:
        array = np.asarray(as_numpy(labels))
        if array.shape not in ((count,), (count, 1)):
            raise ValueError(f"its shape is {array.shape}")
        if array.dtype.kind == "f" and (array != np.floor(array)).any():
            raise ValueError("it holds fractions or NaN")
        return np.unique(array.reshape(-1), return_inverse=True)[1].astype(np.int64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"labels cannot be used: {error}. {cure}") from error
