"""Ops that say which fields are masks or keypoints, so that the ops after them move those with the image."""

import numpy as np

from restrike.data.deferred import DeferringOp
from restrike.data.ops.image_field import image_of, view_of
from restrike.data.targets import ENCODED, KeypointSpec, MaskSpec, with_spec
from restrike.data.types import Sample


class DeclareMask(MaskSpec, DeferringOp):
    """Says that a field is a semantic mask: an array of shape [..., height, width], or the bytes of a mask file.

    >>> from restrike.data.ops import Pad
    >>> sample = DeclareMask("mask")({"image": np.uint8([[9]]), "mask": np.uint8([[1]])}, None)
    >>> Pad((1, 2))(sample, None)["mask"].tolist()
    [[1, 255]]

    Args:
        field: The field's name.
        ignore: The value that padding gets. Give the loss the same one.
        mapping: The class of each stored value, as in `{0: 0, 255: 1}`, or of each colour, which is written as
            `(128, 64, 128)` or `"#804080"`. Without it, the stored values are the classes.
        others: The class of all that `mapping` leaves out. Without it, such a pixel is an error.
        threshold: In place of `mapping`: pixels brighter than this become 1, and the rest 0.
        resize: Whether a mask with the image's proportions and another size is scaled to it. If not, that is an error.
    """

    def call_deferred(self, sample: Sample, rng: np.random.Generator) -> Sample:
        mask, image = _value_of(sample, self.field), image_of(sample)
        if isinstance(image, ENCODED) or getattr(image, "ndim", None) == 1:
            # ops.Decode does the rest, since it knows the image's size and whether to turn it.
            return with_spec(sample, self, mask if isinstance(mask, ENCODED) else self.classes_of(mask))
        return with_spec(sample, self, self.on_image(self.classes_of(mask), view_of(sample).shape[:2]))


class DeclareKeypoints(KeypointSpec, DeferringOp):
    """Says that a field holds points: [..., points, 2] for x and y in pixels, or 3 columns with the visibility last.

    >>> from restrike.data.ops import RandomFlip
    >>> sample = {"image": np.zeros((4, 10)), "keypoints": [[1, 0, 2], [7, 3, 1]]}
    >>> sample = DeclareKeypoints(flip_pairs=[(0, 1)])(sample, None)
    >>> RandomFlip(1)(sample, np.random.default_rng(0))["keypoints"].tolist()
    [[2.0, 3.0, 1.0], [8.0, 0.0, 2.0]]

    Args:
        field: The field's name.
        flip_pairs: The places of the points that a flip swaps, such as the left eye and the right one. A flip needs
            this, so pass `[]` if there are none.
        per_box: Whether there is a row of points for each of `boxes`, to be dropped and padded with them. By default,
            there is if the sample has boxes and the field has three dimensions.
    """

    def call_deferred(self, sample: Sample, rng: np.random.Generator) -> Sample:
        points, per_box = self.points_of(_value_of(sample, self.field)), self.per_box
        if per_box is None:
            per_box = "boxes" in sample and points.ndim == 3
        elif per_box and ("boxes" not in sample or points.ndim != 3):
            raise ValueError(
                f"per_box=True needs 'boxes', and {self.field!r} of shape [objects, points, 2 or 3]. The sample has "
                f"{list(sample)}, and the shape is {points.shape}."
            )
        return with_spec(sample, KeypointSpec(self.field, flip_pairs=self.flip_pairs, per_box=per_box), points)


def _value_of(sample: Sample, field: str) -> object:
    if field not in sample:
        raise ValueError(f"the sample has no field {field!r}, only {list(sample)}. Pass one of those names.")
    return sample[field]
