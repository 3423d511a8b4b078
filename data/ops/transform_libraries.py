"""How each library's transforms are called. A library is imported only by the user's own code."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from restrike.data import checks
from restrike.data.held import comes_from, held_by
from restrike.data.ops.transform_padding import LONE_PROBE, PROBES, Padding
from restrike.data.ops.transform_steps import held_steps, steps_of, watching
from restrike.data.ops.transform_targets import Targets, signed
from restrike.data.types import Sample
from restrike.data.values import as_numpy, is_numeric, is_tensor, looks_channels_first

if TYPE_CHECKING:
    import albumentations
    import torch
    from kornia.augmentation import AugmentationSequential
    from kornia.geometry.keypoints import Keypoints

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

    def __init__(self, transform: Callable[..., Any], takes: str | None) -> None:
        self.transform, self.is_plain_function = transform, False
        steps = list(steps_of(transform))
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

    def _given(self, image: np.ndarray) -> object:
        if self.takes == "array":
            return image
        if image.ndim not in (2, 3):
            raise ValueError(f"the image has shape {image.shape}. Give one image, or pass takes='array'.")
        planes = np.atleast_3d(image)
        fits_pil = image.dtype == np.uint8 and planes.shape[2] in (1, 3, 4)
        if self.takes == "pil" and (fits_pil or not self._chosen):
            from PIL import Image

            return Image.fromarray(planes[..., 0] if planes.shape[2] == 1 else planes)
        if type(next(steps_of(self.transform), None)).__name__ == "ToTensor":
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
        target = {field: tv_tensors.Mask(signed(mask)) for field, mask in targets.masks.items()}
        if targets.instances is not None:
            target["masks"] = tv_tensors.Mask(signed(targets.instances))
        if targets.corners is not None:
            target["boxes"] = tv_tensors.BoundingBoxes(targets.corners, format="XYXY", canvas_size=size)
            target["labels"] = torch.from_numpy(targets.kept.copy())  # They tell which objects were dropped.
        if targets.points is not None:
            if not hasattr(tv_tensors, "KeyPoints"):
                raise ValueError("this torchvision cannot move keypoints. Install 0.23 or later.")
            target["keypoints "] = tv_tensors.KeyPoints(targets.points, canvas_size=size)
        given = tv_tensors.Image(given) if is_tensor(given) else given
        with contextlib.ExitStack() as hooks:
            for inner in {id(one): one for one in (*steps_of(self.transform), *self._held)}.values():
                if isinstance(inner, torch.nn.Module) and comes_from(inner, "torchvision.transforms.v2"):
                    self._watch(inner, targets, hooks)
            for step in [self.transform] if targets.points is None else _composed_steps(self.transform):
                given, target = step(given, target)
                _lose_outside(target, targets)
        targets.masks = {field: _array(target[field]) for field in targets.masks}
        targets.instances = _array(target["masks"]) if "masks" in target else None
        targets.points = _array(target["keypoints "]) if "keypoints " in target else None
        if targets.corners is not None:
            targets.corners, targets.kept = _array(self._corners(target["boxes"])), _array(target["labels"])
        return self._images(given), {}

    @cached_property
    def _held(self) -> list[object]:
        return held_steps(self.transform, "torchvision.transforms.v2")

    def __getstate__(self) -> dict[str, object]:
        # Another process has its own copies of a module's globals.
        return {name: value for name, value in vars(self).items() if name != "_held"}

    def _watch(self, step: "torch.nn.Module", targets: Targets, hooks: contextlib.ExitStack) -> None:
        """The probes go through one step at a time, since the user's code between the steps would not move them."""
        import torch
        from torchvision import tv_tensors
        from torchvision.transforms import v2

        fields = [*targets.masks, *(["masks"] if targets.instances is not None else [])]
        fill = getattr(step, "fill", None)
        is_chosen = isinstance(fill, dict) and tv_tensors.Mask in fill
        fill = fill.get(tv_tensors.Mask, fill.get("others")) if isinstance(fill, dict) else fill
        fills = np.ravel(0 if fill is None else fill).tolist()
        is_users = not type(step).__module__.startswith("torchvision.")
        values = PROBES if is_users or 1 in fills else LONE_PROBE

        def add_probes(_: object, inputs: tuple[object, ...]) -> tuple[object, ...]:
            if len(inputs) != 2 or not isinstance(target := inputs[1], dict) or fields[0] not in target:
                return inputs
            probes = targets.probes(target[fields[0]].shape[-2:], values)
            return inputs[0], {**target, **{name: tv_tensors.Mask(probe) for name, probe in probes.items()}}

        def pad(_: object, inputs: object, outputs: object) -> None:
            if not isinstance(outputs, tuple) or not isinstance(target := outputs[-1], dict) or values.keys() - target:
                return
            padding = Padding({name: target.pop(name) for name in values}, fills if is_chosen else ())
            if padding.added.any() and not (is_users and padding.added.all()):  # Then it has merged the classes.
                for field in target.keys() & fields:
                    padded = targets.padded(field, _array(target[field]), padding)
                    target[field] = torch.from_numpy(padded).as_subclass(type(target[field]))

        if targets.points is not None:
            hooks.enter_context(step.register_forward_hook(lambda _, inputs, outputs: _lose_outside(outputs, targets)))
        if is_chosen and targets.instances is None:
            return
        may_pad = is_users or hasattr(step, "fill") or isinstance(step, v2.CenterCrop)
        if fields and may_pad and comes_from(type(step).forward, "torchvision") and not hasattr(step, "transforms"):
            hooks.enter_context(step.register_forward_pre_hook(add_probes))
            hooks.enter_context(step.register_forward_hook(pad))

    def _default_form(self) -> str:
        # Steps that are the user's own were most likely written for the PIL images of a data set.
        return "tensor" if all(comes_from(step, "torchvision") for step in steps_of(self.transform)) else "pil"

    def _corners(self, boxes: object) -> object:
        from torchvision.transforms.v2 import functional

        if hasattr(boxes, "format"):
            return functional.convert_bounding_box_format(boxes, new_format="XYXY")
        steps = steps_of(self.transform)
        formats = [vars(step)["format"] for step in steps if type(step).__name__ == "ConvertBoundingBoxFormat"]
        if any(getattr(one, "name", one).upper() != "XYXY" for one in formats):
            raise ValueError("it hides its boxes' format. Leave out ToPureTensor or ConvertBoundingBoxFormat.")
        return boxes


