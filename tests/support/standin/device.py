"""A backend for torch's PrivateUse1 device. Its tensors are plain `torch.Tensor`s, and the CPU's kernels compute them.

As on a GPU, an operation refuses a mix of devices, `numpy()` fails, and random numbers come from another generator.
"""

import sys
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch.utils._pytree import tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from support.standin import NAME, syncs

aten = torch.ops.aten
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# These only describe memory, so the CPU's kernels serve for any device.
_VIEWS = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to")
_SETS = ("set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor")
# torch would take these apart into operations that only a real backend has.
_WHOLE = ("convolution", "convolution_backward", "native_layer_norm", "native_group_norm")
# The host needs their results, or the sizes of them.
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "unique_dim", "bincount"}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}  # they take indices from the host too
_libraries = []


class Module(_DummyBackendModule):
    """`torch.standin`, as `torch.cuda` is for CUDA."""

    def __init__(self):
        self.generator = torch.Generator()
        self.was_seeded = True  # since an RNN last looked

    def manual_seed_all(self, seed):
        self.set_rng_state(torch.Generator().manual_seed((seed + 1) % 2**63).get_state())

    def get_rng_state(self, device=NAME):
        return self.generator.get_state()

    def set_rng_state(self, state, device=NAME):
        self.generator.set_state(state)
        self.was_seeded = True

    def synchronize(self, device=None):
        note_sync()

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


module = Module()


def is_ours(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def host_view(tensor):
    """A CPU tensor on the same memory."""
    if not is_ours(tensor):
        return tensor
    memory = getattr(tensor.untyped_storage(), "memory", None)
    if memory is None:
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    return torch.empty(0, dtype=tensor.dtype).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _device_view(host, tensor=None):
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device(NAME, 0), memory.nbytes())
    storage.memory = memory
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype) if tensor is None else tensor
    place = (host.storage_offset(), host.shape, host.stride())
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, tensor, storage, *place)


def note_sync():
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("torch.", "support.standin", "copy")):
        frame = frame.f_back
    syncs.append(f"{frame.f_globals.get('__name__')}:{frame.f_code.co_name}")


@contextmanager
def drawing_from(generator):
    outer = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(outer)


def _refuse_mixing(op, args, kwargs):
    name, arguments = op.overloadpacket.__name__, op._schema.arguments
    for argument, value in [*zip(arguments, args, strict=False), *((one, kwargs.get(one.name)) for one in arguments)]:
        written = argument.alias_info is not None and argument.alias_info.is_write
        for leaf in value if isinstance(value, list | tuple) else [value]:
            foreign = isinstance(leaf, torch.Tensor) and not is_ours(leaf)
            if foreign and (leaf.ndim or written or name in ("cat", "stack")) and argument.name != "indices":
                raise RuntimeError(f"Expected all tensors to be on the same device, but {op} found {NAME}:0 and cpu!")
            if isinstance(leaf, torch.Generator):
                raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")
    indices = [index for index in args[1] if index is not None] if name in _INDEXING else []
    if name in _WAITING or any(index.dtype == torch.bool or not is_ours(index) for index in indices):
        note_sync()


def _compute(op, *args, **kwargs):
    _refuse_mixing(op, args, kwargs)
    originals = {}

    def to_host(value):
        if is_ours(value):
            view = host_view(value)
            originals[id(view)] = value, view
            return view
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def to_device(value):
        if id(value) not in originals:
            return _device_view(value) if isinstance(value, torch.Tensor) else value
        tensor = originals[id(value)][0]
        return tensor if tensor.shape == value.shape else _device_view(value, tensor)  # an `out` may be resized

    args, kwargs = tree_map(to_host, (args, kwargs))
    if op.overloadpacket in (aten.remainder, aten.fmod):  # a number in place of a tensor needs another overload
        op = op.overloadpacket.Scalar_out if "out" in kwargs and not isinstance(args[1], torch.Tensor) else op
    with drawing_from(module.generator) if torch.Tag.nondeterministic_seeded in op.tags else nullcontext():
        return tree_map(to_device, op(*args, **kwargs))


def _allocate(op, *args, **kwargs):
    return _device_view(op(*args, **{**kwargs, "device": "cpu", "pin_memory": False}))


def _resize(tensor, size, **kwargs):
    return _device_view(host_view(tensor).resize_(size, **kwargs), tensor)


def _copy(target, source, non_blocking=False):
    if is_ours(target) != is_ours(source) and not (non_blocking and source.is_pinned()):
        note_sync()
    host_view(target).copy_(host_view(source))
    return target


def _load_storage(storage, location):
    if location.startswith(NAME):
        return torch.empty(0, dtype=torch.uint8).set_(storage).to(NAME).untyped_storage()


def _clone_storage(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()


def _operator(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def install():
    _setup_privateuseone_for_python_backend(NAME, module)
    torch.autograd.set_multithreading_enabled(False)
    kernels = {"copy_": _copy, "resize_": _resize}
    kernels |= {name: partial(_allocate, _operator(name)) for name in ("empty.memory_format", "empty_strided")}
    kernels |= {name: partial(_operator(name).redispatch, _CPU_KERNEL) for name in (*_VIEWS, *_SETS)}
    kernels |= {name: partial(_compute, _operator(name)) for name in _WHOLE}
    _libraries.extend([torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")])
    for name, kernel in kernels.items():
        _libraries[0].impl(name, kernel, "PrivateUse1")
    _libraries[1].fallback(_compute, "PrivateUse1")
    # A backend in Python has no allocator, which these two would use.
    torch.serialization.register_package(0, lambda storage: None, _load_storage)
    torch.UntypedStorage.clone = _clone_storage
