"""Turns a loader of micro-batches into a loader of host batches."""

import math
import sys
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader, IterableDataset

from restrike.compat.lightning import MisconfigurationException, length_or_none, rank_zero_warn
from restrike.data.sources import source_type
from restrike.data.sources.parts import has_state
from restrike.data.sources.recipe import recipe_of
from restrike.data.sources.torch_compat import iterates_as_torch_does, with_batches
from restrike.plugins.ipu.batches import concat_batches, row_counts
from restrike.plugins.ipu.layout import Layout

if TYPE_CHECKING:
    import poptorch


def regrouped(loader: object, layout: Layout, stage: str) -> object:
    """Training drops an incomplete host batch. The other stages keep every sample."""
    if (poptorch := sys.modules.get("poptorch")) and isinstance(loader, poptorch.DataLoader):
        _check_poptorch_loader(loader, layout, stage)
        return _safe_from_rebuilding(loader, stage)
    training, source = stage == "train", source_type(loader)
    if (micro_batch := source.batch_size(loader)) is not None:
        if training:
            _report_remainder(source.num_samples(loader), micro_batch, layout)
        larger = source.rebatched(loader, micro_batch * layout.micro_batches, drop_last=training)
        is_stream = isinstance(larger, DataLoader) and isinstance(larger.dataset, IterableDataset)
        return _safe_from_rebuilding(larger, stage) if is_stream else larger
    if iterates_as_torch_does(loader) and loader.batch_sampler is not None:
        return with_batches(loader, _grouped(GroupedIndices, loader.batch_sampler, layout, training))
    return _grouped(StatefulGroupedBatches if has_state(loader) else GroupedBatches, loader, layout, training)


def _safe_from_rebuilding(loader: object, stage: str) -> object:
    """For prediction Lightning builds each DataLoader anew, and gets the batch size of these two kinds wrong."""
    return GroupedBatches(loader, 1, training=False) if stage == "predict" else loader


def _grouped(kind: type, batches: object, layout: Layout, training: bool) -> object:
    if training and (samples := _samples_in(batches)) is not None:
        _report_remainder(samples, batch_size_of(batches), layout)
    elif training and (length := length_or_none(batches)) is not None:
        _report_remainder(length, None, layout)
    return kind(batches, layout.micro_batches, training=training)


def _report_remainder(length: int | None, micro_batch: int | None, layout: Layout) -> None:
    """`length` counts samples, or batches if their size is unknown."""
    unit, host_batch = "samples" if micro_batch else "batches", (micro_batch or 1) * layout.micro_batches
    arithmetic = layout.arithmetic(micro_batch)
    if length is None:
        rank_zero_warn(f"Training drops what is left of the stream after its last whole host batch ({arithmetic}).")
    elif length < host_batch:
        raise MisconfigurationException(
            f"The training data has {length} {unit}, fewer than one host batch: {arithmetic}. Lower the batch size, "
            "device_iterations, accumulate_grad_batches or ipus."
        )
    elif length % host_batch:
        rank_zero_warn(
            f"Training drops {length % host_batch} of {length} {unit} in each epoch, which do not fill a host batch "
            f"({arithmetic})."
        )


def _check_poptorch_loader(loader: "poptorch.DataLoader", layout: Layout, stage: str) -> None:
    name = f"The {stage} loader, a poptorch.DataLoader,"
    if loader.combinedBatchSize is not None:
        layout.check(loader.options, name)
        if loader.batch_size is None and layout.micro_batches > 1:
            raise MisconfigurationException(
                f"{name} has a batch_sampler, so its len() is {layout.micro_batches} times the host batches that it "
                "gives. Pass the batch_sampler to a torch DataLoader instead."
            )
    samples = _samples_in(loader)
    if samples is not None and stage == "train":
        _report_remainder(samples, loader.batch_size // layout.micro_batches, layout)
        if samples % loader.batch_size and not loader.drop_last:
            raise MisconfigurationException(f"{name} ends in a short host batch. Pass drop_last=True.")
    elif samples is not None and loader.drop_last and (lost := samples % loader.batch_size):
        rank_zero_warn(f"{name} drops its last {lost} samples. Pass drop_last=False, and they run on the host.")


class _Groups:
    """Takes `count` batches at a time from a batch sampler or an iterable whose batch size cannot be raised."""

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
        samples, size = _samples_in(self.batches), self.batch_size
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


def _samples_in(batches: object) -> int | None:
    """The length of the sampler, if the number of batches agrees with it and with the declared batch size."""
    samples, size = length_or_none(getattr(batches, "sampler", None)), batch_size_of(batches)
    if samples is None or not size:
        return None
    return samples if length_or_none(batches) in (samples // size, math.ceil(samples / size)) else None
