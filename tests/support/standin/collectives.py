"""The default process group of the stand-in device. Like NCCL's it refuses CPU tensors; gloo does the work."""

import torch
import torch.distributed as dist
from pytorch_lightning.overrides.distributed import _register_ddp_comm_hook
from pytorch_lightning.strategies import DDPStrategy
from torch._C._distributed_c10d import _create_work_from_future
from torch.utils._pytree import tree_leaves, tree_map

from support.standin import NAME
from support.standin.device import host_view, is_ours


def _collective(name):
    def run(self, *args, **kwargs):
        if not all(is_ours(leaf) for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)):
            raise RuntimeError("No backend type associated with device type cpu")
        with torch.inference_mode(False):  # gloo's threads cannot write to inference tensors
            getattr(self.gloo, name)(*tree_map(host_view, args), **kwargs).wait()
        future = torch.futures.Future()
        future.set_result(args[0] if args else None)
        return _create_work_from_future(future)

    return run


class DeviceOnlyGroup(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    allgather, allreduce, broadcast = map(_collective, ("allgather", "allreduce", "broadcast"))
    _device_types = property(lambda self: [torch.device(NAME)])

    def barrier(self, opts=None):
        return self.gloo.barrier()

    def getBackendName(self):
        return "deviceonly"


def _register_hooks(strategy):
    """Lightning does this only on CUDA."""
    _register_ddp_comm_hook(strategy.model, strategy._ddp_comm_state, strategy._ddp_comm_hook)


def install():
    dist.Backend.register_backend("deviceonly", DeviceOnlyGroup, devices=[NAME])
    connect = dist.init_process_group  # which binds only a backend in C++ to a device
    dist.init_process_group = lambda *args, device_id=None, **kwargs: connect(*args, **kwargs)
    DDPStrategy.determine_ddp_device_ids = lambda self: None  # with ids, Lightning would make a CUDA stream
    DDPStrategy._register_ddp_hooks = _register_hooks
