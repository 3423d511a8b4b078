"""While a unit runs, its layers hold gathered copies, which FSDP then drops. This makes them act as the parameters."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from restrike.compat.fsdp import GatheredCopy, copy_all, gathered_copies, gradient_hooks, note_shards, replace_part
from restrike.compat.lightning import rank_zero_warn
from restrike.plugins.fsdp.replaced import take_whole_tensors
from restrike.plugins.tensors import local, same_layout

_MARK = "restrike_follows_shards"


def follow_shards(outermost: nn.Module, units: tuple[nn.Module, ...]) -> None:
    """A module stays sharded, so a later call finds the hooks in place."""
    for unit in units:
        note_shards(unit)
    for layer in outermost.modules():
        if _MARK not in vars(layer):
            vars(layer)[_MARK] = True
            layer.register_load_state_dict_pre_hook(take_whole_tensors)
            if layer in units:
                layer.register_forward_pre_hook(torch.compiler.disable(_lend_hooks))
                layer.register_forward_hook(torch.compiler.disable(_keep_changes), prepend=True)


def _lend_hooks(unit: nn.Module, args: object) -> None:
    for one in gathered_copies(unit):
        vars(one.whole).update(vars(one.shard))
        for kind, functions in gradient_hooks(one.shard, before_reduction=True).items():
            if getattr(one.whole, kind) is not functions:
                setattr(one.whole, kind, functions)


@torch.no_grad()
def _keep_changes(unit: nn.Module, args: object, output: object) -> None:
    """Such as a clamp, a moving average or unfreezing. A change through `data` leaves no trace, so all is copied."""
    alike = []
    for one in gathered_copies(unit):
        if one.shard.requires_grad != one.whole.requires_grad:
            one.shard.requires_grad_(one.whole.requires_grad)
        _reattach(one)
        if not one.part.numel():
            continue
        rows = one.whole.narrow(one.dim, one.start, one.part.size(one.dim))
        if rows.device != one.part.device:  # offloaded, where a copy for each call would cost too much
            continue
        if rows.dtype == one.part.dtype:
            alike.append((one.part, rows))
        else:  # what is unchanged keeps its precision
            torch.where(rows == one.part.to(rows.dtype), one.part, rows.to(one.part.dtype), out=one.part)
    if alike:
        copy_all(*zip(*alike, strict=True))


def _reattach(one: GatheredCopy) -> None:
    """After `parameter.data = ...` it would never again see what FSDP gathers."""
    if one.whole.data_ptr() != one.buffer.data_ptr():
        one.whole.data = one.buffer.data[: one.whole.numel()].view(one.whole.shape).copy_(one.whole)


def mend_dtensors() -> None:
    """torch's class ignores `tensor.data = ...`, and gives one rank's term of a sum or norm as `item()`."""
    from torch.distributed.tensor import DTensor

    if "data" in vars(DTensor):
        return
    data: Any = torch.Tensor.data

    def assign(tensor: DTensor, value: object) -> None:
        if isinstance(value, DTensor) and (value.shape, value.dtype) == (tensor.shape, tensor.dtype):
            value = value if same_layout(value, tensor) else value.redistribute(placements=tensor.placements)
            replace_part(tensor, local(value))
        else:
            data.__set__(tensor, value)

    def warning_before(convert: Callable[[DTensor], object]) -> Callable[[DTensor], object]:
        def converted(tensor: DTensor) -> object:
            if tensor.device_mesh.size() > 1 and any(one.is_partial() for one in tensor.placements):
                rank_zero_warn(
                    "`item()` or `float()` of a norm, sum or mean of a sharded tensor gives only this rank's part. "
                    "Call `full_tensor()` first, on every rank, or pass the tensor itself to `self.log`."
                )
            return convert(tensor)

        return converted

    members = {name: warning_before(getattr(DTensor, name)) for name in ("item", "__float__")}
    for name, member in {**members, "data": property(data.__get__, assign)}.items():
        setattr(DTensor, name, member)
