"""Collectives for flags and Python objects. With one process they cost nothing."""

from typing import TypeVar

import torch
import torch.distributed as dist

from restrike.compat.host_groups import host_channel, host_group
from restrike.compat.lightning import pl

T = TypeVar("T")


def gather(trainer: pl.Trainer, value: T) -> list[T]:
    """Every rank's `value`, in the order of ranks."""
    if not is_connected(trainer):
        return [value]
    values = [value] * trainer.world_size
    with torch.inference_mode(False):  # gloo's threads cannot write to inference tensors
        dist.all_gather_object(values, value, group=host_group(trainer.strategy))
    return values


def any_rank(trainer: pl.Trainer, *flags: bool) -> list[bool]:
    """For each flag, whether it is set on any rank."""
    if trainer.world_size == 1:
        return list(flags)
    group, device = host_channel(trainer.strategy)
    with torch.inference_mode(False):
        counts = torch.tensor(flags, dtype=torch.int32, device=device)
        if group is not None:
            dist.all_reduce(counts, group=group)
        else:
            counts = trainer.strategy.reduce(counts, reduce_op="sum")
    return [count > 0 for count in counts.tolist()]


def is_connected(trainer: pl.Trainer) -> bool:
    return trainer.world_size > 1 and dist.is_available() and dist.is_initialized()
