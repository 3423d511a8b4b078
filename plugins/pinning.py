from typing import Any

import torch
from lightning_utilities import apply_to_collection


def pinned(batch: Any) -> Any:
    """`batch` with its dense host tensors in page-locked memory."""
    return apply_to_collection(batch, torch.Tensor, _pinned_tensor, allow_frozen=True)


def _pinned_tensor(tensor: torch.Tensor) -> torch.Tensor:
    ordinary = type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_nested
    if not ordinary or tensor.device.type != "cpu" or tensor.is_pinned():
        return tensor
    # Unlike `pin_memory()`, this also takes expanded tensors.
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor)
