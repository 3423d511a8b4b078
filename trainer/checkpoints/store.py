"""What the Trainer and the command line ask of the place where checkpoints are kept, and what it gives them."""

import math
import shutil
from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import fsspec
import torch

from restrike.compat.lightning import pl
from restrike.data.errors import ResumeError
from restrike.durable import write_durably

Checkpoint = dict[str, Any]
_ADVICE = 'Use another file; ckpt_path="auto" finds an intact one.'


class DamagedCheckpointError(ResumeError):
    """A checkpoint's bytes are not the ones that were saved, or some are missing."""

    def __init__(self, path: str, reason: Exception | str, advice: str = _ADVICE) -> None:
        super().__init__(path, reason, advice)
        self.reason, self.advice = reason, advice
        detail = str(reason).partition("\n")[0][:200] or type(reason).__name__
        self.problem = f"{path} is damaged, or is no checkpoint ({detail})"

    def __str__(self) -> str:
        return f"{self.problem}. {self.advice}"


class NoIntactCheckpointError(DamagedCheckpointError):
    """Every checkpoint of a run is damaged."""

    def __init__(self, problems: list[str]) -> None:
        ResumeError.__init__(self, problems)
        self.problem = "\n".join(problems)

    def __str__(self) -> str:
        return f"This run has checkpoints, but none is intact. To start afresh, move them away.\n{self.problem}"


@dataclass(frozen=True)
class Storage:
    """The stored bytes that one or more tensors are views of."""

    path: str  # of the file that holds them
    name: str  # unique in that file
    size: int
    read: Callable[[int, int], bytearray]  # takes a start and a length


@dataclass(frozen=True, eq=False)
class StoredTensor:
    storage: Storage
    dtype: torch.dtype | str  # only its name, if this torch lacks it
    shape: tuple[int, ...]
    stride: tuple[int, ...] = (1,)
    offset: int = 0

    def __repr__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"

    def __setstate__(self, state: object) -> None:
        """The attributes that a file sets on a tensor are left out."""

    def read(self) -> torch.Tensor:
        if not isinstance(self.dtype, torch.dtype):
            raise ValueError(f"{self.storage.path} holds a {self.dtype}, which this torch lacks. Upgrade torch.")
        if math.prod(self.shape) == 0:
            return torch.empty(self.shape, dtype=self.dtype)
        width = torch.empty((), dtype=self.dtype).element_size()
        span = 1 + sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        content = self.storage.read(self.offset * width, span * width)
        return torch.frombuffer(content, dtype=self.dtype).as_strided(self.shape, self.stride)


class StoredObject:
    """Stands in for any other object. `parts` holds the arguments, state and items that pickle would have given it."""

    name: str
    arguments: tuple[object, ...]
    parts: dict[object, Any]

    def __new__(cls, /, *arguments: object, **keywords: object) -> "StoredObject":
        stored = super().__new__(cls)
        stored.arguments = arguments
        stored.parts = {"arguments": list(arguments)} if arguments else {}
        stored.parts.update(keywords.items())
        return stored

    def __call__(self, *arguments: object) -> "StoredObject":  # a method or a class that a call has fetched
        return type(self)(self, *arguments)

    def __setstate__(self, state: object) -> None:
        self.parts.update(state if isinstance(state, dict) else {"state": state})

    def __setitem__(self, key: object, value: object) -> None:
        self.parts[key] = value

    def append(self, item: object) -> None:
        self.parts.setdefault("items", []).append(item)

    add = append

    def __repr__(self) -> str:
        simple = [repr(one) if isinstance(one, str | int | float) else "..." for one in self.arguments]
        return f"{self.name}({', '.join(simple)})"


@dataclass(frozen=True, kw_only=True)
class Contents:
    """A checkpoint as inert data: no class from it is imported, and a tensor is read only on request."""

    checkpoint: Any  # what was saved, with a `StoredTensor` for each tensor and a `StoredObject` for each object
    classes: list[str]  # the names of the classes and functions that it refers to
    size: int  # in bytes
    has_checksums: bool


def members(value: object) -> dict[object, object] | None:
    """What a container holds, by key or by position. None for anything else."""
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return value.parts if isinstance(value, StoredObject) else None


class CheckpointStore(pl.plugins.CheckpointIO):
    """A `CheckpointIO`, which saves, loads and removes, that can also list, verify and open its checkpoints.

    A checkpoint may be a file or a folder. A plugin chooses its store by making it its `checkpoint_io`.
    """

    @abstractmethod
    def holds(self, path: str) -> bool:
        """Whether what is at `path` has this store's layout, intact or not."""

    @abstractmethod
    def list_checkpoints(self, folder: str, *, endings: tuple[str, ...], depth: int) -> dict[str, float]:
        """The path of each checkpoint at most `depth` levels below `folder`, and the time when it was written."""

    def remove_unfinished(self, folder: str, *, depth: int) -> None:
        """Delete what killed saves have left behind."""

    def keeping_open(self, path: str) -> AbstractContextManager[object]:
        """Inside, `path` is verified, opened and loaded from one reading, even if another job deletes it meanwhile."""
        return nullcontext()

    def read_start(self, path: str) -> object:
        """Our key of the checkpoint up to its "ranks", if that costs much less than `open`. Otherwise None."""
        return None

    def copy_checkpoint(self, source: str, target: str) -> None:
        """Copy a file or a folder. It is called on rank 0 alone."""
        filesystem, name = fsspec.core.url_to_fs(source)
        for part in filesystem.find(name):
            with filesystem.open(part, "rb") as file:
                write_durably(target + part.removeprefix(name), partial(shutil.copyfileobj, file))

    @abstractmethod
    def verify(self, path: str) -> None:
        """Read the whole checkpoint, and raise `DamagedCheckpointError` unless it is complete and unchanged."""

    @abstractmethod
    def open(self, path: str) -> AbstractContextManager[Contents]:
        """Read all but the tensors, and run no code from it. Raises `DamagedCheckpointError` if that fails."""
