"""What `compat/serialization.py` assumes of torch."""

import importlib.util

import pytest
import torch

from restrike.checkpoints.files import FileStore
from restrike.compat import serialization

VIEW = torch.arange(24.0).reshape(4, 6)[1:, ::2].T
NEWER = [VIEW.to(torch.float8_e4m3fn)[1:]] if hasattr(torch, "float8_e4m3fn") else []


@pytest.mark.parametrize("tensor", [VIEW, torch.nn.Parameter(VIEW), *NEWER])
def test_torch_saves_tensors_and_bytes_with_the_functions_that_the_reader_knows(tensor):
    torch.save([tensor, b"\xff"], "saved.ckpt")
    with FileStore().open("saved.ckpt") as contents:
        read = contents.checkpoint[0].read()
    assert read.dtype == tensor.dtype and torch.equal(read.float(), tensor.float())
    assert contents.checkpoint[1] == b"\xff"
    assert all(name.rpartition(".")[0] in serialization.SAFE_MODULES for name in contents.classes)


def test_the_compiler_is_where_the_checker_imports_it_from():
    assert importlib.util.find_spec(serialization.COMPILER_MODULE)


@pytest.mark.skipif(not hasattr(torch.serialization, "set_crc32_options"), reason="this torch always writes checksums")
def test_a_file_saved_without_checksums_is_read_and_marked_as_such():
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"step": 3}, "saved.ckpt")
    finally:
        torch.serialization.set_crc32_options(True)
    FileStore().verify("saved.ckpt")
    with FileStore().open("saved.ckpt") as contents:
        assert contents.checkpoint == {"step": 3} and not contents.has_checksums
