"""Semantic masks and keypoints: what a sample says about them, and how an op gets hold of them."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from restrike.data import checks
from restrike.data.images.masks import ValueTable, fitted, read_mask
from restrike.data.types import Sample
from restrike.data.values import as_numpy, is_numeric

#: The field of a sample that holds its `MaskSpec`s and `KeypointSpec`s.
SPECS = "target_specs"
#: These fields describe others. They outlast an op that builds a new dict, and are left out of the batch.
HIDDEN_FIELDS = ("box_format", SPECS)
ENCODED = (bytes, bytearray, memoryview)

_SCALARS = (int, float, str, np.generic)
_BUILT_IN = frozenset({"image", "boxes", "masks", "labels", "iscrowd", *HIDDEN_FIELDS})
_MASK_NAME = re.compile(r"mask|trimap|semantic|segmentation|(?<![a-z])seg(map)?(?![a-z])", re.IGNORECASE)
_KEYPOINT_NAME = re.compile(r"key_?point|landmark|joints|(?<![a-z])kpt?s(?![a-z])", re.IGNORECASE)


@dataclasses.dataclass(frozen=True, eq=False)
class _Spec:
    field: str

    def __post_init__(self) -> None:
        if not isinstance(self.field, str) or self.field in ("image", "boxes", *HIDDEN_FIELDS):
            raise ValueError(f"field={self.field!r} cannot be declared. Pass the name of one field of targets.")

    def __deepcopy__(self, memo: object) -> "_Spec":
        return self  # Every sample is copied before the ops, and a spec never changes.


@dataclasses.dataclass(frozen=True, eq=False)
class MaskSpec(_Spec):
    """See `ops.DeclareMask`."""

    field: str = "mask"
    _: dataclasses.KW_ONLY
    ignore: int = 255
    mapping: Mapping[Any, int] | None = None
    others: int | None = None
    threshold: float | None = None
    resize: bool = False
    _table: ValueTable = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.flags(resize=self.resize)
        object.__setattr__(self, "ignore", checks.whole_number("ignore", self.ignore, least=-(2**31), most=2**31 - 1))
        object.__setattr__(self, "_table", ValueTable(self.field, self.mapping, self.others, self.threshold))

    def classes_of(self, value: object, *, exif_rotation: bool | None = None) -> np.ndarray:
        """From a file's bytes or the stored values. `exif_rotation` is None if it is not known."""
        if isinstance(value, ENCODED):
            return read_mask(bytes(value), self._table, self.ignore, exif_rotation)
        return self._table.classes_of(_numbers(self.field, value))

    def on_image(self, value: object, size: tuple[int, ...]) -> np.ndarray:
        """The mask, checked to have the image's (height, width), in a type that can hold `ignore`."""
        mask = self.classes_of(value) if isinstance(value, ENCODED) else _numbers(self.field, value)
        if mask.dtype.kind == "b":
            mask = mask.astype(np.uint8)
        if mask.dtype.kind in "iu" and not np.iinfo(mask.dtype).min <= self.ignore <= np.iinfo(mask.dtype).max:
            mask = mask.astype(np.int32 if mask.itemsize < 4 else np.int64)
        return fitted(self.field, mask, size, self.resize)


@dataclasses.dataclass(frozen=True, eq=False)
class KeypointSpec(_Spec):
    """See `ops.DeclareKeypoints`."""

    field: str = "keypoints"
    _: dataclasses.KW_ONLY
    flip_pairs: Sequence[Sequence[int]] | None = None
    per_box: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.per_box is not None:
            checks.flags(per_box=self.per_box)
        if self.flip_pairs is not None:
            object.__setattr__(self, "flip_pairs", _checked_pairs(self.flip_pairs))

    def points_of(self, value: object) -> np.ndarray:
        """float32 [..., points, 2 or 3]."""
        points = _numbers(self.field, value).astype(np.float32, copy=False)
        if points.shape == (0,):  # An empty list.
            points = points.reshape(0, 0, 3)
        if points.ndim < 2 or points.shape[-1] not in (2, 3):
            raise ValueError(
                f"{self.field!r} has shape {points.shape}. Give [points, 2] or [objects, points, 2] for x and y, "
                "or 3 columns with the visibility last."
            )
        if self.flip_pairs and points.size and (highest := max(map(max, self.flip_pairs))) >= points.shape[-2]:
            raise ValueError(
                f"flip_pairs has the point {highest}, and {self.field!r} has shape {points.shape}. Count from 0."
            )
        return points

    def placed(
        self, points: np.ndarray, xy: np.ndarray, *, mirrored: bool = False, within: tuple[int, ...] | None = None
    ) -> np.ndarray:
        """`points` at the new coordinates `xy`. Those outside `within`, a (height, width), are hidden."""
        result = points.copy()
        result[..., :2] = xy
        if points.shape[-1] == 3:
            hidden = ~points.any(axis=-1)  # As COCO writes a point that is not labelled.
            if within is not None:
                hidden |= ((result[..., :2] < 0) | (result[..., :2] >= within[::-1])).any(axis=-1)
            result[hidden] = 0
        if mirrored:
            self.check_can_flip()
            for pair in self.flip_pairs if self.flip_pairs and points.size else ():
                result[..., list(pair), :] = result[..., list(pair[::-1]), :]
        return result

    def check_can_flip(self) -> None:
        if self.flip_pairs is None:
            raise ValueError(
                f"a flip swaps left and right, and it is not known which of {self.field!r} are such pairs. Add "
                f"ops.DeclareKeypoints({self.field!r}, flip_pairs=[(1, 2), ...]) before it, or flip_pairs=[] for none."
            )


