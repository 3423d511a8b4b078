"""Collectives for flags and Python objects. With one process they cost nothing."""

from typing import Optional, TypeVar

import torch
import torch.distributed as dist

from restrike.compat.host_groups import host_channel, host_group
from restrike.compat.lightning import pl

T = TypeVar("T")
Group = Optional["dist.ProcessGroup"]  # None is the default group


def gather(trainer: pl.Trainer, value: T) -> list[T]:
    """Every rank's `value`, in the order of ranks."""
    return of_all_ranks(value, host_group(trainer.strategy)) if is_connected(trainer) else [value]


def place(group: Group) -> tuple[int, int]:
    """This rank, and how many there are."""
    return (dist.get_rank(group), dist.get_world_size(group)) if dist.is_initialized() else (0, 1)


def of_all_ranks(value: T, group: Group) -> list[T]:
    """For small values."""
    values = [value] * place(group)[1]
    if len(values) > 1:
        with torch.inference_mode(False):  # gloo's threads cannot write to inference tensors
            dist.all_gather_object(values, value, group=group)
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
