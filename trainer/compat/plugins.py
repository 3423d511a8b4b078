"""The private names of Lightning, torch and torchmetrics that the plugins need."""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from restrike.compat.lightning import pl

#: A context in which operations on a subclass of `Tensor` give plain tensors.
disable_tensor_subclasses = torch._C.DisableTorchFunctionSubclass


class DDPBase(pl.strategies.DDPStrategy):
    def on_model_wrapped(self, wrapper: DistributedDataParallel) -> None:
        """Called before communication hooks are registered. An override of `configure_ddp` would come too late."""

    def _setup_model(self, model: nn.Module) -> DistributedDataParallel:
        wrapper = super()._setup_model(model)
        self.on_model_wrapped(wrapper)
        return wrapper

    def synced_buffers(self) -> dict[str, torch.Tensor]:
        """The buffers that DDP broadcasts, by name."""
        assert self.lightning_module is not None
        ignored = getattr(self.lightning_module, "_ddp_params_and_buffers_to_ignore", ())
        return {name: buffer for name, buffer in self.lightning_module.named_buffers() if name not in ignored}


def set_root_device(strategy: pl.strategies.SingleDeviceStrategy, device: torch.device) -> None:
    strategy._root_device = device


def tensor_versions(tensors: list[torch.Tensor]) -> list[int]:
    """For each tensor, a counter of its in-place changes. Reading it runs no code of a subclass."""
    with disable_tensor_subclasses():
        return [object.__getattribute__(tensor, "_version") for tensor in tensors]


def ignore_moves(module: nn.Module) -> None:
    """Keep the tensors of `module` where they are when a parent is moved. It adds one entry to `vars(module)`."""
    vars(module)["_apply"] = lambda *args, **kwargs: module
