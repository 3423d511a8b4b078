"""Lets neighbouring ops describe an image instead of computing it, so that their work is done in one pass.

Only the built-in ops ever see such a description. Any other op, and whoever calls an op directly, gets an array.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np


class BrokenImageError(ValueError):
    """Raised by decoding, which may run several ops after `ops.Decode`."""

    def __init__(self, fault: str, cure: str) -> None:
        super().__init__(fault, cure)
        self.fault = fault

    def __str__(self) -> str:
        return ". ".join(self.args)


@dataclass(frozen=True)
class UnreadFile:
    """Stands for a file's bytes on the way to `ops.Decode`, which has no need of them if it has the image cached."""

    path: str

    def read(self) -> bytes:
        with open(self.path, "rb", buffering=0) as file:
            return file.read()


class Scaling(Protocol):
    """Makes [channels, height, width] floats of pixels, as `(pixel - offset) / divisor`."""

    offset: np.ndarray
    divisor: np.ndarray

    def __call__(self, pixels: np.ndarray) -> np.ndarray: ...


class Deferred(ABC):
    """An array that is not computed yet."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @abstractmethod
    def write(self, out: np.ndarray) -> None:
        """Computes the values into `out`, which is contiguous."""

    def array(self) -> np.ndarray:
        out = np.empty(self.shape, self.dtype)
        self.write(out)
        return out

    def for_device(self) -> "tuple[Deferred, Scaling | None]":
        """What should cross to a device, and what is then left to do there."""
        return self, None


class DeferringOp(ABC):
    _takes_unread_files: ClassVar[bool] = False

    @abstractmethod
    def _plan(self, sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        """As a call, except that `image` may be `Deferred`, both in `sample` and in the result."""

    def __call__(self, sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        return computed(self._plan(sample, rng))


def defers(op: Any) -> bool:
    # A subclass that has its own `__call__` expects it to be called.
    return type(op).__call__ is DeferringOp.__call__


def run_op(op: Any, sample: dict[str, Any], rng: np.random.Generator) -> Any:
    return op._plan(sample, rng) if defers(op) else op(computed(sample), rng)


def computed(sample: dict[str, Any]) -> dict[str, Any]:
    image = sample.get("image")
    return {**sample, "image": image.array()} if isinstance(image, Deferred) else sample
