"""What CUDA has beyond a device: pinned memory, streams, and cuDNN's dropout between the layers of an LSTM."""

import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_map_only

from restrike.compat import cuda
from support.standin import NAME
from support.standin.device import drawing_from, is_ours, module

#: Bytes of page-locked memory by address: what was registered with the driver, and what torch's allocator holds.
registered, allocated = {}, {}
_in_use = weakref.WeakSet()


def _pinning(make):
    def allocate(*args, pin_memory=False, **kwargs):
        tensor = make(*args, **kwargs)
        if pin_memory:
            storage = tensor.untyped_storage()
            _in_use.add(storage)
            # torch's allocator rounds up to a power of two, and keeps what is freed.
            allocated[storage.data_ptr()] = 1 << max(storage.nbytes() - 1, 0).bit_length()
        return tensor

    return allocate


def _is_pinned(tensor):
    storage = tensor.untyped_storage()
    return storage in _in_use or storage.data_ptr() in registered


def _register(address, size, flags):
    assert address not in registered
    registered[address] = size
    return 0


def _unregister(address):
    del registered[address]
    return 0


class _Stream:
    """All work is done at once here, so there is nothing to wait for."""

    def __init__(self, device):
        assert device.type == NAME

    def record_event(self):
        return self

    def wait_event(self, event):
        assert isinstance(event, _Stream)


def _with_cudnns_dropout(lstm):
    """As `get_dropout_state` in ATen's cudnn/RNN.cpp: a hidden state, drawn anew only after the generator was set."""
    hidden = torch.Generator()

    def run(*args):
        if not is_ours(args[0]):
            return lstm(*args)
        dropout, training = args[5:7]
        if training and dropout and module.was_seeded:
            module.was_seeded = False
            hidden.manual_seed(torch.empty((), dtype=torch.int64, device=NAME).random_().item())
        with drawing_from(hidden):
            outputs = lstm(*tree_map_only(torch.Tensor, torch.Tensor.cpu, args))
        return tuple(output.to(NAME) for output in outputs)

    return run


def install():
    cuda.DEVICE_TYPES.add(NAME)
    torch.empty, torch.empty_like = _pinning(torch.empty), _pinning(torch.empty_like)
    torch.Tensor.is_pinned = _is_pinned
    torch.cuda.cudart = lambda: SimpleNamespace(cudaHostRegister=_register, cudaHostUnregister=_unregister)
    torch.cuda.device = torch.cuda.stream = lambda which: nullcontext()
    torch.cuda.Stream = torch.cuda.current_stream = _Stream
    torch.Tensor.record_stream = lambda tensor, stream: None
    torch._VF.lstm = _with_cudnns_dropout(torch._VF.lstm)
