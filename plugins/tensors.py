"""Between whole tensors and DTensors, of which each rank holds a part."""

import copy
from typing import TYPE_CHECKING, Any, TypeGuard, TypeVar

import torch
import torch.distributed as dist

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

T = TypeVar("T")


def is_sharded(value: object) -> TypeGuard["DTensor"]:
    """Whether it is a DTensor. An older torch has no such class to ask."""
    return isinstance(value, torch.Tensor) and hasattr(value, "device_mesh")


def local(tensor: T) -> T | torch.Tensor:
    """This rank's part, which shares its memory. Any other value is given back."""
    return _detached(tensor).to_local() if is_sharded(tensor) else tensor


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """For a DTensor, every rank must call this."""
    return _detached(tensor).to(tensor.device_mesh.device_type).full_tensor() if is_sharded(tensor) else tensor


def _detached(tensor: "DTensor") -> Any:
    return tensor.detach()  # a DTensor too, though torch declares a Tensor


def of_rank_zero(tensor: torch.Tensor, device: torch.device, group: "dist.ProcessGroup | None" = None) -> torch.Tensor:
    """A copy on `device` of rank 0's tensor. Every rank must call this."""
    first = tensor.detach().to(device, copy=True, memory_format=torch.contiguous_format)
    dist.broadcast(first, src=0, group=group)
    return first


def same_layout(one: "DTensor", other: "DTensor") -> bool:
    return bool(one.device_mesh == other.device_mesh and one.placements == other.placements)


def laid_out_as(value: torch.Tensor, model: torch.Tensor, *, replicated: bool = False) -> torch.Tensor:
    """`value`, divided as `model` is, or whole if that is whole. Only a DTensor of another layout needs every rank."""
    if not is_sharded(model):
        return whole(value)
    if is_sharded(value) and same_layout(value, model):
        return value
    from torch.distributed.tensor import distribute_tensor

    placements = None if replicated else model.placements
    # A copy, since a view would keep the whole tensor's memory.
    return distribute_tensor(whole(value).detach(), model.device_mesh, placements, src_data_rank=None).clone()


def gathered(state: Any, *, keep: bool) -> Any:
    """Nested state with each DTensor whole and on the host. Every rank calls it; without `keep` it gets None there."""
    if is_sharded(state):
        tensor = whole(state)
        return tensor.cpu() if keep else None
    if isinstance(state, dict):
        # The ranks may have the keys in different orders.
        members = {key: gathered(state[key], keep=keep) for key in sorted(state, key=str)}
        if all(members[key] is value for key, value in state.items()):
            return state
        state = copy.copy(state)  # a module's `state_dict` has an attribute that loading needs
        state.update(members)
    elif type(state) in (list, tuple):
        return type(state)(gathered(value, keep=keep) for value in state)
    return state
