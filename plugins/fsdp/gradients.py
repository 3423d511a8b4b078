"""Averaging, clipping and unscaling, where an optimizer has sharded parameters and whole ones."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import nn

from restrike.compat.fsdp import has_gradient_hook, unscale_with
from restrike.compat.lightning import MisconfigurationException, pl
from restrike.plugins.tensors import is_sharded, local

if TYPE_CHECKING:
    from restrike.compat.fsdp import Unit


def average_over_ranks(parameter: nn.Parameter) -> None:
    """For a parameter that every rank keeps whole. It may be unfrozen later."""
    if (parameter.is_floating_point() or parameter.is_complex()) and not has_gradient_hook(parameter, _mean):
        is_trained = parameter.requires_grad
        parameter.requires_grad_().register_hook(_mean)
        parameter.requires_grad_(is_trained)


def ensure_averaging_on_cpus(units: tuple["Unit", ...]) -> None:
    """Asked for an average, the gloo of some versions of torch silently gives the sum. Every rank must call this."""
    reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
    ones = torch.ones(dist.get_world_size(), dtype=torch.float32, device="cpu")
    mean = ones.new_zeros(1)
    with suppress(RuntimeError):  # it may also refuse
        reduce_scatter(mean, ones, op=dist.ReduceOp.AVG)
    for unit in units if mean.item() != 1 else ():
        if not hasattr(unit, "set_force_sum_reduction_for_comms"):
            raise MisconfigurationException(
                f"On CPUs, the FSDP of torch {torch.__version__} adds the ranks' gradients where it should average "
                'them. Upgrade to torch 2.8 or newer, or use strategy="ddp".'
            )
        unit.set_force_sum_reduction_for_comms(True)  # FSDP then divides by itself


def adapt_precision(precision: pl.plugins.Precision) -> None:
    """Whatever its class. Ways to clip that the user has defined stay."""
    for name, function in (("clip_grad_by_norm", _clip_by_norm), ("clip_grad_by_value", _clip_by_value)):
        if getattr(type(precision), name) is getattr(pl.plugins.Precision, name):
            setattr(precision, name, function)
    if (scaler := getattr(precision, "scaler", None)) is not None:
        unscale_with(scaler, local, partial(dist.all_reduce, op=dist.ReduceOp.MAX))


def adapt_optimizer(optimizer: torch.optim.Optimizer) -> None:
    """On a GPU torch would choose kernels that update a whole list at once, and they refuse a mixed one."""
    for group in optimizer.param_groups:
        if group.get("foreach", False) is None and len(set(map(is_sharded, group["params"]))) > 1:
            group["foreach"] = False


def _mean(gradient: torch.Tensor) -> torch.Tensor:
    total = gradient.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total / dist.get_world_size()


def _gradients(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    return (one.grad for group in optimizer.param_groups for one in group["params"] if one.grad is not None)


@torch.no_grad()
def _clip_by_norm(optimizer: torch.optim.Optimizer, clip_val: float) -> None:
    """As `clip_grad_norm_`, with one collective."""
    gradients = list(_gradients(optimizer))
    if not gradients:
        return
    squares = []
    for gradient in gradients:
        part = local(gradient)
        norm = torch.linalg.vector_norm(part, dtype=torch.promote_types(part.dtype, torch.float32))
        squares.append(norm.square() / _copies(gradient))
    meshes = [one.device_mesh for one in gradients if is_sharded(one)]
    total = torch.stack([one.to(meshes[0].device_type) if meshes else one for one in squares]).sum()
    dist.all_reduce(total)
    factor = (clip_val / (total.sqrt() + 1e-6)).clamp(max=1.0)
    for part in map(local, gradients):
        part.mul_(factor.to(part.device))


def _copies(gradient: torch.Tensor) -> int:
    """How many ranks hold each of its elements."""
    count = dist.get_world_size()
    if is_sharded(gradient):
        for dimension, placement in enumerate(gradient.placements):
            count //= 1 if placement.is_replicate() else gradient.device_mesh.size(dimension)
    return count


@torch.no_grad()
def _clip_by_value(optimizer: torch.optim.Optimizer, clip_val: float) -> None:
    for gradient in _gradients(optimizer):
        local(gradient).clamp_(-clip_val, clip_val)
