"""Makes an error on one rank an error on all, so that none is left waiting for another."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Optional, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")
Group = Optional["dist.ProcessGroup"]  # None is the default group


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


@contextmanager
def together(group: Group) -> Iterator[None]:
    """Every rank must enter it. What runs inside must not wait for another rank's main thread."""
    try:
        yield
    except Exception as error:
        of_all_ranks(_sendable(error), group)
        raise
    for other in of_all_ranks(None, group):
        if other is not None:
            raise other


def _sendable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"Another rank failed with {error!r}.")
