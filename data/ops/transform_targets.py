"""A sample's boxes, masks and keypoints on their way through another library's transform."""

from collections.abc import Mapping, Sequence

import numpy as np

from restrike.data import checks
from restrike.data.boxes import BOX_FORMATS, from_corners, object_fields, to_corners
from restrike.data.ops.transform_padding import PROBES, Padding
from restrike.data.targets import keypoints_of, masks_of, target_fields
from restrike.data.types import Sample
from restrike.data.values import as_numpy

# No library says whether it mirrored the image. So this grid, given as parts of the image's width and height, goes
# along with the keypoints: a mirror changes the sign of its cells' area.
_SIDE = 10
_GRID = (np.indices((_SIDE, _SIDE))[::-1].reshape(2, -1).T + 0.5) / _SIDE


class Targets:
    """A library takes the attributes that it finds, and replaces them by the moved ones. Then `fields` is called.

    Attributes:
        corners: float32 [objects, 4], inside the image and with an area, or None.
        kept: For each row of `corners`, its place among the sample's objects.
        instances: [objects, height, width], or None. A library may drop the same rows as from `corners`.
        masks: The semantic masks by field, each [..., height, width].
        points: float32 [points, 2], or None. A library may give NaN for one that it dropped.
        lost: For each of `points`, whether the library cut it off, although it may lie inside the final image.
        warnings: What could not be put right.
    """

    def __init__(self, sample: Sample, size: tuple[int, ...]) -> None:
        self.names, self._sample = target_fields(sample), sample
        self._objects: dict[str, np.ndarray] = {}
        self.warnings: set[str] = set()
        self.corners: np.ndarray | None = None
        self.kept: np.ndarray = np.empty(0, np.int64)
        self.instances: np.ndarray | None = np.array(as_numpy(sample["masks"])) if "masks" in sample else None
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
        self._on_value = _on_value(self.instances)
        if self.instances is not None and self._on_value is not None:
            self.instances = (self.instances != 0).astype(np.uint8)
        masks = masks_of(sample, size)
        self._masks = {spec.field: mask for spec, mask in masks.items()}
        self._ignore = {spec.field: spec.ignore for spec in masks}
        self.masks = {field: mask.copy() for field, mask in self._masks.items()}
        self._keypoints = keypoints_of(sample)
        self.points: np.ndarray | None = None
        if self._keypoints:
            points = [one[..., :2].reshape(-1, 2) for one in self._keypoints.values()]
            # The grid is first, since of two points on one pixel, albumentations may keep only the later.
            self.points = np.concatenate([_GRID * size[::-1], *points], dtype=np.float32)
            self.lost = np.zeros(len(self.points), bool)

    def probes(self, size: tuple[int, ...], values: Mapping[str, int] = PROBES) -> dict[str, np.ndarray]:
        """The masks that show a `Padding`. They have the type of the sample's own, and so hold the same fills."""
        dtype = next((signed(mask[..., :0]).dtype for mask in self._masks.values()), np.dtype(np.uint8))
        return {name: np.full(size, value, dtype) for name, value in values.items()}

    def padded(self, field: str, mask: np.ndarray, padding: Padding) -> np.ndarray:
        """A moved mask, or the instances under "masks", with what the built-in ops would give its new pixels."""
        if mask.shape[-2:] != padding.added.shape:
            return mask
        if field not in self._masks:
            return mask if self._on_value is None or not padding.added.any() else mask * ~padding.added
        ignore = self._ignore[field]
        for fill in padding.doubtful - {ignore}:
            self.warnings.add(
                f"A transform filled new pixels of {field!r} with {fill:g}, so they count as that class and not as "
                f"ignore={ignore}. Set the masks' own fill in each step that pads: fill_mask={ignore} in "
                f"albumentations, or fill={{tv_tensors.Mask: {ignore}, 'others': ...}} in torchvision."
            )
        dtype = signed(self._masks[field][..., :0]).dtype
        return np.where(padding.unset, np.full(1, ignore, dtype), mask) if padding.unset.any() else mask

    def pad(self, padding: Padding) -> None:
        """For the final masks and points."""
        self.masks = {field: self.padded(field, mask, padding) for field, mask in self.masks.items()}
        if self.instances is not None:
            self.instances = self.padded("masks", self.instances, padding)
        if self.points is not None:
            # Any pixel around it will do, since a mask's edge is rounded.
            nearest = np.nan_to_num(self.points).round().astype(np.int64)
            around = nearest[:, None] + np.indices((3, 3)).reshape(2, -1).T - 1
            columns, rows = around.clip(0, np.subtract(padding.added.shape[::-1], 1)).T
            self.lost |= padding.added[rows, columns].all(axis=0)

    def lose_outside(self, xy: np.ndarray, size: Sequence[int], places: np.ndarray | None = None) -> None:
        """For the points after one step, since a later one may pad the image, or move them to its edge."""
        outside = ((xy < 0) | (xy >= tuple(size)[::-1])).any(axis=1)
        if places is not None:
            self.lost[places[outside]] = True
        elif len(xy) == len(self.lost):
            self.lost |= outside

    def fields(self, size: tuple[int, ...]) -> Sample:
        """The sample's new targets, in its own formats, for an image of this (height, width)."""
        fields = {field: _mask(field, self.masks[field], like, size) for field, like in self._masks.items()}
        if self.points is not None:
            fields.update(self._placed_keypoints(self.points[:, :2], size))
        if self.instances is not None:
            like = np.asarray(as_numpy(self._sample["masks"]))
            instances = self.instances
            if self._on_value is not None:  # The library pads these as it pads semantic masks, often with 255.
                instances = np.multiply(instances == 1, self._on_value)
            fields["masks"] = _mask("masks", instances if len(instances) else np.empty((0, *size)), like, size)
        if self.corners is None:
            return fields
        kept = self.kept.round().astype(np.int64)
        if len(kept) != len(self.corners) or not np.isin(kept, self._given).all():
            raise ValueError("it changed the boxes and their labels differently. Drop an object from both.")
        corners, inside = _with_area(self.corners.astype(np.float64).reshape(-1, 4), size)
        for field, values in self._objects.items():
            if field != "masks":
                fields[field] = fields.get(field, values)[kept[inside]]
            elif len(fields[field]) == len(self._given):
                fields[field] = fields[field][np.searchsorted(self._given, kept[inside])]
            else:
                fields[field] = fields[field][inside]
        return {**fields, "boxes": from_corners(corners, self._sample["box_format"], *size)}

    def _placed_keypoints(self, points: np.ndarray, size: tuple[int, ...]) -> Sample:
        counts = [one[..., 0].size for one in self._keypoints.values()]
        if len(points) != len(self.lost):
            raise ValueError(
                "it dropped or added keypoints, whose places say which is which. Leave SanitizeKeyPoints out, "
                "and pad with a constant: points outside the image are hidden here."
            )
        starts = np.cumsum([len(_GRID), *counts[:-1]])
        (grid, *moved), (_, *lost) = np.split(points, starts), np.split(self.lost, starts)
        mirrored, fields = _is_mirrored(grid.reshape(_SIDE, _SIDE, 2)), {}
        for (spec, old), xy, gone in zip(self._keypoints.items(), moved, lost, strict=True):
            dropped = np.isnan(xy).any(axis=1) & ~np.isnan(old[..., :2]).any(axis=-1).ravel()
            if old.shape[-1] == 3:
                xy = np.where((gone | dropped)[:, None], -1, xy)
            elif dropped.any():
                raise ValueError(
                    f"it dropped some of {spec.field!r}. Add a column of visibility, so they can be hidden."
                )
            fields[spec.field] = spec.placed(old, xy.reshape(old[..., :2].shape), mirrored=bool(mirrored), within=size)
            if mirrored is None and spec.flip_pairs and fields[spec.field][..., -1].any():
                raise ValueError("it kept too little of the image to tell whether it was mirrored. Crop after it.")
        return fields