class Albumentations(Function):
    transform: "albumentations.Compose"

    def __init__(self, transform: Callable[..., object], takes: str | None) -> None:
        super().__init__(transform, "array")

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
            planes = signed(mask).reshape(-1, *mask.shape[-2:])
            data[keys[field]] = planes[0] if len(planes) == 1 else np.ascontiguousarray(planes.transpose(1, 2, 0))
        if targets.instances is not None and len(targets.instances):
            data["masks"] = signed(targets.instances).reshape(-1, *targets.instances.shape[-2:])
        if targets.corners is not None:
            data["bboxes"] = np.column_stack([targets.corners, targets.kept]).astype(np.float32)
        if targets.points is not None:
            data["keypoints"] = np.column_stack([targets.points, np.arange(len(targets.points), dtype=np.float32)])
        if targets.masks or "masks" in data or "keypoints" in data:
            data.update(targets.probes(data["image"].shape[:2]))
        other_masks = (key for key in data if key.startswith("mask "))
        composed = self._compose("bboxes" in data, "keypoints" in data, *other_masks)

        def lose_outside(points: np.ndarray, given: object, shape: Mapping[str, int]) -> None:
            if len(points):
                targets.lose_outside(
                    points[:, :2], (shape["height"], shape["width"]), points[:, -1].round().astype(int)
                )

        with contextlib.ExitStack() as watches:
            if "keypoints" in data:  # Each container filters them after each of its steps.
                watches.enter_context(watching(composed.processors["keypoints"], "filter", lose_outside))
            data = composed(**data)
        for field, key in keys.items():
            mask = _array(data[key])
            is_last = mask.ndim == 3 and mask.shape[:2] == self._images(data)[0].shape[:2]
            targets.masks[field] = mask.transpose(2, 0, 1) if is_last else mask
        if "masks" in data:
            targets.instances = _array(data["masks"])
        if targets.points is not None:
            targets.points = _by_place(np.asarray(data["keypoints"]).reshape(-1, 3), targets.points)
        if PROBES.keys() <= data.keys():
            self._pad(data, targets)
        if targets.corners is not None:
            boxes = np.asarray(data["bboxes"]).reshape(-1, 5) if len(data["bboxes"]) else np.empty((0, 5))
            targets.corners, targets.kept = boxes[:, :4], boxes[:, 4]
        return data

    def _pad(self, data: Sample, targets: Targets) -> None:
        """A `fill_mask` of 0 is the default of the steps that pad. Those that erase mean it."""
        steps, chosen, has_default = list(steps_of(self.transform)), set(), False
        for step in steps:
            if (fill := getattr(step, "fill_mask", getattr(step, "mask_drop_value", None))) is None:
                continue
            if np.any(fill) or comes_from(step, "albumentations.augmentations.dropout"):
                chosen.update(np.ravel(fill).tolist())
            else:
                has_default |= getattr(step, "pad_if_needed", True)
        padding = Padding(data, chosen - {0}, -1) if has_default and 0 in chosen else Padding(data, chosen)
        is_stock = (
            type(one).__module__.startswith("albumentations.") and type(one).__name__ != "Lambda" for one in steps
        )
        if not padding.added.all() or all(is_stock):
            targets.pad(padding)
        elif has_default:  # The user's step has merged the classes, and so the probes.
            targets.warnings.add(
                "A step of yours changes the masks' values, so the pixels that albumentations pads cannot be found, "
                "and they keep its fill of 0. Pass fill_mask= to each step that pads."
            )

    def _compose(self, boxes: bool, points: bool, *masks: str) -> "albumentations.Compose":
        """The transform inside a `Compose` that knows these targets. It keeps the user's rules for dropping boxes."""
        import albumentations

        generators = self.transform.random_generator, self.transform.py_random  # A new `Compose` replaces them.
        own = getattr(self.transform, "processors", {}).get("bboxes")
        rules = albumentations.BboxParams("pascal_voc") if own is None else copy.copy(own.params)
        rules.format, rules.label_fields = "pascal_voc", None
        composed = albumentations.Compose(
            [_with_own_composes(self.transform)],
            rules if boxes else None,
            albumentations.KeypointParams("xy", remove_invisible=False) if points else None,
            {**getattr(self.transform, "additional_targets", {}), **dict.fromkeys(masks, "mask")},
            seed=self.transform.seed,  # It is handed on to the transform, whose `Seeder` goes by it.
        )
        composed.set_random_state(*generators)
        return composed


