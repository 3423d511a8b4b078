"""Moves batches to a torch device, and normalises their images there. It imports torch."""

from typing import Any, NamedTuple

import numpy as np
import torch

from restrike.compat import cuda
from restrike.data.buffers import Allocate, BufferPool
from restrike.data.deferred import Scaling
from restrike.data.types import Batch


class SentBatch(NamedTuple):
    fields: Batch
    scaling: Scaling | None
    copied: torch.cuda.Event | None = None


class DeviceStage:
    """`send` runs in a loading thread as soon as a batch is whole. `receive` runs in the consumer's, when it is due."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.allocate: Allocate = BufferPool().allocate
        self._constants: dict[tuple[bytes, bytes], tuple[torch.Tensor, torch.Tensor]] = {}

    def send(self, batch: Batch, scaling: Scaling | None) -> SentBatch:
        return SentBatch(batch, scaling)  # Some devices are not thread-safe, so `receive` does the copy.

    def send_shared(self, batch: Batch, scaling: Scaling | None) -> SentBatch:
        """`send`, for a batch that a worker built in shared memory."""
        return self.send(batch, scaling)

    def pin(self, memory: np.ndarray) -> None:
        """Prepares a block of shared memory for copies, for as long as this array of its bytes is alive."""

    def receive(self, sent: SentBatch) -> Batch:
        fields = self._on_device(sent.fields)
        if sent.scaling is None:
            return fields
        key = sent.scaling.offset.tobytes(), sent.scaling.divisor.tobytes()
        if key not in self._constants:
            self._constants[key] = (
                torch.tensor(sent.scaling.offset, device=self.device),
                torch.tensor(sent.scaling.divisor, device=self.device),
            )
        offset, divisor = self._constants[key]
        pixels = fields["image"]
        planes = pixels.unsqueeze(1) if pixels.ndim == 3 else pixels.permute(0, 3, 1, 2)
        image = torch.empty(planes.shape, dtype=torch.float32, device=self.device)
        # The same two operations as on the host, in the same order, so that the results are equal bit for bit.
        return {**fields, "image": torch.sub(planes, offset, out=image).div_(divisor)}

    def _on_device(self, batch: Batch) -> Batch:
        return {field: self._copy(value) if isinstance(value, np.ndarray) else value for field, value in batch.items()}

    def _copy(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device)


class CudaStage(DeviceStage):
    """Batches are built in pinned memory and copied on a side stream while the previous step runs.

    It has never run on a GPU.
    """

    def __init__(self, device: torch.device) -> None:
        # CUDA's current device is per thread, so without an index the loading threads would use GPU 0.
        super().__init__(torch.device("cuda", torch.cuda.current_device()) if device.index is None else device)
        self.allocate = self._allocate_pinned
        self._stream = torch.cuda.Stream(self.device)

    def send(self, batch: Batch, scaling: Scaling | None) -> SentBatch:
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            return SentBatch(self._on_device(batch), scaling, self._stream.record_event())

    def send_shared(self, batch: Batch, scaling: Scaling | None) -> SentBatch:
        # The copies are waited for, off the consumer's thread, since the worker may then write to the memory again.
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            fields = {
                field: torch.from_numpy(value).to(self.device) if isinstance(value, np.ndarray) else value
                for field, value in batch.items()
            }
            return SentBatch(fields, scaling, self._stream.record_event())

    def pin(self, memory: np.ndarray) -> None:
        cuda.pin_while_alive(memory, self.device, memory.base)

    def receive(self, sent: SentBatch) -> Batch:
        consumer = torch.cuda.current_stream(self.device)
        assert sent.copied is not None
        consumer.wait_event(sent.copied)
        for value in sent.fields.values():
            if isinstance(value, torch.Tensor):
                # Otherwise the side stream could reuse this memory while the consumer's kernels still read it.
                value.record_stream(consumer)
        return super().receive(sent)

    def _allocate_pinned(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        with torch.cuda.device(self.device):
            torch_dtype = torch.from_numpy(np.empty(0, dtype)).dtype
            return torch.empty(shape, dtype=torch_dtype, device="cpu", pin_memory=True).numpy()

    def _copy(self, array: np.ndarray) -> torch.Tensor:
        # Copying from the pinned tensor itself tells torch not to hand its memory out again until the copy is done.
        pinned: Any = array.base
        return pinned.to(self.device, non_blocking=True)


def checked_device(device: Any) -> torch.device:
    try:
        checked = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device={device!r} is not a torch device. Pass one such as 'cuda' or 'cuda:1'.") from error
    if checked.type == "cuda" and (checked.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(f"device={device!r} is not there: torch sees {count} CUDA GPUs. Pass another, or None.")
    return checked
