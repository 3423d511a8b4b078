"""Images and their objects, from a COCO annotation file."""

import hashlib
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, SupportsInt

import numpy as np

from restrike.data import checks
from restrike.data.boxes import BOX_FORMATS
from restrike.data.deferred import UnreadFile
from restrike.data.fingerprint import Fingerprint, listing_digest
from restrike.data.readers.image_files import ImageFileReader, abbreviate, existing_folder, files_to_skip, to_nfc
from restrike.data.saved_index import Arrays, pack_json, unpack_json
from restrike.data.targets import SPECS, KeypointSpec
from restrike.data.types import PathLike, Sample

if TYPE_CHECKING:
    from restrike.data.readers.coco_tables import Id


def coco(
    root: PathLike,
    annotations: PathLike,
    *,
    box_format: str = "xywh",
    contiguous_labels: bool = False,
    masks: bool = False,
    keypoints: bool = False,
    drop_crowds: bool = False,
    min_box_size: float = 0,
    skip_empty: bool = False,
    max_boxes: int | None = None,
    skip_broken: bool = False,
    exclude: Iterable[PathLike] = (),
    skip_faulty: bool = False,
    index_dir: PathLike | None = None,
) -> "CocoReader":
    """Reads the images under `root` that the COCO file `annotations` lists, with their objects, both in file order.

    A sample has `image` (the file's bytes), `image_id`, `image_size`, `boxes`, `labels` and `iscrowd`. In a batch,
    `boxes` is padded with 0 and `labels` with -1, and `num_boxes` counts the real ones.

    For example:

        import json, pathlib
        from restrike.data import readers

        pathlib.Path("instances.json").write_text(json.dumps({"images": [{"id": 1, "file_name": "0/0.jpg"}]}))
        reader = readers.coco("photos", "instances.json", box_format="xyxy")

    Args:
        root: The folder that each `file_name` starts from. For LVIS, the one that holds `train2017` and `val2017`.
        annotations: The JSON file.
        box_format: "xywh" or "xyxy" in pixels, or "normalized_xywh" or "normalized_xyxy", from 0 to 1.
        contiguous_labels: Numbers the categories from 0 in order of id. Otherwise a label is the category's own id.
        masks: Adds `masks`, uint8 [objects, height, width], which is 1 on the object. It needs pycocotools.
        keypoints: Adds `keypoints`, float32 [objects, points, 3], as x and y in pixels and the visibility.
        drop_crowds: Leaves out the objects that are marked `iscrowd`.
        min_box_size: Leaves out the objects whose clipped box is narrower or lower than this many pixels.
        skip_empty: Leaves out the images that have no objects left.
        max_boxes: Pads every batch to this many objects, so that its shapes never change.
        skip_broken: Decodes every image now, and leaves out those that are missing or broken.
        exclude: Paths of images to leave out, such as an earlier reader's `skipped`.
        skip_faulty: Leaves out the objects whose ids or box, or if asked for, whose mask or keypoints are faulty.
        index_dir: Where the file's index is kept for later openings. By default only a large file has one, in
            `$RESTRIKE_INDEX_DIR` or else `~/.cache/restrike`.
    """
    checks.one_of("box_format", box_format, BOX_FORMATS)
    checks.real_number("min_box_size", min_box_size, least=0)
    checks.flags(contiguous_labels=contiguous_labels, masks=masks, drop_crowds=drop_crowds)
    checks.flags(skip_empty=skip_empty, skip_broken=skip_broken, keypoints=keypoints, skip_faulty=skip_faulty)
    if max_boxes is not None:
        max_boxes = checks.whole_number("max_boxes", max_boxes, least=1)
    cure = "Pass the folder of images, and then the JSON file: readers.coco('train2017', 'instances_train2017.json')."
    folder = existing_folder(root, cure)
    if not isinstance(annotations, str | os.PathLike):
        raise TypeError(f"annotations is a {type(annotations).__name__}, not a path. {cure}")
    source = Path(annotations).expanduser().absolute()
    if not source.is_file():
        raise FileNotFoundError(f"{source} is not a file. {cure}")
    if masks:
        import restrike.data.readers.coco_masks  # noqa: F401 (so that a missing pycocotools shows now)

    return CocoReader(
        folder,
        source,
        box_format=box_format,
        contiguous_labels=contiguous_labels,
        masks=masks,
        drop_crowds=drop_crowds,
        min_box_size=min_box_size,
        skip_empty=skip_empty,
        max_boxes=max_boxes,
        skip_broken=skip_broken,
        exclude=exclude,
        keypoints=keypoints,
        skip_faulty=skip_faulty,
        index_dir=index_dir,
    )


