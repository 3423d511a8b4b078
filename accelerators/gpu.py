import torch

from restrike.accelerators.accelerator import Accelerator
from restrike.compat.lightning import pl


class GPUAccelerator(Accelerator, pl.accelerators.CUDAAccelerator):
    """NVIDIA GPUs, through CUDA."""

    def get_random_state(self, device: torch.device) -> torch.Tensor | None:
        # Reading the state would start CUDA, after which this process could not fork its ranks.
        return torch.cuda.get_rng_state(device) if torch.cuda.is_initialized() else None

    def set_random_state(self, state: torch.Tensor, device: torch.device) -> None:
        torch.cuda.set_rng_state(state, device)
