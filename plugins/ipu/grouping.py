"""Takes several batches at a time from a batch sampler or an iterable whose batch size cannot simply be raised."""

import math
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

from restrike.compat.lightning import MisconfigurationException, length_or_none, rank_zero_warn
from restrike.data.sources.recipe import recipe_of
from restrike.plugins.ipu.batches import concat_batches, row_counts


class _Groups:
    def __init__(self, batches: Any, count: int, *, training: bool) -> None:
        self.batches = batches
        self._count = count
        self._training = training

    @property
    def batch_size(self) -> int | None:
        size = batch_size_of(self.batches)
        return size and size * self._count

    def __len__(self) -> int:
        if not self._training:
            return math.ceil(len(self.batches) / self._count)
        samples, size = samples_in(self.batches), self.batch_size
        return samples // size if samples is not None and size else len(self.batches) // self._count

    def _groups(self, rows_of: Callable[[Any], int]) -> Iterator[list[Any]]:
        batches, length = iter(self.batches), length_or_none(self)
        while group := list(islice(batches, self._count)):
            rows = [rows_of(batch) for batch in group]
            if not self._training or (len(group) == self._count and len(set(rows)) == 1):
                yield group
                length = length and length - 1
            elif length or list(islice(batches, 1)):
                raise MisconfigurationException(
                    f"The training loader's {type(self.batches).__name__} gave batches of {rows} rows, but the "
                    "micro-batches of a host batch all have one size. Make it give equal batches, and drop a short one."
                )
            elif length is None:  # with a known length, the warning came when the loader was set up
                rank_zero_warn(f"Training drops the last {sum(rows)} samples, which do not fill a host batch.")


class GroupedIndices(_Groups):
    """A batch sampler that joins the indices of several batches of another."""

    @property
    def sampler(self) -> object:
        """Where Lightning looks for a `set_epoch` to call."""
        return getattr(self.batches, "sampler", None)

    def __iter__(self) -> Iterator[list[object]]:
        return (list(chain.from_iterable(group)) for group in self._groups(len))


class GroupedBatches(_Groups):
    """A loader that concatenates several collated batches of another."""

    def __getattr__(self, name: str) -> object:
        if name not in ("sampler", "batch_sampler"):  # where Lightning looks for a `set_epoch` to call
            raise AttributeError(name)
        return getattr(self.batches, name)

    def __iter__(self) -> Iterator[object]:
        return map(concat_batches, self._groups(lambda batch: row_counts(batch)[0]))


class StatefulGroupedBatches(GroupedBatches):
    def state_dict(self) -> object:
        return self.batches.state_dict()

    def load_state_dict(self, state: object) -> None:
        self.batches.load_state_dict(state)


def batch_size_of(batches: object) -> int | None:
    """The rows in a batch, if this loader or batch sampler declares them."""
    owners = (batches, getattr(batches, "batch_sampler", None), recipe_of(batches))
    sizes = (getattr(owner, "batch_size", None) for owner in owners)
    return next((size for size in sizes if isinstance(size, int)), None)


def samples_in(batches: object) -> int | None:
    """The length of the sampler, if the number of batches agrees with it and with the declared batch size."""
    samples, size = length_or_none(getattr(batches, "sampler", None)), batch_size_of(batches)
    if samples is None or not size:
        return None
    return samples if length_or_none(batches) in (samples // size, math.ceil(samples / size)) else None
