"""FSDP adds up the ranks' gradients by their places in one buffer, so all ranks must have those of the same layers."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist

from restrike.compat.host_groups import host_channel
from restrike.compat.lightning import pl


@contextmanager
def checking_use(parameters: Mapping[str, torch.Tensor], strategy: pl.strategies.Strategy) -> Iterator[None]:
    """Around a backward pass. Ranks that use all parameters do not communicate.

    If only some ranks do, the buffers differ in size, and the reduction itself fails.
    """
    trained = {name: one for name, one in parameters.items() if one.requires_grad}
    used: set[int] = set()
    with ExitStack() as hooks:
        for parameter in trained.values():
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(lambda one: used.add(id(one))))
        yield
    if not used or len(used) == len(trained):
        return
    unused = [name for name, one in trained.items() if id(one) not in used]
    digest, (group, device) = zlib.crc32(" ".join(unused).encode()), host_channel(strategy)
    dist.all_reduce(extremes := torch.tensor([digest, -digest], device=device), dist.ReduceOp.MAX, group)
    if extremes.sum():
        raise RuntimeError(
            f"The ranks have used different parameters in this step, and FSDP has mixed up their gradients. Rank "
            f"{dist.get_rank()} has none for {unused[:5]}. Pass FSDPPlugin(find_unused_parameters=True), or make "
            "the loss depend on the same parameters on every rank."
        )
