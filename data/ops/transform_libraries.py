"""How each library's transforms are called. A library is imported only by the user's own code."""

import copy
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from restrike.data import checks
from restrike.data.held import comes_from, held_by
from restrike.data.ops.transform_targets import Targets
from restrike.data.types import Sample
from restrike.data.values import as_numpy, is_numeric, is_tensor, looks_channels_first

# The first of these in a torchvision or timm transform says what it expects.
_WANT_PIL = {"ToTensor", "PILToTensor", "ToImage", "MaybeToTensor", "MaybePILToTensor", "ToNumpy"}
_WANT_FLOATS = {"Normalize", "LinearTransformation"}
_WANT_TENSOR = {"ToPILImage", "RandomErasing", "ConvertImageDtype", "ToDtype", "GaussianNoise", *_WANT_FLOATS}
_MOVE_NOTHING = {
    *("ColorJitter", "GaussianBlur", "Grayscale", "RandomGrayscale", "RandomInvert", "RandomPosterize"),
    *("RandomSolarize", "RandomAdjustSharpness", "RandomAutocontrast", "RandomEqualize"),
    *(_WANT_PIL | _WANT_TENSOR) - {"LinearTransformation"},
}
_KORNIA_WITH_TARGETS = ("kornia.augmentation", "kornia.color", "kornia.enhance", "kornia.filters")
_NAMES_OF_SAMPLES = ("sample", "example", "record", "row")


class Function:
    """Anything that takes one image: a function, or a transform of torchvision v1 or timm."""

    def __init__(self, transform: Any, takes: str | None) -> None:
        self.transform, self.is_plain_function = transform, False
        steps = list(_steps(transform))
        names = [type(step).__name__ if comes_from(step, "torchvision", "timm") else "" for step in steps]
        first = next((name for name in names if name in _WANT_PIL | _WANT_TENSOR), None)
        self.moves_pixels = not set(names) <= _MOVE_NOTHING
        self._scales = takes is None and first in _WANT_FLOATS
        self._chosen = takes is None
        self.takes = takes or ("pil" if first in _WANT_PIL else "tensor" if first else self._default_form())

    def run(self, image: np.ndarray, targets: Targets | None, sample: Sample) -> tuple[list[np.ndarray], Sample]:
        """The images, with their channels last, and any other new fields. `targets` is updated."""
        if targets is not None:
            raise ValueError(
                f"it takes only the image, and would leave {targets.names} behind. Use torchvision.transforms.v2, "
                "albumentations or kornia. If it moves no pixel, pass keep_targets=True."
            )
        return self._images(self.transform(self._given(image))), {}

    def _default_form(self) -> str:
        held = [value for _, value in held_by(self.transform)]
        if any(comes_from(value, "torchvision.transforms", "timm.data") for value in held):
            return "pil"  # v2 would pass an array through untouched.
        return "tensor" if comes_from(self.transform, "torch.nn") else "array"

    def _given(self, image: np.ndarray) -> Any:
        if self.takes == "array":
            return image
        if image.ndim not in (2, 3):
            raise ValueError(f"the image has shape {image.shape}. Give one image, or pass takes='array'.")
        planes = np.atleast_3d(image)
        fits_pil = image.dtype == np.uint8 and planes.shape[2] in (1, 3, 4)
        if self.takes == "pil" and (fits_pil or not self._chosen):
            from PIL import Image

            return Image.fromarray(planes[..., 0] if planes.shape[2] == 1 else planes)
        if type(next(_steps(self.transform), None)).__name__ == "ToTensor":
            return planes  # It takes arrays too, and no tensors.
        import torch

        tensor = torch.from_numpy(planes).permute(2, 0, 1)
        return tensor / 255 if self._scales and image.dtype == np.uint8 else tensor

    def _images(self, returned: object) -> list[np.ndarray]:
        if isinstance(returned, Mapping) and "image" in returned:  # As albumentations returns it.
            returned = returned["image"]
        images = []
        for one in returned if isinstance(returned, list | tuple) and returned else [returned]:
            image = as_numpy(one)
            if not is_numeric(image):
                raise TypeError(
                    f"it returned {type(one).__name__}, not an image. For a function of the sample, pass "
                    "takes='sample'."
                )
            image = np.asarray(image)
            if self.takes != "array" and is_tensor(one) and image.ndim == 4:  # Crops that it has stacked.
                images += list(image.transpose(0, 2, 3, 1))
            else:
                images.append(image.transpose(1, 2, 0) if self._has_channels_first(one, image) else image)
        return images

    def _has_channels_first(self, returned: object, image: np.ndarray) -> bool:
        if self.takes == "array":
            return not self.is_plain_function and is_tensor(returned) and image.ndim == 3
        return image.ndim == 3 and (is_tensor(returned) or looks_channels_first(image.shape))


