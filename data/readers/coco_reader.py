"""Images and their objects, from a COCO annotation file."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, SupportsInt

import numpy as np

from restrike.data import checks
from restrike.data.boxes import BOX_FORMATS
from restrike.data.deferred import UnreadFile
from restrike.data.fingerprint import Fingerprint, listing_digest
from restrike.data.readers.image_files import ImageFileReader, existing_folder, files_to_skip, to_nfc
from restrike.data.types import PathLike, Sample

if TYPE_CHECKING:
    from restrike.data.readers.coco_tables import Annotation, Id


def coco(
    root: PathLike,
    annotations: PathLike,
    *,
    box_format: str = "xywh",
    contiguous_labels: bool = False,
    masks: bool = False,
    drop_crowds: bool = False,
    min_box_size: float = 0,
    skip_empty: bool = False,
    max_boxes: int | None = None,
    skip_broken: bool = False,
    exclude: Iterable[PathLike] = (),
) -> "CocoReader":
    """Reads the images under `root` that the COCO file `annotations` lists, with their objects, both in file order.

    A sample has `image` (the file's bytes), `image_id`, `image_size`, `boxes`, `labels` and `iscrowd`. In a batch,
    `boxes` is padded with 0 and `labels` with -1, and `num_boxes` counts the real ones.

    Args:
        box_format: "xywh" or "xyxy" in pixels, or "normalized_xywh" or "normalized_xyxy", from 0 to 1.
        contiguous_labels: Numbers the categories from 0 in order of id. Otherwise a label is the category's own id.
        masks: Adds `masks`, uint8 [objects, height, width], which is 1 on the object. It needs pycocotools.
        drop_crowds: Leaves out the objects that are marked `iscrowd`.
        min_box_size: Leaves out the objects whose clipped box is narrower or lower than this many pixels.
        skip_empty: Leaves out the images that have no objects left.
        max_boxes: Pads every batch to this many objects, so that its shapes never change.
        skip_broken: Decodes every image now, and leaves out those that are missing or broken.
        exclude: Paths of images to leave out, such as an earlier reader's `skipped`.
    """
    checks.one_of("box_format", box_format, BOX_FORMATS)
    checks.real_number("min_box_size", min_box_size, least=0)
    checks.flags(contiguous_labels=contiguous_labels, masks=masks, drop_crowds=drop_crowds)
    checks.flags(skip_empty=skip_empty, skip_broken=skip_broken)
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
    )


class CocoReader(ImageFileReader):
    """Made by `readers.coco`. It keeps the objects in a few flat arrays, not one Python object each.

    Attributes:
        classes: Each label's category name.
        label_to_category: Each label's category id in the file.
        category_to_label: The same map, the other way.
        skipped: The path of each image that `skip_broken` or `exclude` left out, with the reason.
    """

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
    ) -> None:
        from restrike.data.readers import coco_tables

        self._root, self._source, self._box_format, self.max_boxes = root, source, box_format, max_boxes
        document = coco_tables.parse(source)
        images, annotations = document.images, document.annotations or []
        if not images:
            raise ValueError(f"{source} lists no images. Pass a file that has at least one.")
        self._number_categories(coco_tables.category_names(document, source), contiguous_labels)
        ids = [image.id for image in images]
        image_positions = coco_tables.positions_by_id(ids, "image", source)
        owners = coco_tables.look_up(annotations, "image_id", image_positions, source)
        labels = coco_tables.look_up(annotations, "category_id", self.category_to_label, source)
        crowds = np.array([annotation.iscrowd for annotation in annotations], bool)

        paths = coco_tables.image_paths(images, root, source)
        self.skipped = files_to_skip(root, paths, skip_broken=skip_broken, exclude=exclude, listed_in=source)
        kept_images = np.array([path not in self.skipped for path in paths])
        sizes = coco_tables.image_sizes(images, paths, kept_images, root)
        owner_sizes = sizes.take(owners, axis=0)
        kept = kept_images[owners] & ~(crowds & drop_crowds)
        boxes = coco_tables.clip_boxes(coco_tables.read_boxes(annotations, owner_sizes, kept, source), owner_sizes)
        kept &= (boxes[:, 2] >= min_box_size) & (boxes[:, 3] >= min_box_size)

        counts = np.bincount(owners[kept], minlength=len(images))
        positions = np.flatnonzero(kept_images & (counts >= skip_empty))
        if not len(positions):
            raise ValueError(
                f"None of the {len(images)} images in {source} is left: {len(self.skipped)} are broken or excluded, "
                f"and {kept_images.sum()} have no objects. Check root, or turn skip_empty off."
            )
        self._paths = [paths[position] for position in positions.tolist()]
        self._sizes = sizes[positions]
        self._text_ids = None if all(type(value) is int and -(2**63) <= value < 2**63 for value in ids) else ids
        self._image_ids = np.array(ids, np.int64)[positions] if self._text_ids is None else positions
        self._starts = np.concatenate([[0], counts[positions].cumsum()])
        # By image, and within an image in file order. The keys are unique, so the quicker unstable sort will do.
        self._places = np.sort((owners * len(owners) + np.arange(len(owners)))[kept]) % max(len(owners), 1)
        self._boxes = boxes.take(self._places, axis=0)
        self._labels, self._crowds = labels[self._places], crowds[self._places]
        self._segmentations = _Segmentations(annotations, self._places) if masks else None
        if max_boxes is not None and (most := counts[positions].max()) > max_boxes:
            raise ValueError(
                f"max_boxes={max_boxes} is too few: {self.sample_name(int(counts[positions].argmax()))} has {most} "
                f"objects. Pass max_boxes={most} or more."
            )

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
        if self._segmentations is not None:
            sample["masks"] = self._masks(self._segmentations, range(objects.start, objects.stop), height, width)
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
        return {
            "files": listing_digest([map(to_nfc, self._paths)]),
            "objects": len(self._labels),
            "annotations": objects.hexdigest()[:32],
            "box_format": self._box_format,
        }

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

    def _masks(self, segmentations: "_Segmentations", objects: range, height: int, width: int) -> np.ndarray:
        from restrike.data.readers.coco_masks import mask_of

        masks = np.empty((len(objects), height, width), np.uint8)
        for row, number in enumerate(objects):
            try:
                masks[row] = mask_of(segmentations[number], height, width)
            except (TypeError, ValueError) as error:
                raise ValueError(
                    f"In {self._source}, the segmentation of annotations[{self._places[number]}] is faulty: {error}. "
                    "Correct it, or leave the image out with exclude=[...]."
                ) from error
        return masks


class _Segmentations:
    """The JSON text of each object's segmentation, end to end."""

    def __init__(self, annotations: "Sequence[Annotation]", places: np.ndarray) -> None:
        texts = [annotations[place].segmentation for place in places.tolist()]
        self._starts = np.concatenate([[0], np.fromiter(map(len, texts), np.int64, len(texts)).cumsum()])
        self._text = np.frombuffer(b"".join(texts), np.uint8)  # Workers share an array, and would copy bytes.

    def __getitem__(self, number: int) -> bytes:
        return bytes(self._text[self._starts[number] : self._starts[number + 1]])
