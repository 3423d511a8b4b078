"""The private names of torch that reading its files, and importing it ahead of time, depend on."""

from typing import IO

import torch

# The functions that the pickle in a file calls to rebuild a value.
REBUILD_TENSOR = "torch._utils._rebuild_tensor_v2"  # (storage, offset, shape, stride, ...)
REBUILD_TYPED_TENSOR = "torch._utils._rebuild_tensor_v3"  # the same, then (requires_grad, hooks, dtype, ...)
REBUILD_PARAMETER = "torch._utils._rebuild_parameter"  # (tensor, ...)
REBUILD_BYTES = "_codecs.encode"  # (text, "latin1")
# The modules whose names `torch.load(weights_only=True)` accepts.
SAFE_MODULES = ("torch", "torch._utils", "torch.storage")
# The first optimizer imports this, which is slow.
COMPILER_MODULE = "torch._dynamo"


def check_torch_can_open(file: IO[bytes]) -> None:
    """Raises if torch refuses the archive. It reads fields at the archive's end that `zipfile` ignores."""
    torch._C.PyTorchFileReader(file)
