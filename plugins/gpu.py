from typing import Any

import torch

from restrike.plugins.pinning import pinned
from restrike.plugins.single_device import SingleDevicePlugin


class GPUPlugin(SingleDevicePlugin):
    """One CUDA GPU. Batches cross from pinned memory, so the host does not wait for the copy."""

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        # Lightning copies with non_blocking=True, which only takes effect from pinned memory.
        return super().batch_to_device(pinned(batch), device, dataloader_idx)
