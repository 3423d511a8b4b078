"""The private parts of `torch.nn.Module`: the buffers that its `state_dict` leaves out."""

import torch


def non_persistent_buffers(layer: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    """The layer's own, without those of its children."""
    return {name: buffer for name, buffer in layer._buffers.items() if name in layer._non_persistent_buffers_set}
