"""Mirrors images at random."""

import dataclasses

import numpy as np

from restrike.data import checks
from restrike.data.deferred import DeferringOp
from restrike.data.ops import geometry
from restrike.data.ops.image_field import view_of
from restrike.data.types import Sample


@dataclasses.dataclass(frozen=True)
class RandomFlip(DeferringOp):
    """With probability `p`, swaps left and right in `image`, or with `vertical`, top and bottom.

    >>> RandomFlip(1)({"image": np.uint8([[1, 2]])}, np.random.default_rng(0))["image"].tolist()
    [[2, 1]]
    """

    p: float = 0.5
    vertical: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        checks.real_number("p", self.p, least=0, most=1)
        checks.flags(vertical=self.vertical)

    def call_deferred(self, sample: Sample, rng: np.random.Generator) -> Sample:
        if rng.random() < self.p:
            return geometry.flip(sample, axis=0 if self.vertical else 1)
        return {**sample, "image": view_of(sample)}
