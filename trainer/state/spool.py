"""Keeps other ranks' tensors on disk, mapped into memory, so that no process has to hold those of all ranks.

They are ordinary views of *blocks*. A block begins with a header that no view covers, by which a load recognises it.
"""

import io
import mmap
import os
import tempfile
import uuid
import weakref
from collections.abc import Iterable
from typing import IO, Any

import torch

HEADER_SIZE = 64  # a multiple of every element's size
SMALL = 2**16  # bytes; less than this stays in memory
_MARK = b"restrike block 1"

_MAPPINGS: "weakref.WeakKeyDictionary[mmap.mmap, range]" = weakref.WeakKeyDictionary()  # with their addresses


class Spool:
    """A temporary file of one save. It has no name, and lasts as long as a tensor in it."""

    def __init__(self, sizes: Iterable[int]) -> None:
        self._end, total = 0, sum(_padded(HEADER_SIZE + size) for size in sizes)
        with tempfile.TemporaryFile() as file:
            try:
                file.truncate(total)
                if hasattr(os, "posix_fallocate"):  # met through a mapping, a full disk would kill the process
                    os.posix_fallocate(file.fileno(), 0, total)
            except OSError as error:
                message = f"A save needs {total >> 20} MiB in {tempfile.gettempdir()} for the other ranks' state"
                raise OSError(error.errno, f"{message}: {error.strerror}. Set TMPDIR to a folder with room.") from error
            self._mapping = _mapped(file, mmap.ACCESS_WRITE)

    def new_block(self, size: int) -> torch.Tensor:
        """The `size` bytes that follow the header."""
        start, header = self._end, _MARK + uuid.uuid4().bytes
        self._end += _padded(HEADER_SIZE + size)
        self._mapping[start : start + len(header)] = header
        return _bytes_of(self._mapping, start, HEADER_SIZE + size)[HEADER_SIZE:]


class BlocksInFile:
    """A `map_location` for `torch.load`: the CPU, but each block is dropped as soon as it is read, and mapped."""

    def __init__(self, file: IO[bytes], records: Iterable[tuple[int, int]]) -> None:
        """`records` has the start and the size of each storage in the file."""
        self._blocks: dict[bytes, torch.Tensor] = {}
        mapping = None
        for start, size in records:
            file.seek(start)
            if (header := file.read(HEADER_SIZE)).startswith(_MARK):
                try:
                    mapping = mapping or _mapped(file, mmap.ACCESS_COPY)
                except OSError:  # some file systems cannot map, and the blocks then stay in memory
                    return
                self._blocks[header] = _bytes_of(mapping, start, size)

    def __bool__(self) -> bool:
        return bool(self._blocks)

    def __call__(self, storage: Any, location: str) -> Any:
        header = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)[:HEADER_SIZE].numpy().tobytes()
        return self._blocks[header].untyped_storage() if header in self._blocks else storage


def is_spooled(tensor: torch.Tensor) -> bool:
    """Such a tensor never changes, so a background save need not copy it."""
    return tensor.device.type == "cpu" and any(tensor.data_ptr() in span for _, span in _mappings())


def release() -> None:
    """Give back the memory of all blocks that were used. They are read from the disk again when needed."""
    for mapping, _ in _mappings() if hasattr(mmap, "MADV_DONTNEED") else ():
        mapping.madvise(mmap.MADV_DONTNEED)


def save(checkpoint: object, file: IO[bytes]) -> None:
    """`torch.save`, with one block in memory at a time."""
    torch.save(checkpoint, _Releasing(file) if _MAPPINGS else file)  # type: ignore[arg-type]


class _Releasing(io.RawIOBase):
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def write(self, data: Any) -> int:
        written = self._file.write(data)
        if len(data) >= SMALL:
            release()
        return written


def _mappings() -> list[tuple[mmap.mmap, range]]:
    """`keyrefs` is safe while another thread adds one."""
    return [(one, _MAPPINGS[one]) for reference in _MAPPINGS.keyrefs() if (one := reference()) is not None]


def _mapped(file: IO[bytes], access: int) -> mmap.mmap:
    mapping = mmap.mmap(file.fileno(), 0, access=access)
    start = _bytes_of(mapping, 0, 1).data_ptr()
    _MAPPINGS[mapping] = range(start, start + len(mapping))
    return mapping


def _bytes_of(mapping: mmap.mmap, start: int, size: int) -> torch.Tensor:
    return torch.frombuffer(mapping, dtype=torch.uint8, offset=start, count=size)


def _padded(size: int) -> int:
    return size + -size % HEADER_SIZE
