"""Turns DALI's outputs into a dict of torch, NumPy or JAX arrays that stay valid for as long as they are held."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from restrike.data.outputs import convert
from restrike.data.types import Batch, Layout

if TYPE_CHECKING:
    import jax
    import torch
    from nvidia.dali.tensors import TensorListCPU, TensorListGPU

Samples: TypeAlias = "TensorListCPU | TensorListGPU"  # one output of a graph, for a whole batch
_PINNED_HOST = 3  # DLPack's kDLCUDAHost. DALI pins a host output that a GPU operator reads too.


def as_batch(
    outputs: Mapping[str, Samples],
    index: np.ndarray,
    ragged: Mapping[str, int | None],
    *,
    output: str,
    device: object,
    reused: bool,
) -> Batch:
    """Keeps as many rows as `index` has. `reused` says that DALI's executor will write to these buffers again."""
    host: Batch = {}
    direct: Batch = {}
    for name, samples in outputs.items():
        on_gpu = type(samples).__name__.endswith("GPU")
        # A scalar, such as a count of boxes, has no axis to pad.
        if (name in ragged and samples.shape()[0]) or not samples.is_dense_tensor():
            if f"num_{name}" in outputs:
                raise ValueError(f"output_map has 'num_{name}', which the counts of {name!r} need. Rename it.")
            host[name], host[f"num_{name}"] = _padded(name, samples.as_cpu(), len(index), ragged.get(name))
        elif output == "torch":
            direct[name] = _to_torch(samples, device, reused)
        elif on_gpu and output == "jax" and not isinstance(device, Layout):
            direct[name] = _to_jax(samples, device, reused)
        else:
            tensor: Any = (samples.as_cpu() if on_gpu else samples).as_tensor()
            array = np.from_dlpack(tensor)[: len(index)]
            host[name] = array.copy() if reused else array
    converted = convert({**host, "index": index}, output, device)
    if output == "torch" and device is not None:
        converted = {name: _on_device(tensor, device) for name, tensor in converted.items()}
    direct = {name: rows if len(rows) == len(index) else rows[: len(index)] for name, rows in direct.items()}
    return {**direct, **converted}


def _to_torch(samples: Samples, device: Any, reused: bool) -> object:
    import torch

    tensor: Any = samples.as_tensor()
    if tensor.__dlpack_device__()[0] == _PINNED_HOST:  # torch refuses it, and NumPy's view is read-only
        tensor = np.from_dlpack(tensor).copy()
    shared = torch.from_dlpack(tensor)
    result = _on_device(shared, device or shared.device, copy=reused)
    if reused and shared.is_cuda:
        torch.cuda.current_stream(shared.device).synchronize()  # DALI does not wait for torch's stream
    return result


def _on_device(tensor: "torch.Tensor", device: Any, *, copy: bool = False) -> "torch.Tensor":
    import torch

    from restrike.compat import cuda

    if tensor.device.type == "cpu" and torch.device(device).type in cuda.DEVICE_TYPES:
        # A blocking copy would wait for the previous step. This one reads memory that DALI cannot write to again.
        return cuda.pinned_copy(tensor).to(device, non_blocking=True)
    return tensor.to(device, copy=copy)


def _to_jax(samples: Samples, device: "jax.Device | None", reused: bool) -> object:
    import jax

    array = jax.dlpack.from_dlpack(samples.as_tensor(), device=device)
    return array.copy().block_until_ready() if reused else array


def _padded(name: str, samples: "TensorListCPU", rows: int, length: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Signed integers, which are labels, are padded with -1, and all else with 0."""
    arrays = [samples.at(row) for row in range(rows)]
    shapes = {array.shape[1:] for array in arrays if array.size} or {arrays[0].shape[1:]}
    if len(shapes) > 1 or arrays[0].ndim == 0:
        raise ValueError(
            f"The output {name!r} has samples of shapes {sorted({array.shape for array in arrays})[:3]}, and only "
            "a first axis can be padded. Give them one shape in the graph, with fn.resize, fn.crop or fn.pad."
        )
    counts = np.array([len(array) for array in arrays], np.int64)
    if length is not None and counts.max() > length:
        raise ValueError(f"A sample has {counts.max()} rows of {name!r}, and ragged[{name!r}]={length}. Raise it.")
    dtype = arrays[0].dtype
    padded = np.full((rows, length or counts.max(), *shapes.pop()), -1 if dtype.kind == "i" else 0, dtype)
    for row, array in zip(padded, arrays, strict=True):
        if array.size:
            row[: len(array)] = array
    return padded, counts