class CocoReader(ImageFileReader):
    """Made by `readers.coco`. It keeps the objects in a few flat arrays, not one Python object each.

    Attributes:
        classes: Each label's category name.
        label_to_category: Each label's category id in the file.
        category_to_label: The same map, the other way.
        skipped: The path of each image that `skip_broken` or `exclude` left out, with the reason.
        skipped_annotations: The place in the file of each object that `skip_faulty` left out, with the reason.
        keypoint_names: With `keypoints`, the name of each point.
        flip_pairs: The places of the points whose names differ only by left and right. None if the names do not tell.
    """

    # Only a reader that was pickled by 0.1 has these.
    _places: np.ndarray
    _segmentations: "_Annotations | None"

    def __init__(
        self,
        root: Path,
        source: Path,
        *,
        box_format: str,
        contiguous_labels: bool,
        masks: bool,
        drop_crowds: bool,
        min_box_size: float,
        skip_empty: bool,
        max_boxes: int | None,
        skip_broken: bool,
        exclude: Iterable[PathLike],
        keypoints: bool = False,
        skip_faulty: bool = False,
        index_dir: PathLike | None = None,
    ) -> None:
        from restrike.data.readers import coco_index, coco_keypoints, coco_tables

        self._root, self._source, self._box_format, self.max_boxes = root, source, box_format, max_boxes
        index = coco_index.open_index(source, masks=masks, keypoints=keypoints, index_dir=index_dir)
        self._number_categories(dict(unpack_json(index["category_names"])), contiguous_labels)
        ids = unpack_json(index["image_ids"])
        paths = coco_tables.image_paths(unpack_json(index["file_names"]), index["named_by_url"].tolist(), root, source)
        self.skipped = files_to_skip(root, paths, skip_broken=skip_broken, exclude=exclude, listed_in=source)
        kept_images = np.array([path not in self.skipped for path in paths])
        sizes = coco_tables.image_sizes(index["sizes"], paths, kept_images, root)

        self._annotations, self._has_masks = _Annotations(index), masks
        owner_sizes, boxes = sizes.repeat(index["counts"], axis=0), index["boxes"].copy()
        kept = kept_images.repeat(index["counts"]) & ~(index["crowds"] & drop_crowds)
        faults = {
            row: fault for row, fault in unpack_json(index["faults"]) if kept[row] or index["categories"][row] < 0
        }
        kept &= index["categories"] >= 0
        for row in index["boxless"][kept[index["boxless"]]].tolist():
            try:
                boxes[row] = self._annotations.box(row, *owner_sizes[row].tolist())
            except ValueError as error:
                faults[row] = str(error)
        boxes = coco_tables.clip_boxes(boxes, owner_sizes)
        kept &= (boxes[:, 2] >= min_box_size) & (boxes[:, 3] >= min_box_size)
        if skip_faulty and masks:
            faults = {**self._annotations.faulty_masks(np.flatnonzero(kept), owner_sizes, boxes), **faults}
        self.skipped_annotations = self._report(faults, skip_faulty)
        kept[list(faults)] = False

        self._rows = np.flatnonzero(kept).astype(np.int32)
        counts = np.diff(np.searchsorted(self._rows, index["counts"].cumsum().astype(np.int32)), prepend=0)
        positions = np.flatnonzero(kept_images & (counts >= skip_empty))
        if not len(positions):
            raise ValueError(
                f"None of the {len(ids)} images in {source} is left: {len(self.skipped)} are broken or excluded, "
                f"and {kept_images.sum()} have no objects. Check root, or turn skip_empty off."
            )
        self._paths = [paths[position] for position in positions.tolist()]
        self._sizes = sizes[positions]
        self._text_ids = None if all(type(value) is int and -(2**63) <= value < 2**63 for value in ids) else ids
        self._image_ids = np.array(ids, np.int64)[positions] if self._text_ids is None else positions
        self._starts = np.concatenate([[0], counts[positions].cumsum()])
        self._boxes = boxes if kept.all() else boxes.take(self._rows, axis=0)
        self._labels = np.array(list(self.label_to_category), np.int64).take(index["categories"][kept])
        self._crowds = index["crowds"][kept]
        self._keypoints = index.get("keypoints")
        self.keypoint_names: list[str] = unpack_json(index["keypoint_names"]) if keypoints else []
        self.flip_pairs = coco_keypoints.flip_pairs(self.keypoint_names)
        self._specs = (KeypointSpec(flip_pairs=self.flip_pairs, per_box=True),) if keypoints else ()
        if max_boxes is not None and (most := counts[positions].max()) > max_boxes:
            raise ValueError(
                f"max_boxes={max_boxes} is too few: {self.sample_name(int(counts[positions].argmax()))} has {most} "
                f"objects. Pass max_boxes={most} or more."
            )

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        if hasattr(self, "_places"):  # Pickled by 0.1, as among a checkpoint's hyperparameters.
            old = self._segmentations
            self._annotations = _Annotations(
                {
                    "places": self._places,
                    "annotation_ids": pack_json([]),
                    "segmentation_starts": np.zeros(1, np.int64) if old is None else old._starts,
                    "segmentations": np.frombuffer(b"" if old is None else old._text, np.uint8),
                }
            )
            self._rows, self._has_masks = np.arange(len(self._labels), dtype=np.int32), old is not None
            self._keypoints, self.keypoint_names, self.flip_pairs, self.skipped_annotations = None, [], None, {}
            del self._places, self._segmentations

    @property
    def box_format(self) -> str:
        return self._box_format

    @property
    def has_masks(self) -> bool:
        return self._has_masks

    def __len__(self) -> int:
        return len(self._paths)

    def unread_sample(self, index: int) -> Sample:
        index = range(len(self))[index]
        objects = slice(self._starts[index], self._starts[index + 1])
        height, width = self._sizes[index].tolist()
        boxes = self._boxes[objects].copy()
        if self._box_format.endswith("xyxy"):
            boxes[:, 2:] += boxes[:, :2]
        if self._box_format.startswith("normalized"):
            boxes /= (width, height, width, height)
        sample = {
            "image": UnreadFile(self.sample_name(index)),
            "image_id": int(self._image_ids[index]),
            "image_size": self._sizes[index].copy(),
            "boxes": boxes.astype(np.float32),
            "box_format": self._box_format,
            "labels": self._labels[objects].copy(),
            "iscrowd": self._crowds[objects].copy(),
        }
        if self._has_masks:
            sample["masks"] = self._masks(range(objects.start, objects.stop), height, width)
        if self._keypoints is not None:
            sample.update({"keypoints": self._keypoints[self._rows[objects]], SPECS: self._specs})
        return sample

    def original_image_id(self, image_id: SupportsInt) -> "Id":
        """The id in the file of the image that has `image_id` in a batch. They differ only where ids are strings."""
        return int(image_id) if self._text_ids is None else self._text_ids[int(image_id)]

    def sample_name(self, index: int) -> str:
        """The path of a sample's file."""
        return os.path.join(self._root, self._paths[index])

    def fingerprint(self) -> Fingerprint:
        objects = hashlib.sha256()
        for column in (self._starts, self._boxes, self._labels, self._crowds):
            objects.update(np.ascontiguousarray(column, column.dtype.newbyteorder("<")).data)
        known_by: Fingerprint = {
            "files": listing_digest([map(to_nfc, self._paths)]),
            "objects": len(self._labels),
            "annotations": objects.hexdigest()[:32],
            "box_format": self._box_format,
        }
        if self._keypoints is not None:
            points = self._keypoints[self._rows].astype("<f4", copy=False)
            known_by["digest of keypoints"] = hashlib.sha256(points.tobytes()).hexdigest()[:32]
        return known_by

    def _number_categories(self, names: "dict[Id, str]", contiguous: bool) -> None:
        own_ids = not contiguous and all(type(category) is int for category in names)
        if own_ids and (unfit := [category for category in names if not 0 <= int(category) < 2**63]):
            raise ValueError(
                f"In {self._source}, the category id {unfit[0]} cannot be a label, which is an int64 of at least 0. "
                "Pass contiguous_labels=True."
            )
        self.category_to_label = {category: int(category) if own_ids else label for label, category in enumerate(names)}
        self.label_to_category = {label: category for category, label in self.category_to_label.items()}
        self.classes = {label: names[category] for label, category in self.label_to_category.items()}

    def _report(self, faults: dict[int, str], skip: bool) -> dict[int, str]:
        """Raises for the faulty rows, or with `skip`, warns of them. Gives each one's reason by its place."""
        if not faults:
            return {}
        rows = sorted(faults, key=self._annotations.places.__getitem__)
        places, ids = self._annotations.places[rows].tolist(), self._annotations.ids(rows)
        reasons = {
            place: f"annotations[{place}] {faults[row]}{_with_id(own)}"
            for place, row, own in zip(places, rows, ids, strict=True)
        }
        names = abbreviate([f"[{at}]" if own is None else f"id {own!r}" for at, own in zip(places, ids, strict=True)])
        first = f"In {self._source}, {reasons[places[0]]}. Faulty annotations, {len(rows)} in all: {names}."
        if not skip:
            raise ValueError(f"{first} Correct them, or leave them out with skip_faulty=True.")
        warnings.warn(f"{first} They are left out, and the reader's `skipped_annotations` says why.", stacklevel=4)
        return reasons

    def _masks(self, objects: range, height: int, width: int) -> np.ndarray:
        from restrike.data.readers.coco_masks import mask_of

        annotations, masks = self._annotations, np.empty((len(objects), height, width), np.uint8)
        for place, (number, row) in enumerate(zip(objects, self._rows[objects].tolist(), strict=True)):
            try:
                masks[place] = mask_of(annotations.segmentation(row), height, width, self._boxes[number])
            except ValueError as error:
                raise ValueError(
                    f"In {self._source}, the segmentation of annotations[{annotations.places[row]}] is faulty: "
                    f"{error}{_with_id(*annotations.ids([row]))}. Correct it, or leave it out with skip_faulty=True. "
                    "To go on with a saved run, make that segmentation [], which gives an empty mask."
                ) from error
        return masks


