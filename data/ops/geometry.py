"""Crops, resizes, flips and pads a sample: its image, and its boxes and masks with it."""

from collections.abc import Callable

import numpy as np

from restrike.data import checks
from restrike.data.boxes import BOX_FORMATS, from_corners, object_fields, to_corners
from restrike.data.images.view import ImageView
from restrike.data.ops.image_field import view_of
from restrike.data.types import Sample
from restrike.data.values import as_numpy

Move = Callable[[np.ndarray], np.ndarray]


def crop(sample: Sample, top: int, left: int, height: int, width: int) -> Sample:
    """Boxes are clipped, and an object whose box has nothing left is dropped."""
    return _move(
        sample,
        view_of(sample).cropped(top, left, height, width),
        lambda corners: np.clip(corners - (left, top, left, top), 0, (width, height, width, height)),
        lambda masks: masks[..., top : top + height, left : left + width],
        drop_empty=True,
    )


def resize(sample: Sample, height: int, width: int) -> Sample:
    view = view_of(sample)
    return _move(
        sample,
        view.resized(height, width),
        lambda corners: corners * (width, height, width, height) / ((view.width, view.height) * 2),
        lambda masks: masks[..., _nearest(view.height, height), :][..., _nearest(view.width, width)],
    )


def flip(sample: Sample, axis: int) -> Sample:
    view = view_of(sample)

    def mirror(corners: np.ndarray) -> np.ndarray:
        edges = [1, 3] if axis == 0 else [0, 2]
        corners[:, edges] = view.shape[axis] - corners[:, edges[::-1]]
        return corners

    return _move(sample, view.flipped(axis), mirror, lambda masks: np.flip(masks, axis - 2))


def pad(sample: Sample, top: int, left: int, height: int, width: int, fill: np.ndarray) -> Sample:
    """Lays the image on a canvas of `height` by `width`."""
    view = view_of(sample)
    rows, columns = slice(top, top + view.height), slice(left, left + view.width)
    canvas = np.empty((height, width, *view.shape[2:]), view.dtype)
    canvas[0] = fill
    canvas[1:] = canvas[0].copy()  # By rows, as NumPy is slow to repeat a few channels.
    canvas[rows, columns] = view.pixels()

    def pad_masks(masks: np.ndarray) -> np.ndarray:
        padded = np.zeros((*masks.shape[:-2], height, width), masks.dtype)
        padded[..., rows, columns] = masks
        return padded

    return _move(sample, ImageView.of(canvas), lambda corners: np.add(corners, (left, top, left, top)), pad_masks)


def _move(sample: Sample, image: ImageView, move_corners: Move, move_masks: Move, drop_empty: bool = False) -> Sample:
    moved = {**sample, "image": image}
    if "masks" in sample:
        masks, size = np.asarray(as_numpy(sample["masks"])), view_of(sample).shape[:2]
        if masks.shape[-2:] != size:
            raise ValueError(
                f"'masks' has shape {masks.shape}, and the image's height and width are {size}. "
                "An op that moves the image must move its masks too."
            )
        moved["masks"] = move_masks(masks)
    if "boxes" in sample:
        box_format, objects = _box_format(sample), object_fields(moved)
        before = view_of(sample)
        corners = move_corners(to_corners(objects["boxes"], box_format, before.height, before.width))
        objects["boxes"] = from_corners(corners, box_format, image.height, image.width)
        if drop_empty and not (kept := (corners[:, 2:] > corners[:, :2]).all(axis=1)).all():
            objects = {field: values[kept] for field, values in objects.items()}
        moved.update(objects)
    return moved


def _box_format(sample: Sample) -> str:
    if "box_format" not in sample:
        raise ValueError(
            "the sample has 'boxes' and does not say how to read them. "
            f"Give it a field 'box_format' that is one of {', '.join(map(repr, BOX_FORMATS))}."
        )
    checks.one_of("box_format", sample["box_format"], BOX_FORMATS)
    return sample["box_format"]


def _nearest(before: int, after: int) -> np.ndarray:
    """For each new pixel, the old one under its centre."""
    return (2 * np.arange(after) + 1) * before // (2 * after)
