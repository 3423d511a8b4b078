"""A list of built-in ops, checked once and then run on bare images, without the samples around them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import cv2
import numpy as np

from restrike.data.deferred import Deferred, Scaling
from restrike.data.images.resampling import DTYPES
from restrike.data.images.view import ImageView
from restrike.data.ops.color_jitter import ColorJitter
from restrike.data.ops.crops import CenterCrop, RandomCrop, RandomResizedCrop
from restrike.data.ops.decode import Decode
from restrike.data.ops.flip import RandomFlip
from restrike.data.ops.image_field import view_of
from restrike.data.ops.normalize import Normalize
from restrike.data.ops.pad import Pad
from restrike.data.ops.resize import Resize
from restrike.data.targets import HIDDEN_FIELDS, undeclared
from restrike.data.types import Op, Sample

Generator = np.random.Generator

_TARGETS = frozenset({"boxes", "masks", "index", *HIDDEN_FIELDS})
# A stack is copied once for each op. For larger images that costs more than the Python that it saves.
_MAX_STACKED_BYTES = 1 << 15
_MAX_GROUP, _MAX_OPENED_PIXELS = 16, 1 << 20


class Plan:
    """Gives the pixels that the ops would. A sample on which it fails is left to them, so that they word the error."""

    def __init__(self, decode: Decode | None, ops: Sequence[Op], normalize: Normalize | None) -> None:
        self._decode, self._ops, self._normalize = decode, ops, normalize
        self._steps = [partial(_ON_VIEW[type(op)], op) for op in ops]

    @staticmethod
    def of(ops: Sequence[Op]) -> "Plan | None":
        """None unless every op is a built-in one. A subclass is not, since it may do anything."""
        rest: list[Any] = list(ops)
        decode = rest.pop(0) if rest and type(rest[0]) is Decode else None
        normalize = rest.pop() if rest and type(rest[-1]) is Normalize else None
        return Plan(decode, rest, normalize) if all(type(op) in _ON_VIEW for op in rest) else None

    def serves(self, sample: Sample) -> bool:
        """Whether the ops would change nothing in `sample` but its image, and warn of nothing."""
        return _TARGETS.isdisjoint(sample) and not undeclared(sample)

    def group_size(self, rows_per_thread: int) -> int:
        """How many samples to give `images` at a time. Decoded ones come singly, since they may be large."""
        return 1 if self._decode is None else max(1, min(rows_per_thread, _MAX_GROUP))

    def images(self, samples: Mapping[int, Sample], generators: Sequence[Generator]) -> Iterator[tuple[int, Deferred]]:
        """Each row that the plan can serve, with its image.

        Several files are opened before the first is given out to be decoded. Doing one thing for several images keeps
        its code in the core's caches, which for small files saves a quarter of the time.
        """
        opened: list[tuple[int, Deferred]] = []
        pixels = 0
        for row, sample in list(samples.items()):
            if not self.serves(sample):
                continue
            try:
                view = view_of(sample) if self._decode is None else self._decode.view(sample["image"])
                opened.append((row, self._applied(view, generators[row])))
            except Exception:
                continue
            pixels += view.height * view.width
            if pixels > _MAX_OPENED_PIXELS:
                yield from opened
                opened, pixels = [], 0
        yield from opened

    def serves_stacks(self, sample: Sample) -> bool:
        """Whether `on_stack` can take the images of samples that all have the shapes and types of this one."""
        if self._decode is not None or not self.serves(sample) or any(type(op) not in _ON_STACK for op in self._ops):
            return False
        try:
            self._applied(view_of(sample), np.random.default_rng(0))
        except (TypeError, ValueError):
            return False
        return sample["image"].dtype in DTYPES and sample["image"].nbytes <= _MAX_STACKED_BYTES

    def on_stack(self, images: np.ndarray, generators: Sequence[Generator]) -> tuple[np.ndarray, Scaling | None]:
        """The images, which it may change in place, and the scaling that is still to be applied to them."""
        for op in self._ops:
            images = _ON_STACK[type(op)](op, images, generators)
        return images, None if self._normalize is None else self._normalize.scaling(images.dtype)

    def _applied(self, view: ImageView, rng: Generator) -> Deferred:
        for step in self._steps:
            view = step(view, rng)
        return view if self._normalize is None else self._normalize.of(view)


def _crop(op: CenterCrop | RandomCrop, view: ImageView, rng: Generator) -> ImageView:
    return view.cropped(*op.window(view.height, view.width, rng))


def _resized_crop(op: RandomResizedCrop, view: ImageView, rng: Generator) -> ImageView:
    return view.cropped(*op.window(view.height, view.width, rng)).resized(*op.height_and_width)


def _resize(op: Resize, view: ImageView, rng: Generator) -> ImageView:
    return view.resized(*op.new_size(view.height, view.width))


def _flip(op: RandomFlip, view: ImageView, rng: Generator) -> ImageView:
    return view.flipped(0 if op.vertical else 1) if op.flips(rng) else view


def _pad(op: Pad, view: ImageView, rng: Generator) -> ImageView:
    return ImageView.of(op.padded(view.pixels()[None])[0][0])


def _jitter(op: ColorJitter, view: ImageView, rng: Generator) -> ImageView:
    return ImageView.of(op.jittered(view, rng))


def _crop_stack(op: CenterCrop | RandomCrop, images: np.ndarray, generators: Sequence[Generator]) -> np.ndarray:
    count, rows, columns, *channels = images.shape
    tops, lefts, _, _ = zip(*(op.window(rows, columns, rng) for rng in generators), strict=True)
    (height, width), depth = op.height_and_width, math.prod(channels)
    # With the channels merged into the columns, NumPy copies whole rows of each window.
    windows = np.lib.stride_tricks.sliding_window_view(images.reshape(count, rows, -1), (height, width * depth), (1, 2))
    return windows[np.arange(count), np.array(tops), np.array(lefts) * depth].reshape(count, height, width, *channels)


def _flip_stack(op: RandomFlip, images: np.ndarray, generators: Sequence[Generator]) -> np.ndarray:
    chosen = np.flatnonzero([op.flips(rng) for rng in generators])
    picked = images[chosen]
    if op.vertical:
        images[chosen] = picked[:, ::-1]
    elif len(chosen):
        images[chosen] = cv2.flip(picked.reshape(-1, *picked.shape[2:]), 1).reshape(picked.shape)
    return images


def _pad_stack(op: Pad, images: np.ndarray, generators: Sequence[Generator]) -> np.ndarray:
    return op.padded(images)[0]


_ON_VIEW: dict[type, Callable[..., ImageView]] = {
    CenterCrop: _crop,
    ColorJitter: _jitter,
    Pad: _pad,
    RandomCrop: _crop,
    RandomFlip: _flip,
    RandomResizedCrop: _resized_crop,
    Resize: _resize,
}
_ON_STACK: dict[type, Callable[..., np.ndarray]] = {
    CenterCrop: _crop_stack,
    Pad: _pad_stack,
    RandomCrop: _crop_stack,
    RandomFlip: _flip_stack,
}
