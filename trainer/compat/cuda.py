"""What we rely on in CUDA and cuDNN beyond torch's documented behaviour."""

import contextlib
import mmap
import os
import weakref

import numpy as np
import torch
from torch import nn

#: The kinds of device that have pinned memory and cuDNN. torch calls ROCm's devices "cuda" too.
DEVICE_TYPES = {"cuda"}


def pinned(tensor: torch.Tensor) -> torch.Tensor:
    """A plain CPU tensor in pinned memory, from which alone a copy with `non_blocking=True` does not wait."""
    dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized or vars(tensor))
    if not dense or tensor.device.type != "cpu" or tensor.is_pinned():
        return tensor
    return pinned_copy(tensor)


def pinned_copy(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor)  # `pin_memory()` refuses expanded tensors


def lasting_pinned_bytes(size: int, device: torch.device) -> np.ndarray:
    """Pinned memory that is given back with its last view, or ordinary memory if the driver refuses to pin more.

    torch's own allocator would round the size up to a power of two, and keep the memory until the process ends.
    """
    pages = mmap.mmap(-1, size)  # a shared mapping, since a fork would copy private pages that are locked
    memory = np.frombuffer(pages, np.uint8)
    pin_while_alive(memory, device, pages)
    return memory


def pin_while_alive(memory: np.ndarray, device: torch.device, pages: object) -> None:
    """Pins `memory`, which `pages` keeps mapped, unless the driver refuses."""
    with torch.cuda.device(device):  # the current device is per thread, and would be GPU 0
        if int(torch.cuda.cudart().cudaHostRegister(memory.ctypes.data, memory.nbytes, 0)) == 0:
            weakref.finalize(memory, _unpin, memory.ctypes.data, device, os.getpid(), pages).atexit = False
        else:
            with contextlib.suppress(RuntimeError):  # CUDA reports the refusal again at this thread's next kernel
                torch.ones(1, device=device)


def _unpin(address: int, device: torch.device, owner: int, pages: object) -> None:
    """It takes `pages` so that they stay mapped until now."""
    if os.getpid() == owner:  # a forked worker cannot use CUDA
        with torch.cuda.device(device):
            torch.cuda.cudart().cudaHostUnregister(address)


def cudnn_dropout_layers(module: nn.Module, device: torch.device) -> list[str]:
    """The names of the RNNs whose dropout draws from a state inside cuDNN, which cannot be read.

    torch seeds that state from the device's generator, at the first use after the generator was seeded or set.
    """
    if device.type not in DEVICE_TYPES or not torch.backends.cudnn.enabled:
        return []
    return [name for name, layer in module.named_modules() if isinstance(layer, nn.RNNBase) and layer.dropout]


def wants_determinism() -> bool:
    return torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic


def reseed_cudnn_dropout(device: torch.device) -> None:
    """Setting the generator to its own state makes the RNNs' next masks depend on that state alone."""
    backend = getattr(torch, device.type)
    backend.set_rng_state(backend.get_rng_state(device), device)
