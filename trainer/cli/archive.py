"""Reads any checkpoint as inert data: no class from the file is imported, and tensors are read only when asked for."""

import contextlib
import dataclasses
import math
import pickle
import struct
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import fsspec
import torch

from restrike.checkpoints.files import DamagedCheckpointError, check_intact
from restrike.cli.errors import InputError

_STORAGE_TYPES = {
    f"torch.{name}Storage": getattr(torch, dtype)
    for name, dtype in {
        **{"Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "Bool": "bool"},
        **{"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"},
        **{"ComplexDouble": "complex128", "ComplexFloat": "complex64"},
    }.items()
}
_LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip entry; it ends with the lengths of the two fields that follow


@dataclasses.dataclass(frozen=True, eq=False)
class StoredTensor:
    """A view of one record of the archive."""

    archive: "Archive"
    record: zipfile.ZipInfo
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...] = (1,)
    offset: int = 0

    def __repr__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"

    def read(self) -> torch.Tensor:
        if math.prod(self.shape) == 0:
            return torch.empty(self.shape, dtype=self.dtype)
        width = torch.empty((), dtype=self.dtype).element_size()
        span = 1 + sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        content = self.archive.read(self.record, self.offset * width, span * width)
        return torch.frombuffer(content, dtype=self.dtype).as_strided(self.shape, self.stride)


class StoredObject:
    """What the file would have called a class or a function with, and then put into the result."""

    name: str
    parts: dict[Any, Any]

    def __new__(cls, *arguments: Any, **keywords: Any) -> "StoredObject":
        stored = super().__new__(cls)
        stored.parts = {**({"arguments": list(arguments)} if arguments else {}), **keywords}
        return stored

    def __call__(self, *arguments: Any) -> "StoredObject":  # a method, which the file fetched with getattr
        return type(self)(self, *arguments)

    def __setstate__(self, state: Any) -> None:
        self.parts.update(state if isinstance(state, dict) else {"state": state})

    def __setitem__(self, key: Any, value: Any) -> None:
        self.parts[key] = value

    def append(self, item: Any) -> None:
        self.parts.setdefault("items", []).append(item)

    add = append

    def __repr__(self) -> str:
        arguments = self.parts.get("arguments", [])
        simple = [repr(one) if isinstance(one, str | int | float) else "..." for one in arguments]
        return f"{self.name}({', '.join(simple)})"


class _Dictionary(dict[Any, Any]):
    """An OrderedDict, without the `_metadata` attribute that torch gives a state dict."""

    def __setstate__(self, state: Any) -> None:
        pass


class Archive:
    """An open checkpoint.

    Attributes:
        content: Its dict, with a `StoredTensor` for each tensor and a `StoredObject` for each other object.
        classes: The names of the classes and functions that the file refers to.
    """

    def __init__(self, path: str, file: IO[bytes]) -> None:
        self.path, self._file = path, file
        self.size = file.seek(0, 2)
        self._zip = zipfile.ZipFile(file)
        self.has_checksums = any(entry.CRC for entry in self._zip.infolist())
        name = next(name for name in self._zip.namelist() if name.endswith("/data.pkl"))
        self._folder = name.removesuffix("data.pkl")
        with self._zip.open(name) as pickled:
            unpickler = _InertUnpickler(pickled, self)
            self.content = unpickler.load()
        self.classes = sorted(unpickler.stand_ins)

    def record(self, key: str) -> zipfile.ZipInfo:
        return self._zip.getinfo(f"{self._folder}data/{key}")

    def read(self, record: zipfile.ZipInfo, start: int, length: int) -> bytearray:
        if not 0 <= start <= start + length <= record.file_size:
            raise InputError(f"{self.path} is damaged: a tensor lies outside its record. Use another file.")
        if record.compress_type != zipfile.ZIP_STORED:
            return bytearray(self._zip.read(record)[start : start + length])
        # `zipfile` would read the record from its start, again for each of the tensors that share it.
        self._file.seek(record.header_offset)
        self._file.seek(sum(_LOCAL_HEADER.unpack(self._file.read(_LOCAL_HEADER.size))) + start, 1)
        content = bytearray(length)
        self._file.readinto(content)  # type: ignore[attr-defined]
        return content


class _InertUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], archive: Archive) -> None:
        super().__init__(file)
        self._archive = archive
        self.stand_ins: dict[str, type] = {}

    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if full_name in _UNDERSTOOD:
            return lambda *arguments: _UNDERSTOOD[full_name](*arguments)  # the file may set attributes on what it gets
        if full_name not in self.stand_ins:
            self.stand_ins[full_name] = type(full_name, (StoredObject,), {"name": full_name})
        return self.stand_ins[full_name]

    def persistent_load(self, identity: Any) -> StoredTensor:
        _, kind, key, _, count = identity
        record = self._archive.record(key)
        if kind.name in _STORAGE_TYPES:
            return StoredTensor(self._archive, record, _STORAGE_TYPES[kind.name], (count,))
        return StoredTensor(self._archive, record, torch.uint8, (record.file_size,))


def _view(storage: StoredTensor, offset: int, shape: Any, stride: Any, *_: Any) -> StoredTensor:
    return dataclasses.replace(storage, offset=offset, shape=tuple(shape), stride=tuple(stride))


def _view_as(storage: StoredTensor, offset: int, shape: Any, stride: Any, *rest: Any) -> StoredTensor:
    """Newer types, such as float8, are named after `requires_grad` and the hooks."""
    dtype = vars(torch).get(rest[2].name.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise InputError(f"{storage.archive.path} holds a {rest[2].name}, which this torch lacks. Upgrade torch.")
    return _view(dataclasses.replace(storage, dtype=dtype), offset, shape, stride)


def _in_order(members: Any = ()) -> list[Any]:
    """A set of strings has another order in each process."""
    return sorted(members, key=repr)


_UNDERSTOOD: dict[str, Any] = {
    "torch._utils._rebuild_tensor_v2": _view,
    "torch._utils._rebuild_tensor_v3": _view_as,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch.Size": tuple,
    "collections.OrderedDict": _Dictionary,
    "collections.Counter": _Dictionary,
    "builtins.set": _in_order,
    "_codecs.encode": lambda text, _: text.encode("latin-1"),  # how pickle's protocol 2 spells bytes
}


@contextlib.contextmanager
def open_archive(path: str) -> Iterator[Archive]:
    """Raises `DamagedCheckpointError` for each file that the Trainer would refuse as damaged."""
    filesystem, name = fsspec.core.url_to_fs(path)
    if filesystem.isdir(name):
        raise InputError(f"{path} is a folder. Name a checkpoint file in it.")
    check_intact(path)
    with filesystem.open(name, "rb") as file:
        if not zipfile.is_zipfile(file):
            raise DamagedCheckpointError(
                f"{path} is damaged, or is no checkpoint (it is not the zip archive that torch.save has written since "
                "torch 1.6). Use another file."
            )
        try:
            archive = Archive(path, file)
        except InputError:
            raise
        except Exception as error:  # damaged bytes can trip a parser in any way
            raise DamagedCheckpointError(
                f"{path} is damaged, or is no checkpoint ({type(error).__name__}: {error!s:.200}). Use another file."
            ) from error
        if not isinstance(archive.content, dict):
            raise InputError(f"{path} holds no dict, so it is no checkpoint. Name a file that a Trainer saved.")
        yield archive


def members(value: Any) -> dict[Any, Any] | None:
    """What a container holds, by key or by position. None for anything else."""
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return value.parts if isinstance(value, StoredObject) else None
