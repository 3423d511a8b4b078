"""Verifies and reads the zip archive that `torch.save` writes, without running code from it."""

import io
import pickle
import pickletools
import struct
import zipfile
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import IO, Any

import torch

from restrike.checkpoints.store import Contents, DamagedCheckpointError, Storage, StoredObject, StoredTensor
from restrike.compat import serialization
from restrike.state.schema import KEY

_STORAGE_TYPES = {
    f"torch.{name}Storage": getattr(torch, dtype)
    for name, dtype in {
        **{"Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "Bool": "bool"},
        **{"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"},
        **{"ComplexDouble": "complex128", "ComplexFloat": "complex64"},
    }.items()
}
_LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip entry; it ends with the lengths of the two fields that follow
_FOLDER_FLAG = 0x10  # among a zip entry's MS-DOS attributes


def verify_archive(path: str, file: io.BufferedReader) -> bool:
    """Check the CRCs, which torch itself does not. False if it is no archive, as with torch's older format."""
    if file.read(2) != b"PK" and not zipfile.is_zipfile(file):
        return False
    try:
        with zipfile.ZipFile(file) as archive:
            wrong = archive.testzip() if _has_checksums(archive) else None
            # No checksum covers this flag, and torch leaves the tensor of an entry that has it uninitialised.
            if any(entry.file_size and entry.external_attr & _FOLDER_FLAG for entry in archive.infolist()):
                raise zipfile.BadZipFile("a record is marked as a folder")
        file.seek(0)
        serialization.check_torch_can_open(file)
    except Exception as error:  # damaged bytes can trip a parser in any way
        raise DamagedCheckpointError(path, error) from error
    if wrong is not None:
        raise DamagedCheckpointError(path, f"the checksum of {wrong} is wrong")
    return True


def read_archive(path: str, file: io.BufferedReader) -> Contents:
    """Its tensors can be read for as long as `file` is open."""
    try:
        return _Archive(path, file).contents()
    except Exception as error:  # damaged bytes can trip a parser in any way
        raise DamagedCheckpointError(path, error) from error


def read_start(start: bytes) -> object:
    """From a file's first bytes, our key up to its "ranks". None unless the file begins with that key."""
    try:
        pickled = start[_LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack_from(start)) :]
        end = next(position for _, argument, position in pickletools.genops(pickled) if argument == "ranks")
        # Both dicts are still open there.
        return _PlainUnpickler(io.BytesIO(pickled[:end] + pickle.SETITEMS * 2 + pickle.STOP)).load()[KEY]
    except Exception:  # other bytes can trip a parser in any way
        return None


def unpickle_inertly(pickled: bytes) -> Any:
    """A plain pickle, with a `StoredObject` for each object."""
    return _InertUnpickler(pickled).load()


def start_of_tensor(file: IO[bytes]) -> int:
    """Where its bytes begin, in the archive of one tensor."""
    with zipfile.ZipFile(file) as archive:
        return _start_of(next(record for record in archive.infolist() if "/data/" in record.filename), file)


def _start_of(record: zipfile.ZipInfo, file: IO[bytes]) -> int:
    file.seek(record.header_offset)
    return record.header_offset + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)))


def storage_spans(file: io.BufferedReader, *, least: int) -> Iterator[tuple[int, int]]:
    """The start and the size of each record that has at least `least` bytes and is not compressed."""
    for record in zipfile.ZipFile(file).infolist():
        if record.file_size >= least and record.compress_type == zipfile.ZIP_STORED:
            yield _start_of(record, file), record.file_size


def _has_checksums(archive: zipfile.ZipFile) -> bool:
    return any(entry.CRC for entry in archive.infolist())  # torch can be told to write none


