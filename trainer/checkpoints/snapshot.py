"""A copy of a checkpoint that training cannot change, in host buffers that are used again for the next one."""

import io
import pickle
from typing import TypeGuard

import numpy as np
import torch

from restrike.compat import cuda
from restrike.state.spool import is_spooled

_SMALL = 4096  # bytes; a tensor up to this size is cheap to allocate, so it gets no lasting buffer


class Snapshot(pickle.Unpickler):
    """A pickle that refers to its tensors by number. `load()` gives the checkpoint, once."""

    def __init__(self, pickled: bytes, tensors: list[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._tensors = tensors

    def persistent_load(self, number: int) -> torch.Tensor:
        return self._tensors[number]


class SnapshotBuffers:
    """Holds the buffers of one snapshot. Going through pickle finds every tensor that `torch.save` would."""

    def __init__(self) -> None:
        self._buffers: list[torch.Tensor] = []

    def prepare(self, tensors: list[torch.Tensor]) -> None:
        """Allocate and touch the buffers for `tensors` ahead of time, since the first write to new memory is slow."""
        sizes = {_address(tensor): (tensor.untyped_storage().nbytes(), tensor.device) for tensor in tensors}
        self._buffers = [_new_buffer(size, device).zero_() for size, device in sizes.values() if size > _SMALL]

    @torch.inference_mode(False)  # inference tensors could not be written to by a later save
    def take(self, checkpoint: object) -> Snapshot:
        """Copy the checkpoint. This overwrites the previous snapshot."""
        pickled = _Pickled(checkpoint)
        spare: dict[int, list[torch.Tensor]] = {}
        for buffer in self._buffers:
            spare.setdefault(len(buffer), []).append(buffer)
        fitting = [spare[len(block)].pop() if spare.get(len(block)) else None for block in pickled.large]
        spare.clear()
        self._buffers = []  # frees the buffers that do not fit before new ones are allocated
        for old, block in zip(fitting, pickled.large, strict=True):
            self._buffers.append((_new_buffer(len(block), block.device) if old is None else old).copy_(block))
        return pickled.snapshot_in(self._buffers)

    @torch.inference_mode(False)
    def share(self, checkpoint: object) -> Snapshot | None:
        """A snapshot that shares the previous one's buffers, or None unless they hold exactly the bytes it needs."""
        pickled = _Pickled(checkpoint)
        fits = len(pickled.large) == len(self._buffers) and all(map(_same_bytes, self._buffers, pickled.large))
        return pickled.snapshot_in(self._buffers) if fits else None


class _Pickled(pickle.Pickler):
    """A checkpoint as a pickle, its tensors, and the blocks of memory that those are views of."""

    def __init__(self, checkpoint: object) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, pickle.HIGHEST_PROTOCOL)
        self._tensors: dict[int, tuple[int, torch.Tensor]] = {}
        self._seen: list[torch.Tensor] = []  # so that their ids are not used again
        self.dump(checkpoint)
        self._blocks = {_address(one): _block_of(one) for _, one in self._tensors.values() if not is_spooled(one)}
        self.large = [block for block in self._blocks.values() if len(block) > _SMALL]

    def persistent_id(self, value: object) -> int | None:
        if not _is_plain(value):
            return None  # pickle copies it, or takes it apart into simpler tensors
        if id(value) not in self._tensors:
            # A pickle would put it back on its device, from the writing thread. Apple's MPS is not thread-safe.
            self._tensors[id(value)] = len(self._tensors), value if is_memory_view(value) else value.cpu()
            self._seen.append(value)
        return self._tensors[id(value)][0]

    def snapshot_in(self, buffers: list[torch.Tensor]) -> Snapshot:
        large = iter(buffers)
        copies = {
            address: next(large) if len(block) > _SMALL else block.to("cpu", copy=True)
            for address, block in self._blocks.items()
        }
        views = [
            torch.empty(0, dtype=tensor.dtype, device="cpu").set_(
                copies[_address(tensor)].untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
            )
            if _address(tensor) in copies
            else tensor
            for _, tensor in self._tensors.values()
        ]
        return Snapshot(self._file.getvalue(), views)


def is_memory_view(tensor: object) -> TypeGuard[torch.Tensor]:
    """Whether it is a tensor that its memory, shape and strides describe in full."""
    return _is_plain(tensor) and (tensor.device.type == "cpu" or tensor.device.type in cuda.DEVICE_TYPES)


def _is_plain(tensor: object) -> TypeGuard[torch.Tensor]:
    if type(tensor) is not torch.Tensor or tensor.is_meta:
        return False
    marked = tensor.requires_grad or tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    return tensor.layout is torch.strided and not marked and not vars(tensor)


def _address(tensor: torch.Tensor) -> tuple[torch.device, int, int, torch.dtype]:
    storage = tensor.untyped_storage()
    return tensor.device, storage.data_ptr(), storage.nbytes(), tensor.dtype


def _block_of(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _new_buffer(size: int, source: torch.device) -> torch.Tensor:
    if source.type != "cpu":
        return torch.from_numpy(cuda.lasting_pinned_bytes(size, source))
    return torch.from_numpy(np.empty(size, np.uint8))  # NumPy asks for huge pages, which fill much faster


def _same_bytes(buffer: torch.Tensor, block: torch.Tensor) -> bool:
    if len(buffer) != len(block):
        return False
    word = np.uint8 if len(block) % 8 else np.int64
    return np.array_equal(buffer.numpy().view(word), block.cpu().numpy().view(word))
