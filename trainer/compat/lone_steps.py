"""An evaluation step that some rank has no batch for. A collective in it would hang, or meet that rank's next one."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch.distributed as dist

# Methods of a process group, as all versions of torch name them.
_COLLECTIVES = (
    *("allreduce", "allreduce_coalesced", "allgather", "allgather_coalesced", "_allgather_base", "all_gather_single"),
    *("alltoall", "alltoall_base", "all_to_all_single", "barrier", "broadcast", "gather", "scatter", "reduce"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single"),
)


@contextmanager
def refusing_collectives() -> Iterator[None]:
    """On this thread and the default group. A dispatch mode would keep `torch.compile` from running the step."""
    thread, kind = threading.current_thread(), dist.ProcessGroup
    stock = {name: vars(kind)[name] for name in _COLLECTIVES if name in vars(kind)}

    def refusing(name: str, method: Callable[..., object]) -> Callable[..., object]:
        def call(group: "dist.ProcessGroup", *args: object, **kwargs: object) -> object:
            if group is dist.group.WORLD and threading.current_thread() is thread:
                raise RuntimeError(
                    f"A collective ({name}) was called in a last evaluation step that some ranks have no batch for. "
                    "Call it in the epoch-end hook instead, or give the loader a DistributedSampler, which pads."
                )
            return method(group, *args, **kwargs)

        return call

    try:
        for name in stock:
            setattr(kind, name, refusing(name, getattr(kind, name)))
        yield
    finally:
        for name, method in stock.items():
            setattr(kind, name, method)
