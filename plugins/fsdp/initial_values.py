"""Gives all ranks one model to start from, with no need for a rank to hold all of one that is on the meta device."""

from collections.abc import Collection
from functools import partial

import torch
from torch import nn

from restrike.compat.fsdp import convert_tensors, initializer_of, own_tensors
from restrike.compat.lightning import MisconfigurationException, pl
from restrike.plugins.fsdp.units import submodules
from restrike.plugins.tensors import is_sharded, laid_out_as, of_rank_zero


@torch.no_grad()
def take_from_rank_zero(module: nn.Module, device: torch.device, *, buffers: bool = True) -> None:
    """As DDP does. Otherwise ranks with different seeds would each add a part of another model."""
    for tensor in (*module.parameters(), *(module.buffers() if buffers else ())):
        if not (is_sharded(tensor) or tensor.is_meta or tensor.is_sparse):
            first = of_rank_zero(tensor, device)
            if not torch.equal(first, tensor.to(device)):  # an expanded buffer cannot be written to
                tensor.copy_(first)


@torch.no_grad()
def materialize(module: pl.LightningModule, device: torch.device, loaded: Collection[str]) -> None:
    """Put a sharded module on its device, and give values to its meta tensors, unless `loaded` names them.

    One layer at a time is made whole and reset, so that its values are the same on any number of ranks. Resetting a
    DTensor on CPUs would draw the same numbers for each part.
    """
    paths = {id(layer): f"{name}.".lstrip(".") for name, layer in module.named_modules()}
    empty = [(layer, names) for layer in (*submodules(module), module) if (names := _on_meta(layer))]
    unknown = [paths[id(layer)] + name for layer, names in empty if not initializer_of(layer) for name in names]
    if unknown := [name for name in unknown if name not in loaded]:
        raise MisconfigurationException(
            f"{unknown[:5]} are on the meta device, and their layers have no `reset_parameters` to give them values. "
            "Define that method, or make these tensors on a real device."
        )
    convert_tensors(module, partial(_placed, device=device), device)
    for layer, names in empty:
        if (reset := initializer_of(layer)) is None:
            continue
        places = [(held, name, one) for held in own_tensors(layer) for name, one in held.items() if one is not None]
        for held, name, tensor in places:
            held[name] = torch.zeros(tensor.shape, dtype=tensor.dtype, device=device)
        reset()
        for held, name, tensor in places:
            if name in names:
                tensor.copy_(laid_out_as(of_rank_zero(held[name], device), tensor))
            held[name] = tensor


def _placed(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if tensor.is_meta:
        return torch.empty_like(tensor, device=device)
    return tensor if is_sharded(tensor) else tensor.to(device)  # a shard may be on the host on purpose


def _on_meta(layer: nn.Module) -> list[str]:
    return [name for held in own_tensors(layer) for name, one in held.items() if one is not None and one.is_meta]
