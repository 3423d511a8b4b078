"""Checkpoint files that are whole or absent, and that are checked before they are trusted."""

import contextlib
import pickle
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import fsspec
import torch

from restrike.checkpoints.safety import load_without_code
from restrike.compat.lightning import pl
from restrike.data.sources import ResumeError
from restrike.durable import write_durably

_NO_ARCHIVE = "it is not the zip archive that torch writes"
_FOLDER_FLAG = 0x10  # among a zip entry's MS-DOS attributes


class DamagedCheckpointError(ResumeError):
    """A file's bytes are not the ones that were saved."""


class DurableCheckpointIO(pl.plugins.TorchCheckpointIO):
    def __init__(self) -> None:
        super().__init__()
        self.weights_only: bool | None = None  # for versions of Lightning that do not pass it along

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if storage_options is not None:
            return super().save_checkpoint(checkpoint, path, storage_options)  # which explains its refusal
        write_durably(str(path), lambda file: torch.save(checkpoint, file))

    def load_checkpoint(self, path: Any, map_location: Any = "cpu", weights_only: bool | None = None) -> dict[str, Any]:
        trusted = (self.weights_only if weights_only is None else weights_only) is False
        with _opened(str(path)) as file:
            is_archive = _verify(file, path)
            file.seek(0)
            try:
                if trusted:
                    return torch.load(file, map_location=map_location, weights_only=False)
                return load_without_code(file, map_location)
            except pickle.UnpicklingError as error:
                if trusted or not is_archive:
                    raise _damaged(path, error if is_archive else _NO_ARCHIVE) from error
                raise pickle.UnpicklingError(
                    f"{path} holds objects whose loading could run code. If you trust the file, pass "
                    f"weights_only=False to fit, validate, test or predict.\n{error}"
                ) from None
            except (EOFError, KeyError, IndexError, RuntimeError, UnicodeDecodeError) as error:
                if is_archive:
                    raise
                raise _damaged(path, error) from error


def check_intact(path: str) -> None:
    with _opened(path) as file:
        _verify(file, path)


def read_outline(path: str) -> dict[str, Any]:
    """A checkpoint's plain values, with a placeholder for each tensor and object. Reads no weights, runs no code."""
    with _opened(path) as file:
        try:
            with zipfile.ZipFile(file) as archive:
                name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
                with archive.open(name) as pickled:
                    outline = _OutlineUnpickler(pickled).load()
        except Exception as error:  # damaged bytes can trip a parser in any way
            raise _damaged(path, error) from error
    return outline if isinstance(outline, dict) else {}


class _Placeholder:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    __call__ = __setstate__ = __setitem__ = append = extend = add = __init__


class _OutlineUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return _Placeholder

    def persistent_load(self, key: Any) -> None:
        return None


@contextlib.contextmanager
def _opened(path: str) -> Iterator[IO[bytes]]:
    filesystem, name = fsspec.core.url_to_fs(path)
    if not filesystem.exists(name):
        raise FileNotFoundError(f"Checkpoint file not found: {path}")
    if filesystem.isdir(name):
        raise IsADirectoryError(f'{path} is a folder. Name a checkpoint file in it, or pass ckpt_path="auto".')
    with filesystem.open(name, "rb") as file:
        yield file


def _verify(file: IO[bytes], path: Any) -> bool:
    """Check the CRCs in torch's zip archive, which torch itself does not. False for its older format, with none."""
    if file.read(2) != b"PK" and not zipfile.is_zipfile(file):
        return False
    try:
        with zipfile.ZipFile(file) as archive:
            has_checksums = any(entry.CRC for entry in archive.infolist())  # torch can be told to write none
            wrong = archive.testzip() if has_checksums else None
            # No checksum covers this flag, and torch leaves the tensor of an entry that has it uninitialised.
            if any(entry.file_size and entry.external_attr & _FOLDER_FLAG for entry in archive.infolist()):
                raise zipfile.BadZipFile("a record is marked as a folder")
        file.seek(0)
        torch._C.PyTorchFileReader(file)  # torch reads fields at the archive's end that `zipfile` passes over
    except Exception as error:  # as in `read_outline`
        raise _damaged(path, error) from error
    if wrong is not None:
        raise _damaged(path, f"the checksum of {wrong} is wrong")
    return True


def _damaged(path: Any, reason: object) -> DamagedCheckpointError:
    detail = str(reason).partition("\n")[0][:200] or type(reason).__name__
    return DamagedCheckpointError(
        f'{path} is damaged, or is no checkpoint ({detail}). Use another file; ckpt_path="auto" finds an intact one.'
    )