def specs_of(sample: Sample) -> list[MaskSpec | KeypointSpec]:
    """Without those whose field an op has dropped."""
    return [spec for spec in sample.get(SPECS, ()) if spec.field in sample]


def target_fields(sample: Sample) -> list[str]:
    """The fields that must move with the image."""
    return [field for field in ("boxes", "masks") if field in sample] + [spec.field for spec in specs_of(sample)]


def with_spec(sample: Sample, spec: MaskSpec | KeypointSpec, value: object) -> Sample:
    others = (other for other in sample.get(SPECS, ()) if other.field != spec.field)
    return {**sample, spec.field: value, SPECS: (*others, spec)}


def masks_of(sample: Sample, size: tuple[int, ...]) -> dict[MaskSpec, np.ndarray]:
    """The semantic masks of a sample whose image has this (height, width)."""
    return {spec: spec.on_image(sample[spec.field], size) for spec in specs_of(sample) if isinstance(spec, MaskSpec)}


def keypoints_of(sample: Sample) -> dict[KeypointSpec, np.ndarray]:
    return {spec: spec.points_of(sample[spec.field]) for spec in specs_of(sample) if isinstance(spec, KeypointSpec)}


def undeclared(sample: Sample) -> list[str]:
    """A warning for each field that looks like a mask or like keypoints, and that no op would move."""
    texts = []
    for field, value in sample.items():
        if field in _BUILT_IN or isinstance(value, _SCALARS):
            continue
        op = _declaring_op(str(field), value, getattr(sample.get("image"), "shape", ()))
        if op is not None and all(spec.field != field for spec in specs_of(sample)):
            texts.append(
                f"The field {field!r} looks like {'a mask' if op == 'DeclareMask' else 'keypoints'}, but is not "
                f"declared, so it stays as it is while the ops move the image. Put ops.{op}({field!r}) before them."
            )
    return texts


def _declaring_op(field: str, value: object, image_shape: tuple[int, ...]) -> str | None:
    shape = tuple(getattr(value, "shape", ()))
    is_list = isinstance(value, list | tuple)
    if _KEYPOINT_NAME.search(field) and (shape or is_list):
        return "DeclareKeypoints"
    rows = value[:1] if isinstance(value, list | tuple) else ()
    nested = any(isinstance(row, list | tuple | np.ndarray) for row in rows)
    if _MASK_NAME.search(field) and (len(shape) >= 2 or nested or isinstance(value, ENCODED)):
        return "DeclareMask"
    # Under any name, one value for each pixel. The size of an image that is still encoded could be any.
    plane = shape[1:] if shape[:1] == (1,) and len(shape) == 3 else shape[:2] if shape[2:] == (1,) else shape
    if len(plane) == 2 and (len(image_shape) < 2 or plane == tuple(image_shape[:2])):
        return "DeclareMask"
    return None


def _numbers(field: str, value: object) -> np.ndarray:
    try:
        array = np.asarray(as_numpy(value))
    except ValueError as error:
        raise ValueError(f"{field!r} cannot be made an array ({error}). Give its rows one length.") from error
    if not is_numeric(array):
        raise TypeError(f"{field!r} is a {type(value).__name__} that holds no numbers. Give an array.")
    return array


def _checked_pairs(pairs: Sequence[Sequence[int]]) -> tuple[tuple[int, ...], ...]:
    cure = "Pass the places of each left point and its right one, such as [(1, 2), (3, 4)]."
    try:
        checked = tuple(tuple(checks.whole_number("point", point, least=0) for point in pair) for pair in pairs)
    except (TypeError, ValueError) as error:
        raise ValueError(f"flip_pairs={pairs!r} is not a list of pairs of places. {cure}") from error
    points = [point for pair in checked for point in pair]
    if any(len(pair) != 2 for pair in checked) or len(set(points)) < len(points):
        raise ValueError(f"flip_pairs={pairs!r} is not a list of pairs that has each point at most once. {cure}")
    return checked