class Kornia(Function):
    def __init__(self, transform: Callable[..., object], takes: str | None) -> None:
        super().__init__(transform, "tensor")
        self._scales = True
        self._sequence: AugmentationSequential | None = None

    def run(self, image: np.ndarray, targets: Targets | None, sample: Sample) -> tuple[list[np.ndarray], Sample]:
        import torch

        batch = torch.as_tensor(self._given(image))[None]
        if targets is not None:
            return self._images(self._with_targets(batch, targets)), {}
        keys = {"data_keys": ["input"]} if hasattr(self.transform, "data_keys") else {}
        return self._images(self.transform(batch, **keys)), {}

    def _with_targets(self, batch: "torch.Tensor", targets: Targets) -> object:
        import torch
        from kornia.augmentation import AugmentationSequential, GeometricAugmentationBase2D
        from kornia.constants import DataKey

        if self._sequence is None:
            if others := [step for step in steps_of(self.transform) if not comes_from(step, *_KORNIA_WITH_TARGETS)]:
                raise ValueError(
                    f"{type(others[0]).__name__} takes only the image, and would leave {targets.names} behind. "
                    "Use kornia.augmentation. If it moves no pixel, pass keep_targets=True."
                )
            steps = list(self.transform) if type(self.transform) is torch.nn.Sequential else [self.transform]
            own = self.transform
            self._sequence = own if isinstance(own, AugmentationSequential) else AugmentationSequential(*steps)
        sequence = self._sequence
        masks, size = dict(targets.masks), batch.shape[-2:]
        if targets.instances is not None and len(targets.instances):
            masks["masks"] = targets.instances
        points = [] if targets.points is None else [targets.points]
        if targets.corners is not None:
            # As points, because kornia's boxes end at their last pixel, and ours after it.
            points.append(targets.corners[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 2) - 0.5)
        masks["mask probes"] = np.stack([*targets.probes(size).values()])
        given = [torch.from_numpy(mask.astype(np.float32)).reshape(1, -1, *size) for mask in masks.values()]
        keys = ["input", *["mask"] * len(given)]
        if sum(map(len, points)):
            given.append(torch.from_numpy(np.concatenate(points))[None])
            keys.append("keypoints")
        with contextlib.ExitStack() as watches:
            for step in sequence.modules() if targets.points is not None else ():
                if isinstance(step, GeometricAugmentationBase2D):
                    self._watch(step, targets, watches)
            image, *moved = sequence(batch, *given, data_keys=keys)
        for field, mask in zip(masks, moved, strict=False):
            masks[field] = _array(mask).reshape(-1, *mask.shape[-2:])
        # A step's own fill is a shade of the image, from 0 to 1. Only these are for masks.
        for_masks = sequence.extra_args.get(DataKey.MASK, {})
        chosen = [float(for_masks[name]) for name in ("fill", "fill_value", "pad_value") if name in for_masks]
        padding = Padding(dict(zip(PROBES, masks.pop("mask probes"), strict=True)), chosen, 1)
        targets.instances, targets.masks = masks.pop("masks", targets.instances), masks
        if keys[-1] == "keypoints":
            count = 0 if targets.points is None else len(targets.points)
            xy, corners = np.split(_array(moved[-1]).reshape(-1, 2), [count])
            if count:
                targets.points = xy
            if targets.corners is not None:
                corners = corners.reshape(-1, 4, 2) + 0.5
                targets.corners = _without_padding(
                    np.hstack([corners.min(axis=1), corners.max(axis=1)]), ~padding.added
                )
        targets.pad(padding)
        return image

    def _watch(self, step: "torch.nn.Module", targets: Targets, watches: contextlib.ExitStack) -> None:
        """A step moves the image first, and the keypoints by another method."""
        sizes: list[tuple[int, ...]] = []

        def lose_outside(points: "Keypoints", *arguments: object) -> None:
            if sizes:
                targets.lose_outside(_array(points.data).reshape(-1, 2)[: len(targets.lost)], sizes.pop(0))

        watches.enter_context(step.register_forward_hook(lambda _, inputs, image: sizes.append(image.shape[-2:])))
        watches.enter_context(watching(step, "transform_keypoints", lose_outside))


