"""Samples from a map-style dataset, such as torch's or torchvision's."""

from collections.abc import Mapping, Sequence
from typing import Any

from restrike.data import checks
from restrike.data.fingerprint import Fingerprint, fingerprint
from restrike.data.lost_weights import warn_if_wrapped
from restrike.data.sampling import Order, OrderedReader, has_weights, order_of
from restrike.data.seeding import Seeder, reading_seed
from restrike.data.types import Reader, Sample
from restrike.data.values import as_numpy

# The names that `readers.file` gives and the image ops read, for the (image, label) pairs of most datasets.
_DEFAULT_FIELDS = ("image", "label")


def dataset(dataset: Any, fields: Sequence[str] | None = None, *, seeded: bool = False) -> "DatasetReader":
    """Reads a map-style dataset. Tensors and PIL images become NumPy arrays.

    Dicts keep their keys. The items of a tuple are named by `fields`; with none given, a pair is `image` and `label`,
    and a lone value is `image`.

    Without `seeded`, the dataset is called from several threads at once, and a warning says if it draws at random.

    >>> dataset([(0.5, 1), (0.25, 0)], fields=["x", "y"])[1]
    {'x': 0.25, 'y': 0}

    Args:
        dataset: Anything with `__len__` and `__getitem__`.
        fields: The names of a tuple's items.
        seeded: Say True if it has random transforms of its own. It is then seeded for each sample and run as an
            `ops.Transform` is.
    """
    return DatasetReader(dataset, fields, seeded=seeded)


class DatasetReader(OrderedReader):
    seeder: Seeder | None = None

    def __init__(self, dataset: Reader, fields: Sequence[str] | None, *, seeded: bool = False) -> None:
        checks.flags(seeded=seeded)
        checks.random_access("dataset", dataset)
        are_strings = isinstance(fields, list | tuple) and all(isinstance(field, str) for field in fields)
        if fields is not None and not (are_strings and 0 < len(fields) == len(set(fields))):
            raise ValueError(
                f"fields={fields!r} cannot name a sample's items. Pass a list of different strings, such as ['x', 'y']."
            )
        warn_if_wrapped(dataset)
        self._dataset = dataset
        self._fields = None if fields is None else tuple(fields)
        if seeded:
            self.seeder, self.prefers_processes = Seeder(dataset), True

    @property
    def order(self) -> Order:  # type: ignore[override]
        return order_of(self._dataset)

    @property
    def has_weights(self) -> bool:
        return has_weights(self._dataset)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Sample:
        if self.seeder is None or (seed := reading_seed.get()) is None:
            item = self._dataset[index]
        else:
            with self.seeder.seeded(seed):
                item = self._dataset[index]
        return {field: as_numpy(value) for field, value in self._named(item).items()}

    def fingerprint(self) -> Fingerprint:
        return fingerprint(self._dataset)

    def _named(self, item: object) -> Mapping[str, object]:
        if isinstance(item, tuple) and hasattr(item, "_asdict") and self._fields is None:
            return item._asdict()
        if isinstance(item, Mapping):
            if self._fields is not None:
                raise ValueError(f"the dataset gives dicts, with the keys {list(item)}. Leave `fields` out.")
            return item
        values = item if isinstance(item, tuple | list) else (item,)
        fields = self._fields or _DEFAULT_FIELDS[: len(values)]
        if len(fields) != len(values):
            raise ValueError(
                f"the dataset gave {len(values)} values for the fields {list(fields)}. "
                "Name each one: readers.dataset(dataset, fields=[...])."
            )
        return dict(zip(fields, values, strict=True))
