"""Notes how a DTensor was spread over its mesh, and makes one like it on the mesh of the run that loads it."""

import torch
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, empty

from restrike.checkpoints.shards.places import Spread
from restrike.compat import sharding


def describe(tensor: DTensor) -> Spread:
    mesh = tensor.device_mesh
    return {
        "mesh_names": list(mesh.mesh_dim_names or ()),
        "mesh_shape": list(mesh.shape),
        "splits": [getattr(placement, "dim", None) for placement in tensor.placements],
        "split_factors": [getattr(placement, "split_factor", None) for placement in tensor.placements],
    }


def empty_like(
    saved: Spread, shape: tuple[int, ...], dtype: torch.dtype, mesh: DeviceMesh
) -> tuple[DTensor, tuple[int, ...]]:
    """The tensor, and where this rank's part begins in it."""
    names, splits = tuple(saved.get("mesh_names", ())), saved["splits"]
    if 0 < len(names) < mesh.ndim and names == tuple(name for name in mesh.mesh_dim_names or () if name in names):
        mesh = mesh[names]
    placements: list[Placement] = [Replicate()] * mesh.ndim
    if list(mesh.shape) == saved.get("mesh_shape"):
        for number, (dim, factor) in enumerate(zip(splits, saved["split_factors"], strict=True)):
            if dim is not None:
                placements[number] = Shard(dim) if factor is None else sharding.strided_shard(dim, factor)
    elif len(splits) == mesh.ndim:
        placements = [Replicate() if dim is None else Shard(dim) for dim in splits]
    elif dims := [dim for dim in splits if dim is not None]:
        placements[max((number for number, size in enumerate(mesh.shape) if size > 1), default=0)] = Shard(dims[0])
    tensor = empty(torch.Size(shape), dtype=dtype, device_mesh=mesh, placements=placements)
    (item,) = create_default_local_save_plan({"": tensor}, False).items
    assert item.tensor_data is not None
    return tensor, tuple(item.tensor_data.chunk.offsets)