class TorchvisionV2(Function):
    def run(self, image: np.ndarray, targets: Targets | None, sample: Sample) -> tuple[list[np.ndarray], Sample]:
        import torch
        from torchvision import tv_tensors

        if self.takes == "array":
            raise ValueError("torchvision passes an array through untouched. Pass takes='pil' or takes='tensor'.")
        given = self._given(image)
        if targets is None:
            return self._images(self.transform(given)), {}
        size = image.shape[:2]
        target = {field: tv_tensors.Mask(_signed(mask)) for field, mask in targets.masks.items()}
        if targets.instances is not None:
            target["masks"] = tv_tensors.Mask(_signed(targets.instances))
        if targets.corners is not None:
            target["boxes"] = tv_tensors.BoundingBoxes(targets.corners, format="XYXY", canvas_size=size)
            target["labels"] = torch.from_numpy(targets.kept.copy())  # They tell which objects were dropped.
        if targets.points is not None:
            if not hasattr(tv_tensors, "KeyPoints"):
                raise ValueError("this torchvision cannot move keypoints. Install 0.23 or later.")
            target["keypoints "] = tv_tensors.KeyPoints(targets.points, canvas_size=size)
        given = tv_tensors.Image(given) if is_tensor(given) else given
        for step in [self.transform] if targets.points is None else _composed_steps(self.transform):
            given, target = step(given, target)
            if hasattr(points := target.get("keypoints "), "canvas_size"):
                targets.lose_outside(points, points.canvas_size)
        targets.masks = {field: target[field] for field in targets.masks}
        targets.instances, targets.points = target.get("masks"), target.get("keypoints ")
        if targets.corners is not None:
            targets.corners, targets.kept = self._corners(target["boxes"], given), target["labels"]
        return self._images(given), {}

    def _default_form(self) -> str:
        # Steps that are the user's own were most likely written for the PIL images of a data set.
        return "tensor" if all(comes_from(step, "torchvision") for step in _steps(self.transform)) else "pil"

    def _corners(self, boxes: Any, image: object) -> object:
        from torchvision.transforms.v2 import functional

        if hasattr(boxes, "format"):
            return functional.convert_bounding_box_format(boxes, new_format="XYXY")
        formats = [step.format for step in _steps(self.transform) if type(step).__name__ == "ConvertBoundingBoxFormat"]
        if any(getattr(one, "name", one).upper() != "XYXY" for one in formats):
            raise ValueError("it hides its boxes' format. Leave out ToPureTensor or ConvertBoundingBoxFormat.")
        return boxes


