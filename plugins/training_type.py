from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch
from lightning_utilities import apply_to_collection

from restrike.compat.lightning import pl

#: Tensors, arrays and plain Python values, by name.
StateDict = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class StepResult:
    """What a plugin did with one host batch."""

    outputs: Any = None  # handed to the `on_train_batch_end` hooks
    updates: int = 1  # how many times the weights were updated; 0 if gradients were only accumulated


class TrainingTypePlugin(pl.strategies.Strategy):
    """A Lightning `Strategy` that may also reshape loaders, take over optimization, and save state of its own.

    Each `on_reset_*_dataloader` hook gets one loader, after sharding and before anything is counted:

        class Tripled(SingleDevicePlugin):
            def on_reset_train_dataloader(self, dataloader):
                return DataLoader(dataloader.dataset, 3 * dataloader.batch_size, sampler=dataloader.sampler)
    """

    #: How many updates `optimize` makes for one batch, for `estimated_stepping_batches`; 1/n if it accumulates n.
    updates_per_batch: int | Fraction = 1
    #: Set by the loop for each step: this rank's rows over the mean of all ranks' rows. 0 if it has only padding.
    share: float = 1.0

    def on_reset_train_dataloader(self, dataloader: Any) -> Any:
        return self._reshape_loader(dataloader, "train")

    def on_reset_val_dataloader(self, dataloader: Any) -> Any:
        return self._reshape_loader(dataloader, "val")

    def on_reset_test_dataloader(self, dataloader: Any) -> Any:
        return self._reshape_loader(dataloader, "test")

    def on_reset_predict_dataloader(self, dataloader: Any) -> Any:
        return self._reshape_loader(dataloader, "predict")

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        if (device or self.root_device).type == "cuda":
            # Lightning copies with non_blocking=True, which takes effect only from pinned memory.
            batch = apply_to_collection(batch, torch.Tensor, _pinned, allow_frozen=True)
        return super().batch_to_device(batch, device, dataloader_idx)

    def optimize(self, batch: Any, batch_idx: int) -> StepResult:
        """Override to do the forward pass, backward pass, accumulation and updates for one host batch.

        The loop then does none of these. It advances `global_step` and step schedulers by the result's `updates`.
        """
        raise NotImplementedError(f"{type(self).__name__} leaves optimization to the Trainer's loop.")

    @property
    def takes_over_optimization(self) -> bool:
        return type(self).optimize is not TrainingTypePlugin.optimize

    def state_dict(self) -> StateDict:
        """Whatever this plugin needs, on this rank, to go on exactly: tensors, arrays and plain Python values."""
        return {}

    def load_state_dict(self, state: StateDict) -> None:
        """Restore what `state_dict` gave. Called on resume, once the model and the optimizers are restored."""

    def _reshape_loader(self, dataloader: object, stage: str) -> object:
        return dataloader


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    dense = type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_nested
    if not dense or tensor.device.type != "cpu" or tensor.is_pinned():
        return tensor
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor)  # `pin_memory()` refuses expanded tensors
