from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch
from lightning_utilities.core.apply_func import is_namedtuple

from restrike.compat import cuda
from restrike.compat.lightning import pl

StepOutput = torch.Tensor | Mapping[str, object] | None
#: Tensors, arrays and plain Python values, by name.
StateDict = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class StepResult:
    """What a plugin's `optimize` did with one batch.

    For example:

        StepResult(outputs={"loss": torch.tensor(0.5)}, updates=3)

    Args:
        outputs: What the `on_train_batch_end` hooks are given.
        updates: How many times the weights were updated. It is 0 if gradients were only accumulated.
    """

    outputs: Any = None
    updates: int = 1


class TrainingTypePlugin(pl.strategies.Strategy):
    """A Lightning `Strategy` that may also reshape loaders, take over optimization, and save state of its own.

    Each `on_reset_*_dataloader` hook gets one loader, after sharding and before anything is counted:

        class Tripled(SingleDevicePlugin):
            def on_reset_train_dataloader(self, dataloader):
                return DataLoader(dataloader.dataset, 3 * dataloader.batch_size, sampler=dataloader.sampler)

    Args:
        accelerator: As for Lightning's `Strategy`. The Trainer fills in all three from its flags.
        checkpoint_io: What writes and reads the checkpoints.
        precision_plugin: What handles the Trainer's `precision`.
    """

    #: How many updates `optimize` makes for one batch, for `estimated_stepping_batches`; 1/n if it accumulates n.
    updates_per_batch: int | Fraction = 1
    #: Set by the loop for each step: this rank's rows over the mean of all ranks' rows. 0 if it has only padding.
    share: float = 1.0
    #: Whether each rank holds only a part of each parameter, so that a save needs every rank.
    shards_parameters = False

    def on_reset_train_dataloader(self, dataloader: Any) -> Any:
        """Return the loader to iterate in place of this training loader."""
        return self._reshape_loader(dataloader, "train")

    def on_reset_val_dataloader(self, dataloader: Any) -> Any:
        """Return the loader to iterate in place of this validation loader."""
        return self._reshape_loader(dataloader, "val")

    def on_reset_test_dataloader(self, dataloader: Any) -> Any:
        """Return the loader to iterate in place of this test loader."""
        return self._reshape_loader(dataloader, "test")

    def on_reset_predict_dataloader(self, dataloader: Any) -> Any:
        """Return the loader to iterate in place of this prediction loader."""
        return self._reshape_loader(dataloader, "predict")

    def batch_to_device(self, batch: object, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        if (device or self.root_device).type in cuda.DEVICE_TYPES:
            batch = _with_pinned_tensors(batch)  # Lightning copies with non_blocking=True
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


def _with_pinned_tensors(batch: Any) -> object:
    """Only plain containers are rebuilt. Another class may hold more than its items, so it stays as it is."""
    kind = type(batch)
    if kind in (dict, OrderedDict):
        return kind((key, _with_pinned_tensors(member)) for key, member in batch.items())
    if kind in (list, tuple):
        return kind(map(_with_pinned_tensors, batch))
    if is_namedtuple(batch) and not hasattr(batch, "to") and not hasattr(batch, "__dict__"):
        return kind(*map(_with_pinned_tensors, batch))
    return cuda.pinned(batch) if kind is torch.Tensor else batch
