from restrike.accelerators.accelerator import Accelerator
from restrike.accelerators.cpu import CPUAccelerator
from restrike.accelerators.gpu import GPUAccelerator
from restrike.compat.lightning import pl


def accelerator_of(trainer: pl.Trainer) -> Accelerator:
    """The trainer's accelerator or, if the user passed one of Lightning's, ours for the same device."""
    if isinstance(trainer.accelerator, Accelerator):
        return trainer.accelerator
    return GPUAccelerator() if trainer.strategy.root_device.type == "cuda" else CPUAccelerator()
