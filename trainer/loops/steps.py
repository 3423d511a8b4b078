"""What every loop does around a step: fetch a batch, move it to the device, and shape the step's arguments."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from restrike.compat import cuda, lightning
from restrike.compat.lightning import is_param_in_hook_signature, move_data_to_device, pl, rank_zero_warn
from restrike.compat.loaders import transfer_with_hooks
from restrike.data.sources.fetcher import BatchFetcher
from restrike.loops.hooks import Event, is_profiled
from restrike.plugins import TrainingTypePlugin

_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_PLAIN_TRANSFERS = (pl.strategies.Strategy.batch_to_device, TrainingTypePlugin.batch_to_device)


class StepSignature:
    def __init__(self, module: pl.LightningModule, step_name: str) -> None:
        step = getattr(module, step_name)
        self._name = step_name
        self.takes_iterator = lightning.takes_dataloader_iter(step)
        self._takes_batch_idx = is_param_in_hook_signature(step, "batch_idx", min_args=2)

    def warn_if_experimental(self) -> None:
        if self.takes_iterator:
            rank_zero_warn(
                f"Found `dataloader_iter` argument in the `{self._name}`. Note that the support for this signature is "
                "experimental and the behavior is subject to change."
            )

    def arguments(self, fetcher: BatchFetcher, hook_arguments: tuple[object, ...]) -> tuple[object, ...]:
        """The step's arguments, from the batch hooks': `(batch, batch_idx)`, and perhaps `dataloader_idx`."""
        if self.takes_iterator:
            return (fetcher,)
        return hook_arguments if self._takes_batch_idx else (hook_arguments[0], *hook_arguments[2:])


def batch_transfer(trainer: pl.Trainer) -> Callable[[object, int], object]:
    """A function of `(batch, dataloader_idx)` that gives the batch as the step should see it."""
    strategy = trainer.strategy
    customised = (
        is_profiled(trainer)
        or has_transfer_hooks(trainer)
        or getattr(strategy.batch_to_device, "__func__", None) not in _PLAIN_TRANSFERS
        or type(strategy.precision_plugin) not in (pl.plugins.Precision, pl.plugins.MixedPrecision)
        or strategy.root_device.type != "cpu"
    )
    if not customised:
        return _to_host
    transfer = partial(transfer_with_hooks, trainer, Event(trainer, "batch_to_device", "strategy"))
    if not (cuda.wants_determinism() and cuda.cudnn_dropout_layers(trainer.lightning_module, strategy.root_device)):
        return transfer

    def reseed_and_transfer(batch: object, dataloader_idx: int) -> object:
        cuda.reseed_cudnn_dropout(strategy.root_device)  # as a resume before this batch would
        return transfer(batch, dataloader_idx)

    return reseed_and_transfer


def has_transfer_hooks(trainer: pl.Trainer) -> bool:
    return any(
        getattr(getattr(owner, hook), "__func__", None) is not getattr(pl.core.hooks.DataHooks, hook)
        for owner in (trainer.lightning_module, getattr(trainer, "datamodule", None))
        for hook in _TRANSFER_HOOKS
        if owner is not None
    )


def _to_host(batch: object, dataloader_idx: int) -> object:
    """As `move_data_to_device`, which is several times slower on the usual containers."""
    # New containers, as in Lightning: a step that edits its batch must not edit the loader's.
    if type(batch) is list or type(batch) is tuple:
        return type(batch)([one if type(one) is Tensor and one.is_cpu else _to_host(one, 0) for one in batch])
    if type(batch) is dict:
        return {key: _to_host(member, dataloader_idx) for key, member in batch.items()}
    if type(batch) is np.ndarray or (type(batch) is Tensor and batch.is_cpu):
        return batch
    return move_data_to_device(batch, torch.device("cpu"))
