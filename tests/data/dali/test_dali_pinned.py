"""With a GPU, DALI may hand over a host output in pinned memory, which DLPack counts as another device."""

import ctypes
from types import SimpleNamespace

import numpy as np
import pytest

from restrike.data.dali.batches import as_batch

CUDA_HOST = 3


class PinnedTensor:
    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return CUDA_HOST, 0

    def __dlpack__(self, **options):
        capsule = self.array.__dlpack__()
        pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        ctypes.c_int32.from_address(address + ctypes.sizeof(ctypes.c_void_p)).value = CUDA_HOST  # after `data`
        return capsule


@pytest.mark.parametrize("output", ["torch", "numpy"])
def test_a_pinned_output_arrives(output):
    samples = SimpleNamespace(is_dense_tensor=lambda: True, as_tensor=lambda: PinnedTensor(np.array([4, 5, 6])))
    batch = as_batch({"label": samples}, np.arange(2), {}, output=output, device=None, reused=False)
    assert batch["label"].tolist() == [4, 5]
