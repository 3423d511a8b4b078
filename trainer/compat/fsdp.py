"""The private names of Lightning and torch that sharded training needs."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from restrike.compat.lightning import SpawnLauncher, pl


def is_fsdp_module(module: nn.Module) -> bool:
    """Whether `fully_shard` was applied to it. This imports nothing, so it works with any torch."""
    return hasattr(type(module), "_get_fsdp_state")


def class_before_sharding(module: object) -> type:
    """`fully_shard` gives a module a class of its own making."""
    kinds = type(module).__mro__ if isinstance(module, nn.Module) else [type(module)]
    return next(kind for kind in kinds if not hasattr(kind, "_get_fsdp_state"))


def name_before_compiling(name: str) -> str:
    """Of a parameter or buffer."""
    return name.replace("_orig_mod.", "")


def must_gather(unit: Any) -> bool:
    """Whether a call of this FSDP module would now start an all-gather."""
    return any(group.is_sharded and group._all_gather_result is None for group in _groups(unit))


def holds_unreduced_gradients(unit: Any) -> bool:
    """As after a backward pass with `set_requires_gradient_sync(False)`. They are in no parameter's `grad`."""
    parts = [part for group in _groups(unit) for part in group.fsdp_params if hasattr(part, "_unsharded_param")]
    held = [one for part in parts for one in (part.unsharded_accumulated_grad, part._unsharded_param.grad)]
    return any(one is not None for one in (*held, *(group._partial_reduce_output for group in _groups(unit))))


def _groups(unit: Any) -> list[Any]:
    state = unit._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return list(filter(None, groups))


def is_view(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value._base is not None


def set_device_mesh(module: pl.LightningModule, mesh: Any) -> None:
    module._device_mesh = mesh


def convert_tensors(module: pl.LightningModule, convert: Callable[[torch.Tensor], Any], device: torch.device) -> None:
    """As `module.to(device)`, but `convert` decides for each tensor."""
    module._apply(convert)
    for layer in module.modules():
        if isinstance(layer, pl.LightningModule):
            layer._device = device


def own_tensors(layer: nn.Module) -> list[dict[str, Any]]:
    """The dicts in which a layer keeps its parameters and its buffers."""
    return [layer._parameters, layer._buffers]


def initializer_of(layer: nn.Module) -> Callable[[], object] | None:
    """torch's attention layer has the method under a private name."""
    return getattr(layer, "reset_parameters", None) or getattr(layer, "_reset_parameters", None)


def sync_batch_norm(strategy: pl.strategies.ParallelStrategy, module: nn.Module) -> None:
    """If `Trainer(sync_batchnorm=True)` asks for it."""
    if strategy._layer_sync is not None:
        strategy._layer_sync.apply(module)


def unscale_with(scaler: Any, local: Callable[[torch.Tensor], torch.Tensor], agree: Callable[[Any], object]) -> None:
    """Make a GradScaler work on the `local` part of each gradient, and `agree` on its flag for an overflow."""

    def unscale(optimizer: torch.optim.Optimizer, scale: torch.Tensor, found: torch.Tensor, *args: Any) -> object:
        gradients = [one.grad for group in optimizer.param_groups for one in group["params"] if one.grad is not None]
        parts = [part.detach() for part in map(local, gradients) if part.numel()]
        for part in parts:  # each stands in for its parameter
            part.grad = part.detach()
        flags = type(scaler)._unscale_grads_(
            scaler, SimpleNamespace(param_groups=[{"params": parts}]), scale, found, *args
        )
        overflow = sum((flag.to(found.device) for flag in flags.values()), found)
        agree(overflow)
        return {found.device: overflow.clamp(max=1)}

    scaler._unscale_grads_ = unscale


def return_weights_with(strategy: pl.strategies.Strategy, gathered: Callable[[Any], Any]) -> None:
    """In a spawned rank, which ends by handing `module.state_dict()` to its parent through a file."""
    launcher = strategy.launcher
    if not isinstance(launcher, SpawnLauncher):
        return

    def collect(trainer: pl.Trainer, results: object) -> object:
        module = trainer.lightning_module
        weights = gathered(module.state_dict()) if trainer.state.fn == "fit" else {}
        vars(module)["state_dict"] = lambda: weights
        strategy.checkpoint_io = pl.plugins.TorchCheckpointIO()  # only one rank writes this file
        return type(launcher)._collect_rank_zero_results(launcher, trainer, results)

    vars(launcher)["_collect_rank_zero_results"] = collect


class ModelParallelBase(pl.strategies.ModelParallelStrategy):
    @property
    def saves_shards(self) -> bool:
        """The argument `save_distributed_checkpoint`."""
        return self._save_distributed_checkpoint
