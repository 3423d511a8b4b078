"""The private names of Lightning, torch and torchmetrics that the plugins need, to be installed and to run."""

import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from restrike.compat.lightning import pl, results_of
from restrike.compat.results import Results

#: A context in which operations on a subclass of `Tensor` give plain tensors.
disable_tensor_subclasses = torch._C.DisableTorchFunctionSubclass

_ANNOUNCED: "weakref.WeakSet[DistributedDataParallel]" = weakref.WeakSet()


class DDPBase(pl.strategies.DDPStrategy):
    def wrapping(self, model: nn.Module) -> AbstractContextManager[None]:
        """Around the making of the wrapper and `on_model_wrapped`."""
        return nullcontext()

    def on_model_wrapped(self, wrapper: DistributedDataParallel) -> None:
        """Called before communication hooks are registered. An override of `configure_ddp` would come too late."""

    def _setup_model(self, model: nn.Module) -> DistributedDataParallel:
        with self.wrapping(model):
            wrapper = super()._setup_model(model)
            self._announce(wrapper)
        return wrapper

    @property
    def model(self) -> nn.Module | None:
        return super().model

    @model.setter
    def model(self, model: nn.Module | None) -> None:
        """A subclass may make the wrapper in its own way."""
        self._model = model
        if isinstance(model, DistributedDataParallel):
            self._announce(model)

    def _announce(self, wrapper: DistributedDataParallel) -> None:
        if wrapper not in _ANNOUNCED:
            _ANNOUNCED.add(wrapper)
            self.on_model_wrapped(wrapper)

    @property
    def comm_state(self) -> object:
        """The argument `ddp_comm_state`."""
        return self._ddp_comm_state

    @property
    def averages_weights(self) -> bool:
        """Whether it was set up for local SGD."""
        return self._model_averaging_period is not None

    def synced_buffers(self) -> dict[str, torch.Tensor]:
        """The buffers that DDP broadcasts, by name."""
        assert self.lightning_module is not None
        ignored = getattr(self.lightning_module, "_ddp_params_and_buffers_to_ignore", ())
        return {name: buffer for name, buffer in self.lightning_module.named_buffers() if name not in ignored}


def comm_hook_states(model: nn.Module | None) -> list[object]:
    """The `state` of each communication hook of DDP. torch 2.0 keeps no list of them."""
    if not isinstance(model, DistributedDataParallel):
        return []
    return [state for _, state in getattr(model, "_comm_hooks", ())]


def set_root_device(strategy: pl.strategies.SingleDeviceStrategy, device: torch.device) -> None:
    strategy._root_device = device


def tensor_versions(tensors: list[torch.Tensor]) -> list[int]:
    """For each tensor, a counter of its in-place changes. Reading it runs no code of a subclass."""
    with disable_tensor_subclasses():
        return [object.__getattribute__(tensor, "_version") for tensor in tensors]


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def ignore_moves(module: nn.Module) -> None:
    """Keep the tensors of `module` where they are when a parent is moved. It adds one entry to `vars(module)`."""
    vars(module)["_apply"] = lambda *args, **kwargs: module


class ModuleWithExtraTensors(pl.LightningModule):
    """Its `state_dict` also holds tensors that are neither parameters nor buffers, even as another module's child."""

    def restrike_save_tensors(self, prefix: str) -> dict[str, torch.Tensor]:
        raise NotImplementedError

    def restrike_load_tensors(self, state: dict[str, torch.Tensor], prefix: str, errors: list[str]) -> list[str]:
        """Load the extra tensors that `state` has, or add to `errors`. Return the names of all extra tensors."""
        raise NotImplementedError

    def _save_to_state_dict(self, destination: dict[str, torch.Tensor], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update(self.restrike_save_tensors(prefix))

    def _load_from_state_dict(self, state_dict: dict[str, torch.Tensor], prefix: str, *args: Any) -> None:
        _metadata, _strict, missing_keys, _unexpected_keys, errors = args
        names = self.restrike_load_tensors(state_dict, prefix, errors)
        missing_keys.extend(name for name in names if name not in state_dict)
        rest = {name: value for name, value in state_dict.items() if name not in names}
        super()._load_from_state_dict(rest, prefix, *args)


def module_results(module: pl.LightningModule) -> Results | None:
    """What `module.log` writes to. None without a trainer, where `module.trainer` would raise."""
    return None if module._trainer is None else results_of(module._trainer)


def install_hardware(
    trainer: pl.Trainer, accelerator: pl.accelerators.Accelerator, strategy: pl.strategies.Strategy
) -> Sequence[torch.device | int | str]:
    """Swap in an accelerator and a strategy, and give the devices that the flags chose."""
    connector = trainer._accelerator_connector
    connector.accelerator = strategy.accelerator = accelerator
    if strategy is not connector.strategy:
        connector.strategy = strategy
        connector._lazy_init_strategy()
    return connector._parallel_devices


def install_checkpoint_io(trainer: pl.Trainer, files: pl.plugins.CheckpointIO) -> None:
    """Unless the user has given their own, or the strategy writes its files in its own way."""
    strategy = trainer.strategy
    if strategy._checkpoint_io is None and type(strategy).checkpoint_io is pl.strategies.Strategy.checkpoint_io:
        strategy.checkpoint_io = files


def ddp_arguments(stock: pl.strategies.DDPStrategy) -> dict[str, Any]:
    """What a name such as "ddp_spawn_find_unused_parameters_true" stands for."""
    return {"start_method": stock._start_method, **stock._ddp_kwargs}
