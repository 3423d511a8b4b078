from restrike.accelerators.accelerator import Accelerator
from restrike.compat.lightning import pl


class GPUAccelerator(Accelerator, pl.accelerators.CUDAAccelerator):
    """NVIDIA GPUs, through CUDA."""
