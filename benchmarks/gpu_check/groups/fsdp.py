"""Exact resume under FSDPPlugin, with a rank for each GPU. Each unbroken run also saves after `fit`."""

import torch
from gpu_check.models import Classifier, Transformer, loader
from gpu_check.runs import resume_checks
from gpu_check.setting import Unavailable

from restrike.plugins import FSDPPlugin
from restrike.plugins.fsdp.sharded import OLDEST_TORCH, has_new_torch


def checks(setting):
    if not has_new_torch():
        raise Unavailable(f"FSDPPlugin needs torch {OLDEST_TORCH}")
    if setting.on_gpu and not torch.distributed.is_nccl_available():
        raise Unavailable("this torch is built without NCCL")
    width, rows, ranks = setting.size(32, 2), setting.size(16, 4), setting.ranks

    def make(net, last_rows, flags, **options):
        loaders = [loader(7 * rows * ranks + last_rows, rows, shuffle=True), loader(rows * ranks + 1, rows)]
        return Classifier(net(width)), loaders, {"strategy": FSDPPlugin(**options), **flags}

    makers = {
        "a transformer in 16-mixed with one row in the last step": lambda: make(
            Transformer, 1, {"precision": "16-mixed"}
        ),
        "a transformer in bf16-mixed with activation checkpointing": lambda: make(
            Transformer, rows * ranks, {"precision": "bf16-mixed"}, activation_checkpointing=True
        ),
        "a transformer with background saves": lambda: make(Transformer, rows * ranks, {"async_checkpoints": True}),
    }
    return resume_checks(setting, {f"{name} ({ranks} ranks)": maker for name, maker in makers.items()})
