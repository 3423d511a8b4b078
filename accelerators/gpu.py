from restrike.accelerators.accelerator import Accelerator
from restrike.compat.lightning import pl


class GPUAccelerator(Accelerator, pl.accelerators.CUDAAccelerator):
    """NVIDIA GPUs, through CUDA.

    The flags choose it:

        trainer = Trainer(gpus=1 if GPUAccelerator.is_available() else 0)
    """
