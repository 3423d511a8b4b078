"""The private names of Lightning and torch that sharded training needs."""

from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard
from weakref import WeakValueDictionary

import torch
from torch import nn

from restrike.compat.lightning import SpawnLauncher, pl

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import FSDPModule

    class Unit(FSDPModule, nn.Module):
        """What `fully_shard` makes of a module."""


# By the shard's id, since a weak reference to a DTensor would make `module.to` fail.
_RECORDS: WeakValueDictionary[int, Any] = WeakValueDictionary()


def is_fsdp_module(module: nn.Module) -> TypeGuard["Unit"]:
    """Whether `fully_shard` was applied to it. This imports nothing, so it works with any torch."""
    return hasattr(type(module), "_get_fsdp_state")


def class_before_sharding(module: object) -> type:
    """`fully_shard` gives a module a class of its own making."""
    kinds = type(module).__mro__ if isinstance(module, nn.Module) else [type(module)]
    return next(kind for kind in kinds if not hasattr(kind, "_get_fsdp_state"))


def name_before_compiling(name: str) -> str:
    """Of a parameter or buffer."""
    return name.replace("_orig_mod.", "")


def must_gather(unit: nn.Module) -> bool:
    """Whether a call of this FSDP module would now start an all-gather."""
    return any(group.is_sharded and group._all_gather_result is None for group in _groups(unit))


def holds_unreduced_gradients(unit: nn.Module) -> bool:
    """As after a backward pass with `set_requires_gradient_sync(False)`. They are in no parameter's `grad`."""
    parts = [part for group in _groups(unit) for part in group.fsdp_params if hasattr(part, "_unsharded_param")]
    held = [one for part in parts for one in (part.unsharded_accumulated_grad, part._unsharded_param.grad)]
    return any(one is not None for one in (*held, *(group._partial_reduce_output for group in _groups(unit))))


class GatheredCopy(NamedTuple):
    whole: nn.Parameter
    buffer: torch.Tensor  # that FSDP gathers into
    shard: nn.Parameter
    part: torch.Tensor  # the shard's local tensor
    dim: int
    start: int


def gathered_copies(unit: nn.Module) -> Iterator[GatheredCopy]:
    """Of a unit that is whole now. Tensor-parallel and quantized parameters have another layout, and are left out."""
    for group in _groups(unit):
        for one in group.fsdp_params if group.is_unsharded else ():
            part, dim = one.sharded_param._local_tensor, one.fsdp_placement.dim
            if not one.is_dtensor and type(part) is torch.Tensor:
                start = getattr(one.mesh_info, "shard_mesh_rank", 0) * one.padded_sharded_param_size[dim]
                yield GatheredCopy(one._unsharded_param, one.all_gather_outputs[0], one.sharded_param, part, dim, start)


def note_shards(unit: nn.Module) -> None:
    """For `replace_part`."""
    _RECORDS.update({id(one.sharded_param): one for group in _groups(unit) for one in group.fsdp_params})


def replace_part(tensor: Any, part: torch.Tensor) -> None:
    """Give a DTensor new memory with these values. FSDP gathers from a padded tensor, which must be that memory."""
    record = _RECORDS.get(id(tensor))
    if record is None or record.sharded_param is not tensor or type(part) is not torch.Tensor:
        tensor._local_tensor = part
        return
    old = record._sharded_param_data
    record._sharded_param_data = torch.zeros_like(old, pin_memory=record.pin_memory)
    padded, dim = record._sharded_param_data.view(record.padded_sharded_param_size), record.fsdp_placement.dim
    tensor._local_tensor = padded.narrow(dim, 0, part.size(dim)).copy_(part)


def gradient_hooks(parameter: torch.Tensor, *, before_reduction: bool = False) -> dict[str, object]:
    """The attributes that hold them. FSDP itself calls the second kind, on the shard."""
    kinds = ("_backward_hooks",) if before_reduction else ("_backward_hooks", "_post_accumulate_grad_hooks")
    return {kind: hooks for kind in kinds if (hooks := getattr(parameter, kind))}


def has_gradient_hook(parameter: torch.Tensor, hook: object) -> bool:
    return hook in (parameter._backward_hooks or {}).values()


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources))


def _groups(unit: Any) -> list[Any]:
    state = unit._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return list(filter(None, groups))


def is_view(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value._base is not None


def set_device_mesh(module: pl.LightningModule, mesh: "DeviceMesh | None") -> None:
    module._device_mesh = mesh


def convert_tensors(
    module: pl.LightningModule, convert: Callable[[torch.Tensor], torch.Tensor], device: torch.device
) -> None:
    """As `module.to(device)`, but `convert` decides for each tensor."""
    attributes = {name: dict(vars(one)) for name, one in module.named_parameters()}
    module._apply(convert)
    for name, one in module.named_parameters():  # torch drops those of a DTensor
        vars(one).update(attributes.get(name, {}))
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


def unscale_with(
    scaler: Any, local: Callable[[torch.Tensor], torch.Tensor], agree: Callable[[torch.Tensor], object]
) -> None:
    """Make a GradScaler work on the `local` part of each gradient, and `agree` on its flag for an overflow."""

    def unscale(optimizer: torch.optim.Optimizer, scale: torch.Tensor, found: torch.Tensor, *args: object) -> object:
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


def return_weights_with(
    strategy: pl.strategies.Strategy, gathered: Callable[[dict[str, torch.Tensor]], object]
) -> None:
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
