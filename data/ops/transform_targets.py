"""A sample's boxes, masks and keypoints on their way through another library's transform."""

from typing import Any

import numpy as np

from restrike.data import checks
from restrike.data.boxes import BOX_FORMATS, from_corners, object_fields, to_corners
from restrike.data.targets import keypoints_of, masks_of, target_fields
from restrike.data.types import Sample
from restrike.data.values import as_numpy

# No library says whether it mirrored the image. So these triangles, given as parts of the image's width and height,
# go along with the keypoints: a mirror changes the sign of their area.
_TRIANGLES = np.array(
    [[(x, y), (x + 0.1, y), (x, y + 0.1)] for x in (0.15, 0.45, 0.75) for y in (0.15, 0.45, 0.75)], np.float32
).reshape(-1, 2)


class Targets:
    """A library takes the attributes that it finds, and replaces them by the moved ones. Then `fields` is called.

    Attributes:
        corners: float32 [objects, 4], inside the image and with an area, or None.
        kept: For each row of `corners`, its place among the sample's objects.
        instances: [objects, height, width], or None. A library may drop the same rows as from `corners`.
        masks: The semantic masks by field, each [..., height, width].
        points: float32 [points, 2], or None.
    """

    def __init__(self, sample: Sample, size: tuple[int, ...]) -> None:
        self.names, self._sample = target_fields(sample), sample
        self._objects: dict[str, np.ndarray] = {}
        self.corners: Any = None
        self.kept: Any = None
        self.instances: Any = np.array(as_numpy(sample["masks"])) if "masks" in sample else None
        if self.instances is not None and self.instances.shape[-2:] != size:
            raise ValueError(f"'masks' has shape {self.instances.shape}, and the image's height and width are {size}.")
        if "boxes" in sample:
            checks.one_of("the sample's box_format", sample.get("box_format"), BOX_FORMATS)
            self._objects = object_fields(sample)
            corners = to_corners(self._objects["boxes"], sample["box_format"], *size)
            self.corners, self.kept = _with_area(corners, size)
            if self.instances is not None:
                self.instances = self.instances[self.kept]
        self._given = self.kept
        self._masks = {spec.field: mask for spec, mask in masks_of(sample, size).items()}
        self.masks: dict[str, Any] = {field: mask.copy() for field, mask in self._masks.items()}
        self._keypoints = keypoints_of(sample)
        self.points: Any = None
        if self._keypoints:
            points = [one[..., :2].reshape(-1, 2) for one in self._keypoints.values()]
            self.points = np.concatenate([*points, _TRIANGLES * np.array(size[::-1], np.float32)])

    def fields(self, size: tuple[int, ...]) -> Sample:
        """The sample's new targets, in its own formats, for an image of this (height, width)."""
        fields = {field: _mask(field, self.masks[field], like, size) for field, like in self._masks.items()}
        if self.points is not None:
            fields.update(self._placed_keypoints(size))
        if self.instances is not None:
            like = np.asarray(as_numpy(self._sample["masks"]))
            instances = as_numpy(self.instances)
            fields["masks"] = _mask("masks", instances if len(instances) else np.empty((0, *size)), like, size)
        if self.corners is None:
            return fields
        kept = np.asarray(as_numpy(self.kept)).round().astype(np.int64)
        if len(kept) != len(self.corners) or not np.isin(kept, self._given).all():
            raise ValueError("it changed the boxes and their labels differently. Drop an object from both.")
        corners, inside = _with_area(np.asarray(as_numpy(self.corners), np.float64).reshape(-1, 4), size)
        for field, values in self._objects.items():
            if field != "masks":
                fields[field] = fields.get(field, values)[kept[inside]]
            elif len(fields[field]) == len(self._given):
                fields[field] = fields[field][np.searchsorted(self._given, kept[inside])]
            else:
                fields[field] = fields[field][inside]
        return {**fields, "boxes": from_corners(corners, self._sample["box_format"], *size)}

    def _placed_keypoints(self, size: tuple[int, ...]) -> Sample:
        points = np.asarray(as_numpy(self.points))[:, :2]
        counts = [one[..., 0].size for one in self._keypoints.values()]
        if len(points) != sum(counts) + len(_TRIANGLES):
            raise ValueError(
                "it dropped or added keypoints, whose places say which is which. Leave SanitizeKeyPoints out, "
                "and pad with a constant: points outside the image are hidden here."
            )
        *moved, triangles = np.split(points, np.cumsum(counts))
        across, down = triangles[1::3] - triangles[::3], triangles[2::3] - triangles[::3]
        mirrored = bool((across[:, 0] * down[:, 1] - across[:, 1] * down[:, 0]).sum() < 0)
        return {
            spec.field: spec.placed(old, xy.reshape(old[..., :2].shape), mirrored=mirrored, within=size)
            for (spec, old), xy in zip(self._keypoints.items(), moved, strict=True)
        }


def _with_area(corners: np.ndarray, size: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The boxes that have an area inside the image, clipped to it, and their places."""
    corners = np.clip(corners, 0, size[::-1] * 2).astype(np.float32)
    places = np.flatnonzero((corners[:, 2:] > corners[:, :2]).all(axis=1))
    return corners[places], places


def _mask(field: str, moved: object, like: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    mask = np.asarray(as_numpy(moved))
    if mask.shape[-2:] != size:
        raise ValueError(f"it made the image {size} and {field!r} {mask.shape}. Use a transform that moves both.")
    leading = like.shape[:-2] if field != "masks" or like.ndim == 2 else (len(mask), *like.shape[1:-2])
    return mask.reshape(*leading, *size).astype(like.dtype, copy=False)