class Albumentations(Function):
    def __init__(self, transform: Any, takes: str | None) -> None:
        super().__init__(transform, "array")
        self._composed: dict[tuple[object, ...], Any] = {}

    def run(self, image: np.ndarray, targets: Targets | None, sample: Sample) -> tuple[list[np.ndarray], Sample]:
        others = getattr(self.transform, "additional_targets", {})
        names = [name for name in others if name in sample and name not in (targets.names if targets else ())]
        data = {"image": np.ascontiguousarray(image), **{name: np.array(sample[name]) for name in names}}
        data = self.transform(**data) if targets is None else self._with_targets(data, targets)
        return self._images(data), {name: as_numpy(data[name]) for name in names}

    def _with_targets(self, data: Sample, targets: Targets) -> Sample:
        # Some transforms look at the one that is named "mask".
        keys = {field: f"mask {number}" if number else "mask" for number, field in enumerate(targets.masks)}
        for field, mask in targets.masks.items():
            planes = _signed(mask).reshape(-1, *mask.shape[-2:])
            data[keys[field]] = planes[0] if len(planes) == 1 else np.ascontiguousarray(planes.transpose(1, 2, 0))
        if targets.instances is not None and len(targets.instances):
            data["masks"] = _signed(targets.instances).reshape(-1, *targets.instances.shape[-2:])
        if targets.corners is not None:
            data["bboxes"] = np.column_stack([targets.corners, targets.kept]).astype(np.float32)
        if targets.points is not None:
            data["keypoints"] = np.column_stack([targets.points, np.arange(len(targets.points), dtype=np.float32)])
            data["mask ones"] = np.ones(data["image"].shape[:2], np.uint8)
        other_masks = (key for key in data if key.startswith("mask "))
        data = self._compose("bboxes" in data, "keypoints" in data, *other_masks)(**data)
        for field, key in keys.items():
            mask = as_numpy(data[key])
            is_last = mask.ndim == 3 and mask.shape[:2] == self._images(data)[0].shape[:2]
            targets.masks[field] = mask.transpose(2, 0, 1) if is_last else mask
        targets.instances = data.get("masks", targets.instances)
        if targets.points is not None:
            self._take_points(np.asarray(data["keypoints"]).reshape(-1, 3), data["mask ones"], targets)
        if targets.corners is not None:
            boxes = np.asarray(data["bboxes"]).reshape(-1, 5) if len(data["bboxes"]) else np.empty((0, 5))
            targets.corners, targets.kept = boxes[:, :4], boxes[:, 4]
        return data

    def _take_points(self, moved: np.ndarray, ones: object, targets: Targets) -> None:
        """The last column is each point's place. Distortions drop points, and reflected padding repeats them."""
        places = moved[:, 2].round().astype(np.int64)
        if len(set(places.tolist())) < len(places):
            raise ValueError("it repeated keypoints, whose places say which is which. So pad with a constant.")
        targets.points = np.full_like(targets.points, np.nan)
        targets.points[places] = moved[:, :2]
        targets.lose_padded(ones)

    def _compose(self, boxes: bool, points: bool, *masks: str) -> Any:
        """The transform inside a `Compose` that knows these targets. It keeps the user's rules for dropping boxes."""
        import albumentations

        if (key := (boxes, points, masks)) not in self._composed:
            own = getattr(self.transform, "processors", {}).get("bboxes")
            rules = albumentations.BboxParams("pascal_voc") if own is None else copy.copy(own.params)
            rules.format, rules.label_fields = "pascal_voc", None
            self._composed[key] = albumentations.Compose(
                [_with_own_composes(self.transform)],
                rules if boxes else None,
                albumentations.KeypointParams("xy", remove_invisible=False) if points else None,
                {**getattr(self.transform, "additional_targets", {}), **dict.fromkeys(masks, "mask")},
            )
        self._composed[key].set_random_state(self.transform.random_generator, self.transform.py_random)
        return self._composed[key]


class Kornia(Function):
    def __init__(self, transform: Any, takes: str | None) -> None:
        super().__init__(transform, "tensor")
        self._scales, self._sequence = True, None

    def run(self, image: np.ndarray, targets: Targets | None, sample: Sample) -> tuple[list[np.ndarray], Sample]:
        batch = self._given(image)[None]
        if targets is not None:
            return self._images(self._with_targets(batch, targets)), {}
        keys = {"data_keys": ["input"]} if hasattr(self.transform, "data_keys") else {}
        return self._images(self.transform(batch, **keys)), {}

    def _with_targets(self, batch: Any, targets: Targets) -> object:
        import torch
        from kornia.augmentation import AugmentationSequential

        if self._sequence is None:
            if others := [step for step in _steps(self.transform) if not comes_from(step, *_KORNIA_WITH_TARGETS)]:
                raise ValueError(
                    f"{type(others[0]).__name__} takes only the image, and would leave {targets.names} behind. "
                    "Use kornia.augmentation. If it moves no pixel, pass keep_targets=True."
                )
            steps = list(self.transform) if type(self.transform) is torch.nn.Sequential else [self.transform]
            whole = isinstance(self.transform, AugmentationSequential)
            self._sequence = self.transform if whole else AugmentationSequential(*steps)
        masks, size = dict(targets.masks), batch.shape[-2:]
        if targets.instances is not None and len(targets.instances):
            masks["masks"] = targets.instances
        points = [] if targets.points is None else [targets.points]
        if targets.corners is not None:
            # As points, because kornia's boxes end at their last pixel, and ours after it.
            points.append(targets.corners[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 2) - 0.5)
        if sum(map(len, points)):
            masks["mask ones"] = np.ones(size, np.uint8)  # It shows what a crop cut off, even after padding.
        given = [torch.from_numpy(mask.astype(np.float32)).reshape(1, -1, *size) for mask in masks.values()]
        keys = ["input", *["mask"] * len(given)]
        if sum(map(len, points)):
            given.append(torch.from_numpy(np.concatenate(points))[None])
            keys.append("keypoints")
        returned = self._sequence(batch, *given, data_keys=keys)
        image, *moved = returned if given else [returned]
        for field, mask in zip(masks, moved, strict=False):
            masks[field] = mask.reshape(-1, *mask.shape[-2:])
        targets.instances, targets.masks = masks.pop("masks", targets.instances), masks
        if keys[-1] == "keypoints":
            ones = as_numpy(masks.pop("mask ones"))[0]
            count = 0 if targets.points is None else len(targets.points)
            xy, corners = np.split(as_numpy(moved[-1]).reshape(-1, 2), [count])
            if count:
                targets.points = xy
                targets.lose_padded(ones)
            if targets.corners is not None:
                corners = corners.reshape(-1, 4, 2) + 0.5
                targets.corners = _without_padding(np.hstack([corners.min(axis=1), corners.max(axis=1)]), ones == 1)
        return image


