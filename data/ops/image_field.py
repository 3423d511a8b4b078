"""How an op takes the image out of a sample, and puts a moved one back with its targets."""

import warnings
from collections.abc import Callable
from typing import ClassVar

import numpy as np

from restrike.data import checks
from restrike.data.boxes import BOX_FORMATS, from_corners, object_fields, to_corners
from restrike.data.deferred import Deferred, DeferringOp
from restrike.data.images.view import ImageView
from restrike.data.targets import ENCODED, SPECS, MaskSpec, keypoints_of, masks_of, specs_of
from restrike.data.types import Sample
from restrike.data.values import as_numpy

Move = Callable[[np.ndarray], np.ndarray]

_MAX_CHANNELS = 4


class GeometricOp(DeferringOp):
    """An op that moves the image, and with it the boxes, masks and keypoints."""

    moves_targets: ClassVar[bool] = True


def image_of(sample: Sample) -> object:
    if "image" not in sample:
        raise ValueError(f"the sample has no field 'image', only {list(sample)}. Give the image that name.")
    return as_numpy(sample["image"])


def view_of(sample: Sample) -> ImageView:
    """The decoded image, as [height, width] or [height, width, channels]."""
    image = image_of(sample)
    if isinstance(image, ImageView):
        return image
    if isinstance(image, bytes | bytearray | memoryview):
        raise TypeError("'image' is still encoded. Put ops.Decode() before this op.")
    if not isinstance(image, np.ndarray | Deferred):
        raise TypeError(f"'image' is a {type(image).__name__}. Give an array of pixels.")
    if len(image.shape) not in (2, 3) or 0 in image.shape:
        raise ValueError(f"'image' has shape {image.shape}. Give [height, width] or [height, width, channels].")
    if len(image.shape) == 3 and image.shape[0] <= _MAX_CHANNELS < image.shape[2]:
        raise ValueError(
            f"'image' has shape {image.shape}, which looks like [channels, height, width]. Put the channels last, "
            "and use ops.Normalize after every other image op."
        )
    return ImageView.of(image.array() if isinstance(image, Deferred) else image)


def decoded_masks(sample: Sample, image: ImageView, exif_rotation: bool) -> Sample:
    """The declared masks of a sample whose `image` has just been decoded."""
    masks = {}
    for spec in specs_of(sample):
        if isinstance(spec, MaskSpec):
            if isinstance(mask := sample[spec.field], ENCODED):
                mask = spec.classes_of(mask, exif_rotation=exif_rotation)
            masks[spec.field] = spec.on_image(mask, image.shape[:2])
    if masks and image.turned_in_place:  # Any other turn of only the image shows as a difference in size.
        warnings.warn(
            "An image with a mask is turned by its EXIF data, and the mask is taken to fit the turned image. If the "
            "masks were drawn on the pixels as they are stored, use ops.Decode(exif_rotation=False).",
            stacklevel=2,
        )
    return masks


def moved(
    sample: Sample,
    image: ImageView,
    move_corners: Move,
    move_points: Move,
    move_masks: Callable[[np.ndarray, int], np.ndarray],
    *,
    cropped: bool = False,
    mirrored: bool = False,
) -> Sample:
    """The sample with a new image. `move_masks` also gets the value for new pixels.

    `cropped` drops each object whose box has no area left, and hides the keypoints that are outside.
    """
    result = {**sample, "image": image}
    if "masks" in sample:
        masks, size = np.asarray(as_numpy(sample["masks"])), view_of(sample).shape[:2]
        if masks.shape[-2:] != size:
            raise ValueError(
                f"'masks' has shape {masks.shape}, and the image's height and width are {size}. "
                "An op that moves the image must move its masks too."
            )
        result["masks"] = move_masks(masks, 0)
    if SPECS in sample:
        for mask_spec, mask in masks_of(sample, view_of(sample).shape[:2]).items():
            result[mask_spec.field] = move_masks(mask, mask_spec.ignore)
        for spec, points in keypoints_of(sample).items():
            within = image.shape[:2] if cropped else None
            result[spec.field] = spec.placed(points, move_points(points[..., :2]), mirrored=mirrored, within=within)
    if "boxes" in sample:
        if "box_format" not in sample:
            raise ValueError(
                "the sample has 'boxes' and does not say how to read them. "
                f"Give it a field 'box_format' that is one of {', '.join(map(repr, BOX_FORMATS))}."
            )
        checks.one_of("box_format", sample["box_format"], BOX_FORMATS)
        objects = object_fields(result)
        corners = move_corners(to_corners(objects["boxes"], sample["box_format"], *view_of(sample).shape[:2]))
        objects["boxes"] = from_corners(corners, sample["box_format"], image.height, image.width)
        if cropped and not (kept := (corners[:, 2:] > corners[:, :2]).all(axis=1)).all():
            objects = {field: values[kept] for field, values in objects.items()}
        result.update(objects)
    return result