class _Annotations:
    """What the index keeps as JSON text, which is parsed only when it is needed. Workers share the arrays."""

    def __init__(self, index: Arrays) -> None:
        self.places, self._ids = index["places"], index["annotation_ids"]
        self._starts, self._text = index["segmentation_starts"], index["segmentations"]

    def ids(self, rows: list[int]) -> list[object]:
        ids = unpack_json(self._ids)
        return [ids[place] if ids else None for place in self.places[rows].tolist()]

    def segmentation(self, row: int) -> bytes:
        return bytes(self._text[self._starts[row] : self._starts[row + 1]])

    def box(self, row: int, height: int, width: int) -> tuple[float, ...]:
        from restrike.data.readers.coco_masks import box_of

        try:
            box = box_of(self.segmentation(row), height, width)
        except ValueError as error:
            raise ValueError(f"has no bbox, and its segmentation is faulty: {error}") from error
        if box is None:
            raise ValueError("has neither a bbox nor a segmentation")
        return box

    def faulty_masks(self, rows: np.ndarray, sizes: np.ndarray, boxes: np.ndarray) -> dict[int, str]:
        from restrike.data.readers.coco_masks import run_lengths

        faults = {}
        for row, (height, width) in zip(rows.tolist(), sizes[rows].tolist(), strict=True):
            try:
                run_lengths(self.segmentation(row), height, width, boxes[row])
            except ValueError as error:
                faults[row] = f"has a faulty segmentation: {error}"
        return faults


_Segmentations = _Annotations  # The name in a pickle of 0.1.


def _with_id(annotation_id: object) -> str:
    return "" if annotation_id is None else f" (annotation id {annotation_id!r})"