def library_for(transform: Any, takes: str | None) -> Function:
    if takes != "sample":
        if comes_from(transform, "albumentations"):
            return Albumentations(transform, takes)
        if comes_from(transform, "torchvision.transforms.v2") and not inspect.isfunction(transform):
            return TorchvisionV2(transform, takes)
        if any(comes_from(step, "kornia") for step in (transform, next(_steps(transform), None))):
            return Kornia(transform, takes)
    is_plain = not comes_from(transform, "torchvision", "timm")
    if takes is None and is_plain and _takes_sample(transform):
        takes = "sample"
    library = Function(transform, takes)
    library.is_plain_function = is_plain
    return library


def _takes_sample(function: Any) -> bool:
    first = next(iter(checks.parameters(function)), None)
    if first is None or first.name in ("image", "img"):
        return False
    return first.name in _NAMES_OF_SAMPLES or checks.takes_rng(function)


def _steps(transform: Any) -> Iterator[Any]:
    """The transforms inside a `Compose`, a `Sequential` and the like, at any depth."""
    inner = transform if comes_from(transform, "torch.nn.modules.container") else getattr(transform, "transforms", None)
    if not hasattr(inner, "__iter__"):
        yield transform
        return
    for step in inner:  # type: ignore[union-attr]
        yield from _steps(step)


def _without_padding(corners: np.ndarray, real: np.ndarray) -> np.ndarray:
    """Clips each box, in place, to the `real` pixels in it. kornia does not clip between its steps."""
    for box in corners:
        left, top = np.floor(box[:2].clip(0)).astype(int)
        right, bottom = np.ceil(box[2:].clip(0)).astype(int)
        window = real[top:bottom, left:right]
        if not window.any():
            box[:] = 0
            continue
        columns, rows = left + np.flatnonzero(window.any(axis=0)), top + np.flatnonzero(window.any(axis=1))
        box[:] = box.clip((columns[0], rows[0]) * 2, (columns[-1] + 1, rows[-1] + 1) * 2)
    return corners


def _composed_steps(transform: Any) -> list[Any]:
    """The steps of a torchvision `Compose`, which does nothing but call them in turn."""
    from torchvision.transforms.v2 import Compose

    if type(transform) is not Compose:
        return [transform]
    return [inner for step in transform.transforms for inner in _composed_steps(step)]


def _with_own_composes(transform: Any) -> Any:
    """An albumentations `Compose` changes those inside it. The transforms themselves stay the user's."""
    if not hasattr(transform, "transforms"):
        return transform
    own = copy.copy(transform)
    own.transforms = [_with_own_composes(step) for step in transform.transforms]
    return own


def _signed(mask: np.ndarray) -> np.ndarray:
    """In a type that both torch and OpenCV can move."""
    if mask.dtype.kind == "b":
        return mask.astype(np.uint8)
    return mask.astype(np.int32) if mask.dtype.kind in "iu" and mask.dtype != np.uint8 else mask
