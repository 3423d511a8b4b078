"""Training-type plugins: how a step runs, and how it is spread over devices."""

from restrike.plugins.ddp import DDPPlugin
from restrike.plugins.fsdp.plugin import FSDPPlugin
from restrike.plugins.gpu import GPUPlugin
from restrike.plugins.ipu.plugin import IPUPlugin
from restrike.plugins.single_device import SingleDevicePlugin
from restrike.plugins.training_type import StepResult, TrainingTypePlugin

__all__ = [
    "DDPPlugin",
    "FSDPPlugin",
    "GPUPlugin",
    "IPUPlugin",
    "SingleDevicePlugin",
    "StepResult",
    "TrainingTypePlugin",
]