class _Archive:
    def __init__(self, path: str, file: io.BufferedReader) -> None:
        self._path, self._file, self._zip = path, file, zipfile.ZipFile(file)
        self._pickle_name = next(name for name in self._zip.namelist() if name.endswith("/data.pkl"))
        self.classes: set[str] = set()  # that its pickle names

    def contents(self) -> Contents:
        record, has_checksums = self._zip.getinfo(self._pickle_name), _has_checksums(self._zip)
        # `zipfile` checks the CRC as it reads, and would refuse a file that was saved without any.
        pickled = self._zip.read(record) if has_checksums else self._read(record, 0, record.file_size)
        try:
            checkpoint = _InertUnpickler(pickled, self).load()
        except pickle.UnpicklingError:  # rewriting is slow, and few files need it
            checkpoint = _InertUnpickler(_calling_classes(pickled), self).load()
        classes, size = sorted(self.classes - _BUILDERS.keys()), self._file.seek(0, io.SEEK_END)
        return Contents(checkpoint=checkpoint, classes=classes, size=size, has_checksums=has_checksums)

    def storage(self, key: str) -> Storage:
        record = self._zip.getinfo(f"{self._pickle_name.removesuffix('.pkl')}/{key}")
        return Storage(self._path, record.filename, record.file_size, partial(self._read, record))

    def _read(self, record: zipfile.ZipInfo, start: int, length: int) -> bytearray:
        if not 0 <= start <= start + length <= record.file_size:
            raise ValueError(f"{self._path} is damaged: a tensor lies outside its record. Use another file.")
        if record.compress_type != zipfile.ZIP_STORED:
            return bytearray(self._zip.read(record)[start : start + length])
        # `zipfile` would read the record from its start, again for each of the tensors that share it.
        self._file.seek(_start_of(record, self._file) + start)
        content = bytearray(length)
        self._file.readinto(content)
        return content


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        raise pickle.UnpicklingError(f"{module}.{name} is no plain value")


class _InertUnpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes | bytearray, archive: _Archive | None = None) -> None:
        super().__init__(io.BytesIO(pickled))
        self._archive = archive

    def find_class(self, module: str, name: str) -> type:
        full_name = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if self._archive:
            self._archive.classes.add(full_name)
        return _stand_in(full_name)

    def persistent_load(self, identity: tuple[str, type[StoredObject], str, str, int]) -> StoredTensor:
        _, kind, key, _, count = identity
        assert self._archive, "only an archive has storages"
        storage = self._archive.storage(key)
        if kind.name in _STORAGE_TYPES:
            return StoredTensor(storage, _STORAGE_TYPES[kind.name], (count,))
        return StoredTensor(storage, torch.uint8, (storage.size,))


def _calling_classes(pickled: bytes | bytearray) -> bytearray:
    """The same pickle, with `cls(...)` for each `cls.__new__(cls, ...)`, which pickle allows only for a real class.

    A class that the file fetches with a call, as a nested one is with `getattr`, is a `StoredObject` here.
    """
    rewritten = bytearray(pickled)
    for opcode, _, position in pickletools.genops(bytes(pickled)):
        if opcode.name == "NEWOBJ" and position is not None:
            rewritten[position] = ord(pickle.REDUCE)
    return rewritten


@cache  # so that two files' stand-ins for a class are equal
def _stand_in(name: str) -> type:
    builder = {"__new__": lambda _, *arguments: _BUILDERS[name](*arguments)} if name in _BUILDERS else {}
    return type(name, (StoredObject,), {"name": name, **builder})


class _Dictionary(dict[object, object]):
    """An OrderedDict, without the attribute in which torch keeps the versions of a state dict's layers."""

    def __setstate__(self, state: object) -> None:
        pass


def _view(whole: StoredTensor, offset: int, shape: Iterable[int], stride: Iterable[int], *_: object) -> StoredTensor:
    return StoredTensor(whole.storage, whole.dtype, tuple(shape), tuple(stride), offset)


def _typed_view(
    whole: StoredTensor, offset: int, shape: Iterable[int], stride: Iterable[int], *rest: StoredObject
) -> StoredTensor:
    """Newer types, such as float8, have no storage class. They are named after `requires_grad` and the hooks."""
    dtype = vars(torch).get(rest[2].name.removeprefix("torch."), rest[2].name)
    return StoredTensor(whole.storage, dtype, tuple(shape), tuple(stride), offset)


_BUILDERS: dict[str, Callable[..., object]] = {
    serialization.REBUILD_TENSOR: _view,
    serialization.REBUILD_TYPED_TENSOR: _typed_view,
    serialization.REBUILD_PARAMETER: lambda tensor, *_: tensor,
    serialization.REBUILD_BYTES: lambda text, _: text.encode("latin-1"),
    "torch.Size": tuple,
    "collections.OrderedDict": _Dictionary,
    "collections.Counter": _Dictionary,
    "builtins.set": lambda items=(): sorted(items, key=repr),  # a set's order differs between processes
}
