"""A small sharded checkpoint with every kind of member, and the whole tensors that it should come back as."""

import os
import uuid

import fsspec
import pytest
import torch

from restrike.plugins.tensors import is_sharded

needs_fsdp2 = pytest.mark.skipif(torch.__version__ < "2.7", reason="FSDPPlugin needs torch 2.7")


def whole(seed=0):
    generator = torch.Generator().manual_seed(seed)

    def random(*shape, dtype=torch.float32):
        return torch.randn(shape, generator=generator).to(dtype)

    weights = {"even": random(6, 4), "uneven": random(5, 3, dtype=torch.bfloat16), "one_row": random(1, 7)}
    return {
        "global_step": seed,
        "state_dict": {**weights, "columns": random(3, 5), "copied": random(4), "buffer": random(2)},
        "optimizer_states": [{"state": {0: {"step": torch.tensor(3.0), "moment": random(6, 4)}}, "param_groups": []}],
        "own": {"a.b": random(4), "a": {"b": random(4)}, "pair": (random(3, dtype=torch.int64), "text")},
        "odd": {"empty": random(0, 3), "scalar": random()},
    }


def sharded(checkpoint, mesh):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    def spread(key, value):
        if isinstance(value, dict):
            return {name: spread(name, member) for name, member in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(spread(key, member) for member in value)
        if not isinstance(value, torch.Tensor) or key in ("buffer", "step"):
            return value
        placement = {"columns": Shard(1), "copied": Replicate(), "scalar": Replicate()}.get(key, Shard(0))
        return distribute_tensor(value, mesh, [Replicate()] * (mesh.ndim - 1) + [placement], src_data_rank=None)

    return spread("", checkpoint)


def plain(value):
    """As lists and texts, which compare exactly. A DTensor is gathered."""
    if isinstance(value, dict):
        return {key: plain(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(plain, value))
    if isinstance(value, torch.Tensor):
        return str(value.dtype), tuple(value.shape), (value.full_tensor() if is_sharded(value) else value).tolist()
    return value


def connect(*shape):
    """On a rank of `on_ranks`: a store, and a mesh of that shape."""
    from torch.distributed.device_mesh import init_device_mesh

    from restrike.checkpoints.sharded import ShardedStore

    torch.distributed.init_process_group(
        "gloo", rank=int(os.environ["LOCAL_RANK"]), world_size=int(os.environ["WORLD_SIZE"])
    )
    return ShardedStore(), init_device_mesh("cpu", shape)


@pytest.fixture
def server():
    pytest.importorskip("moto")
    pytest.importorskip("s3fs")
    from support.s3 import serving

    with serving() as server:
        fsspec.filesystem("s3").mkdir(bucket := uuid.uuid4().hex)
        server.run = f"s3://{bucket}/lr=[0.1]"
        yield server