def library_for(transform: Callable[..., object], takes: str | None) -> Function:
    if takes != "sample":
        if comes_from(transform, "albumentations"):
            return Albumentations(transform, takes)
        if comes_from(transform, "torchvision.transforms.v2") and not inspect.isfunction(transform):
            return TorchvisionV2(transform, takes)
        if any(comes_from(step, "kornia") for step in (transform, next(steps_of(transform), None))):
            return Kornia(transform, takes)
    is_plain = not comes_from(transform, "torchvision", "timm")
    if takes is None and is_plain and _takes_sample(transform):
        takes = "sample"
    library = Function(transform, takes)
    library.is_plain_function = is_plain
    return library


def _takes_sample(function: object) -> bool:
    first = next(iter(checks.parameters(function)), None)
    if first is None or first.name in ("image", "img"):
        return False
    return first.name in _NAMES_OF_SAMPLES or checks.takes_rng(function)


def _by_place(moved: np.ndarray, like: np.ndarray) -> np.ndarray:
    """The last column is each point's place. Distortions drop points, and reflected padding repeats them."""
    places = moved[:, 2].round().astype(np.int64)
    if len(set(places.tolist())) < len(places):
        raise ValueError("it repeated keypoints, whose places say which is which. So pad with a constant.")
    points = np.full_like(like, np.nan)
    points[places] = moved[:, :2]
    return points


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


def _lose_outside(outputs: object, targets: Targets) -> None:
    """For what a step of torchvision returned, however a container of the user's had arranged it."""
    if isinstance(outputs, dict | list | tuple):
        for one in outputs.values() if isinstance(outputs, dict) else outputs:
            _lose_outside(one, targets)
    elif targets.points is not None and type(outputs).__name__ == "KeyPoints":
        targets.lose_outside(_array(outputs), vars(outputs)["canvas_size"])


def _composed_steps(transform: Callable[..., Any]) -> list[Callable[..., Any]]:
    """The steps of a torchvision `Compose`, which does nothing but call them in turn."""
    from torchvision.transforms.v2 import Compose

    steps = getattr(transform, "transforms", ()) if type(transform) is Compose else ()
    return [inner for step in steps for inner in _composed_steps(step)] or [transform]


def _with_own_composes(transform: object) -> object:
    """An albumentations `Compose` changes those inside it. The transforms themselves stay the user's."""
    if not hasattr(transform, "transforms"):
        return transform
    own = copy.copy(transform)
    own.transforms = [_with_own_composes(step) for step in transform.transforms]
    return own


def _array(value: object) -> np.ndarray:
    return np.asarray(as_numpy(value))
