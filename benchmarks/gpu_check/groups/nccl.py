"""Exact resume under DDP, with a rank for each GPU. Each unbroken run also saves after `fit`."""

import torch
from gpu_check.models import Classifier, ResNet, Transformer, loader
from gpu_check.runs import resume_checks
from gpu_check.setting import Unavailable
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook

from restrike.plugins import DDPPlugin


def checks(setting):
    if setting.on_gpu and not torch.distributed.is_nccl_available():
        raise Unavailable("this torch is built without NCCL")
    width, rows, ranks = setting.size(32, 2), setting.size(16, 4), setting.ranks
    backend = setting.size("nccl", "gloo")

    def make(net, last_rows, flags=None, **options):
        train = loader(7 * rows * ranks + last_rows, rows, shuffle=True)
        strategy = DDPPlugin(process_group_backend=backend, **options)
        # A single rank would get Lightning's sampler, whose order follows the seed, and a resume has another seed.
        flags = {"strategy": strategy, "use_distributed_sampler": ranks > 1, **(flags or {})}
        return Classifier(net(width)), [train, loader(rows * ranks + 1, rows)], flags

    def compressed():
        state = PowerSGDState(None, start_powerSGD_iter=2)
        return make(Transformer, rows * ranks, ddp_comm_state=state, ddp_comm_hook=powerSGD_hook)

    makers = {
        "a ResNet with a short last step": lambda: make(ResNet, 2 * ranks + 1),
        "a transformer in 16-mixed, one row in the last step": lambda: make(Transformer, 1, {"precision": "16-mixed"}),
        # torch has no SyncBatchNorm for the CPU.
        "SyncBatchNorm": lambda: make(ResNet, rows * ranks, {"sync_batchnorm": setting.on_gpu}),
        "PowerSGD": compressed,
    }
    return resume_checks(setting, {f"{name} ({ranks} x {backend})": maker for name, maker in makers.items()})
