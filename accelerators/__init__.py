"""Hardware: whether it is there, its devices, and its random state."""

from restrike.accelerators.accelerator import Accelerator
from restrike.accelerators.cpu import CPUAccelerator
from restrike.accelerators.gpu import GPUAccelerator
from restrike.accelerators.ipu import IPUAccelerator

__all__ = ["Accelerator", "CPUAccelerator", "GPUAccelerator", "IPUAccelerator"]
