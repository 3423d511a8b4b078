"""Runs a transform of another library as an op."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from restrike.data import checks
from restrike.data.deferred import Deferred, DeferringOp, materialize
from restrike.data.ops.transform_libraries import library_for
from restrike.data.ops.transform_targets import Targets
from restrike.data.seeding import Seeder, seed_from
from restrike.data.targets import target_fields
from restrike.data.types import Sample
from restrike.data.values import as_numpy, is_numeric, looks_channels_first

_FORMS = ("pil", "tensor", "array", "sample")
_RGB = (np.dtype(np.uint8), (3,))


class Transform(DeferringOp):
    """Runs a transform of torchvision, albumentations, timm or kornia, or a function, seeded for each sample.

    It seeds the global generators of torch, NumPy and Python, and the generators that the transform holds, and puts
    them back afterwards. It runs in worker processes or in the caller's thread, never in loading threads.

    `image` keeps its layout: HWC in, HWC out. Boxes, masks and keypoints move with it under torchvision v2,
    albumentations and kornia. Any other transform refuses a sample that has them. A semantic mask is padded with its
    `ignore`, unless the transform has a fill for masks.

    >>> noisy = Transform(lambda image: image + np.random.rand(*image.shape))
    >>> first, second = (noisy({"image": np.zeros((2, 2))}, np.random.default_rng(0)) for _ in range(2))
    >>> bool((first["image"] == second["image"]).all())
    True

    Args:
        transform: A transform, a function of the image or of the sample, or an op `(sample, rng)`.
        takes: What it is given: "pil", "tensor" (CHW), "array" (as in the sample) or "sample". None chooses.
        field: The field that it is applied to. Only `image` has targets.
        channels_first: Whether the result is CHW, as a network takes it, whatever the layout was.
        keep_targets: Say True if it moves no pixel. It then gets only the image, and the targets stay as they are.
    """

    prefers_processes = True
    _warned: frozenset[str] = frozenset()

    def __init__(
        self,
        transform: Callable[..., Any],
        *,
        takes: str | None = None,
        field: str = "image",
        channels_first: bool = False,
        keep_targets: bool = False,
    ) -> None:
        if isinstance(transform, type) or not callable(transform):
            raise TypeError(f"transform={transform!r} cannot be run. Pass one instance, such as v2.Compose([...]).")
        if takes is not None:
            checks.one_of("takes", takes, _FORMS)
        checks.flags(channels_first=channels_first, keep_targets=keep_targets)
        self.transform, self.seeder = transform, Seeder(transform)
        self._field, self._channels_first = field, channels_first
        self._library = library_for(transform, takes)
        self._takes_rng = self._library.takes == "sample" and checks.takes_rng(transform)
        # A function of arrays gets the layout that the sample has, and decides that of its result.
        self._as_it_is = self._library.is_plain_function and self._library.takes == "array"
        self._guesses_form = takes is None and self._library.is_plain_function
        self.moves_targets = field == "image" and self._library.takes != "sample" and self._library.moves_pixels
        self.moves_targets &= not keep_targets

    def __repr__(self) -> str:
        return f"Transform({self.transform!r})"

    def call_deferred(self, sample: Sample, rng: np.random.Generator) -> Sample:
        has_no_image = self._guesses_form and self._field == "image" and "image" not in sample
        with self.seeder.seeded(seed_from(rng)):
            if self._library.takes == "sample" or has_no_image:
                sample = materialize(sample)
                returned = self.transform(sample, rng) if self._takes_rng else self.transform(sample)
                return checks.sample(returned, "Return the sample, or pass takes='array' to get only the image.")
            return self._on_image(sample)

    def _on_image(self, sample: Sample) -> Sample:
        image, was_first = self._image_of(sample)
        targets = Targets(sample, image.shape[:2]) if self.moves_targets and target_fields(sample) else None
        given = image.transpose(2, 0, 1) if was_first and self._as_it_is else image
        try:
            results, others = self._library.run(given, targets, sample)
        except (TypeError, IndexError, AttributeError) as error:
            if not self._guesses_form:
                raise
            raise TypeError(
                f"{type(error).__name__}: {error}. It was given the image as takes={self._library.takes!r}. "
                f"If it expects something else, pass another of {', '.join(map(repr, _FORMS))}."
            ) from error
        if was_first and self._as_it_is:
            results = [one.transpose(1, 2, 0) if one.ndim == 3 else one for one in results]
        elif self._as_it_is and self._channels_first:  # It may have put them first itself.
            results = [one.transpose(1, 2, 0) if looks_channels_first(one.shape) else one for one in results]
        if targets is not None:
            if len(results) > 1:
                raise ValueError("it gave several images for one set of targets. Use ops.Views.")
            others.update(targets.fields(results[0].shape[:2]))
            for text in sorted(targets.warnings - self._warned):
                self._warned |= {text}
                warnings.warn(text, stacklevel=2)
        elif self._field == "image" and results[0].shape[:2] != image.shape[:2] and (kept := target_fields(sample)):
            raise ValueError(f"it changed the image's size, and so left {kept} behind. Leave keep_targets out.")
        laid_out = [self._laid_out(one, image.ndim, was_first) for one in results]
        return {**sample, **others, **self._by_size(laid_out)}

    def _image_of(self, sample: Sample) -> tuple[np.ndarray, bool]:
        """A copy with its channels last, and whether they were first."""
        if self._field not in sample:
            raise ValueError(f"the sample has no field {self._field!r}, only {list(sample)}. Pass field=...")
        image = as_numpy(sample[self._field])
        if isinstance(image, bytes | bytearray | memoryview):
            raise TypeError(f"{self._field!r} is still encoded. Put ops.Decode() before this op.")
        # Only `ops.Normalize` defers an image that is not a view.
        normalized = isinstance(image, Deferred) and not hasattr(image, "pixels")
        if not isinstance(image, Deferred):
            image = np.array(image, order="C")
        elif hasattr(image, "pixels") and self._library.takes == "pil" and (image.dtype, image.shape[2:]) == _RGB:
            image = image.pixels()  # Pillow makes the copy.
        else:
            image = image.array()
        if not is_numeric(image):
            raise TypeError(f"{self._field!r} holds no numbers. Pass takes='sample', and return the sample.")
        if normalized or looks_channels_first(image.shape):
            return image.transpose(1, 2, 0), True
        return image, False

    def _laid_out(self, image: np.ndarray, axes_before: int, was_first: bool) -> np.ndarray:
        if image.ndim == 2 and (self._channels_first or (axes_before == 3 and not self._as_it_is)):
            image = image[..., None]
        if image.ndim == 3 and (was_first or self._channels_first):
            return image.transpose(2, 0, 1)
        lone_channel = axes_before == 2 and image.shape[2:] == (1,) and not self._as_it_is
        return image[..., 0] if lone_channel else image

    def _by_size(self, images: list[np.ndarray]) -> Sample:
        """Several images are views: those of the first size go to `image`, of the next to `image_1`, and so on."""
        if len(images) == 1:
            return {self._field: images[0]}
        sizes = enumerate(dict.fromkeys(image.shape for image in images))
        return {
            f"{self._field}_{number}" if number else self._field: np.stack([one for one in images if one.shape == size])
            for number, size in sizes
        }
