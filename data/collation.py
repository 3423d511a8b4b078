"""Runs a pipeline's `collate`."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from restrike.data import checks
from restrike.data.buffers import Allocate, blocks_of
from restrike.data.held import comes_from
from restrike.data.schedule import BatchRows
from restrike.data.seeding import Seeder, seed_from
from restrike.data.stacking import stack
from restrike.data.targets import HIDDEN_FIELDS, target_fields
from restrike.data.types import Batch, Sample
from restrike.data.values import as_numpy, is_numeric, looks_channels_first


class Collator:
    def __init__(self, collate: Callable[..., Any], seed: int) -> None:
        self._collate, self._seed, self._seeder = collate, seed, Seeder(collate)
        self._mixes = comes_from(collate, "torchvision.transforms", "timm.data.mixup")
        self._takes_rng = not self._mixes and checks.takes_rng(collate)

    def __call__(self, samples: list[Sample], rows: BatchRows, allocate: Allocate) -> Batch:
        """The generators depend only on the seed, the epoch and the rows: not on the rank that has them."""
        digest = hashlib.blake2b(rows.draws.astype("<i8").tobytes(), digest_size=16).digest()
        key = (rows.epoch, *np.frombuffer(digest, "<u4").tolist())
        rng = np.random.Generator(np.random.PCG64(np.random.SeedSequence(self._seed, spawn_key=key)))
        try:
            with self._seeder.seeded(seed_from(rng)):
                batch = self._mixed(samples) if self._mixes else self._called(samples, rng)
            return {field: _copied(value, allocate) for field, value in batch.items() if field not in HIDDEN_FIELDS}
        except Exception as error:
            raise RuntimeError(
                f"collate ({getattr(self._collate, '__name__', type(self._collate).__name__)}) failed on the batch "
                f"that begins with the samples {rows.indices[:4].tolist()}: {type(error).__name__}: {error}"
            ) from error

    def _called(self, samples: list[Sample], rng: np.random.Generator) -> Mapping[str, object]:
        for sample in samples:
            if "boxes" not in sample:  # `stack` needs them to pad boxes, and other collates cannot stack them.
                for field in HIDDEN_FIELDS:
                    sample.pop(field, None)
        batch = self._collate(samples, rng) if self._takes_rng else self._collate(samples)
        if not isinstance(batch, Mapping):
            raise TypeError(f"it returned {type(batch).__name__}, not a dict. Return the batch's fields by name.")
        if "index" in batch:
            raise ValueError("it returned a field 'index', which every batch gets. Give yours another name.")
        return batch

    def _mixed(self, samples: list[Sample]) -> Batch:
        """MixUp, CutMix and the like, which take a batch of images and their labels."""
        import torch

        if targets := target_fields(samples[0]):
            raise ValueError(f"it would mix the images and leave {targets} behind. Write a collate that mixes both.")
        batch = stack(samples)
        if not all(is_numeric(batch.get(field)) for field in ("image", "label")):
            raise ValueError(f"it needs arrays named 'image' and 'label', and the batch has {list(batch)}.")
        images = torch.from_numpy(batch["image"])
        if images.ndim != 4 or not images.is_floating_point():
            raise ValueError(f"it needs float images, and has {images.dtype} {list(images.shape)}. Add ops.Normalize.")
        channels_last = looks_channels_first(images.shape[:0:-1])
        images = images.permute(0, 3, 1, 2) if channels_last else images
        images, batch["label"] = self._collate(images, torch.from_numpy(batch["label"]))
        return {**batch, "image": images.permute(0, 2, 3, 1) if channels_last else images}


def _copied(value: object, allocate: Allocate) -> object:
    """An array goes to the batch's own memory, which may be shared, pinned or aligned."""
    value = as_numpy(value)
    if not isinstance(value, np.ndarray):
        return value
    if value.ndim == 0 or not is_numeric(value):
        return value.tolist()
    out = allocate(value.shape, value.dtype.newbyteorder("="))
    blocks = blocks_of(out)
    for block, rows in zip(blocks, np.split(value, len(blocks)), strict=True):
        block[...] = rows
    return out