def signed(mask: np.ndarray) -> np.ndarray:
    """In a type that both torch and OpenCV can move."""
    if mask.dtype.kind == "b":
        return mask.astype(np.uint8)
    return mask.astype(np.int32) if mask.dtype.kind in "iu" and mask.dtype != np.uint8 else mask


def _is_mirrored(grid: np.ndarray) -> bool | None:
    """By the vote of the cells, since a transform may tear some apart. None if it left none with an area."""
    across, down = grid[:-1, 1:] - grid[:-1, :-1], grid[1:, :-1] - grid[:-1, :-1]
    areas = across[..., 0] * down[..., 1] - across[..., 1] * down[..., 0]
    turned, upright = int((areas < 0).sum()), int((areas > 0).sum())
    return turned > upright if turned or upright else None


def _on_value(masks: np.ndarray | None) -> np.generic | None:
    """The one value other than 0 that the masks hold. None if there are several, or they are floats."""
    if masks is None or masks.dtype.kind == "f":
        return None
    top = masks.max(initial=0)
    return top if np.count_nonzero(masks) == (np.count_nonzero(masks == top) if top else 0) else None


def _with_area(corners: np.ndarray, size: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The boxes that have an area inside the image, clipped to it, and their places."""
    corners = np.clip(corners, 0, size[::-1] * 2).astype(np.float32)
    places = np.flatnonzero((corners[:, 2:] > corners[:, :2]).all(axis=1))
    return corners[places], places


def _mask(field: str, mask: np.ndarray, like: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    if mask.shape[-2:] != size:
        raise ValueError(f"it made the image {size} and {field!r} {mask.shape}. Use a transform that moves both.")
    leading = like.shape[:-2] if field != "masks" or like.ndim == 2 else (len(mask), *like.shape[1:-2])
    return mask.reshape(*leading, *size).astype(like.dtype, copy=False)
