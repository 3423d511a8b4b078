"""The private parts of Lightning's handling of loaders, and of its CombinedLoader."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import itemgetter
from typing import TypeVar

from torch.utils.data import DataLoader

from restrike.compat import lightning
from restrike.compat.lightning import CombinedLoader, pl

T = TypeVar("T")


def shards_loaders(trainer: pl.Trainer) -> bool:
    return trainer._accelerator_connector.use_distributed_sampler


@contextmanager
def without_lightnings_sampler(trainer: pl.Trainer) -> Iterator[None]:
    connector = trainer._accelerator_connector
    before, connector.use_distributed_sampler = connector.use_distributed_sampler, False
    try:
        yield
    finally:
        connector.use_distributed_sampler = before


def rebuildable(loader: T) -> T:
    """Lightning rebuilds a loader from the arguments that it saw, and fails if `batch_size` was given by position.

    Without that record, it goes by the attributes.
    """
    is_torchdata = type(loader).__module__.startswith("torchdata.stateful_dataloader")
    keeps_its_arguments = type(loader).__init__ is DataLoader.__init__ or is_torchdata
    if not keeps_its_arguments or len(vars(loader).get("__pl_saved_args", ())) <= 1:
        return loader
    loader = copy.copy(loader)
    del vars(loader)["__pl_saved_args"], vars(loader)["__pl_saved_kwargs"]
    return loader


def mode_of(loaders: CombinedLoader) -> str:
    return loaders._mode


def give_length(loaders: CombinedLoader, length: int | None) -> None:
    """A CombinedLoader has a length only while it is iterated, and we iterate its members instead."""
    if loaders._iterator is None or isinstance(loaders._iterator, _Length):
        loaders._iterator = None if length is None else _Length(length)  # type: ignore[assignment]


class _Length:
    def __init__(self, length: int) -> None:
        self._length = length

    def __len__(self) -> int:
        return self._length

    def reset(self) -> None:
        """It has no workers to stop."""


def assembler_of(loaders: CombinedLoader) -> Callable[[list[object]], object]:
    """A function that puts one batch of each loader into the structure that the user gave the loaders in."""
    if loaders.flattened and loaders.iterables is loaders.flattened[0]:
        return itemgetter(0)
    return lambda batches: lightning.unflatten(batches, loaders._spec)


def transfer_with_hooks(trainer: pl.Trainer, to_device: Callable[..., object], batch: object, index: int) -> object:
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=index)
    return to_device(batch, dataloader_idx=index)
