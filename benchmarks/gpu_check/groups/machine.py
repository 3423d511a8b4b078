"""What the report says about the machine."""

import json
import os
import platform
from importlib import metadata

import torch
from gpu_check.setting import Unavailable

import restrike

PACKAGES = ("pytorch-lightning", "torchmetrics", "numpy", "simplejpeg", "jax", "optax", "nvidia-dali")


def describe(setting):
    if setting.on_gpu and not torch.cuda.is_available():
        raise Unavailable(f"torch {torch.__version__} sees no CUDA GPU. To run on the CPU, pass --rehearse.")
    gpus = [torch.cuda.get_device_name(number) for number in range(torch.cuda.device_count())]
    versions = {str(one.name).replace("_", "-"): one.version for one in metadata.distributions()}
    nccl = torch.cuda.nccl.version() if gpus and torch.distributed.is_nccl_available() else None
    facts = {
        "restrike": restrike.__version__,
        "system": f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}",
        "GPUs": ", ".join(f"{gpus.count(name)} x {name}" for name in dict.fromkeys(gpus)) or "none",
        "torch": f"{torch.__version__}, CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}, NCCL {nccl}",
        "packages": ", ".join(f"{name} {versions[name]}" for name in sorted(versions) if name.startswith(PACKAGES)),
        "ranks": setting.size(len(gpus), 2),
    }
    return json.dumps(facts)


def checks(setting):
    return {"machine": lambda: describe(setting)}
