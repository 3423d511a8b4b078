"""The private names of torch that sharded checkpoints depend on. Importing this needs torch 2.6."""

from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.tensor import Placement
from torch.distributed.tensor.placement_types import _StridedShard


def stored_at(file: str, offset: int, length: int, **ours: object) -> object:
    """Where a chunk is, as torch's own reader wants it in `.metadata`. That reader ignores further attributes."""
    place = _StorageInfo(file, offset, length)
    vars(place).update(ours)
    return place


def strided_shard(dim: int, split_factor: int) -> Placement:
    """What FSDP makes of a dimension that tensor parallelism has already split."""
    return _StridedShard(dim, split_factor=split_factor)
