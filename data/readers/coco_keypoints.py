"""The keypoints of a COCO file as one table, and which of them are left and right."""

import re
from collections import Counter
from collections.abc import Container, Sequence
from pathlib import Path

import numpy as np

from restrike.data.readers.coco_tables import Document, Id

_OPPOSITE = {"left": "right", "right": "left", "l": "r", "r": "l"}
# The words of "left_eye", "LeftEye", "LEye" and "eye.L".
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W_]")
_JOINED_SIDE = re.compile(r"^(left|right)(?=.)")


def table(document: Document, faulty: Container[int], source: Path) -> tuple[list[str], np.ndarray, dict[int, str]]:
    """The names, float32 [annotations, names, 3], and what is wrong with each faulty annotation.

    Categories with different skeletons share the columns whose names are the same, so that one flip suits them all.
    """
    annotations = document.annotations or []
    given = [getattr(annotation, "keypoints", None) or () for annotation in annotations]
    listed = [() if place in faulty else values for place, values in enumerate(given)]
    skeletons: dict[Id, list[str]] = {
        category.id: list(map(str, category.keypoints))
        for category in document.categories or ()
        if category.id is not None and isinstance(category.keypoints, list) and category.keypoints
    }
    lengths = Counter((each.category_id, len(values)) for each, values in zip(annotations, listed, strict=True))
    for (category, length), _ in lengths.most_common():
        if length >= 3:
            skeletons.setdefault(category, [str(number) for number in range(length // 3)])
    if not skeletons or (annotations and not any(given)):
        raise ValueError(f"{source} has no keypoints. Pass a file such as person_keypoints_train2017.json.")
    known: dict[tuple[str, int], int] = {}
    columns = {
        category: [known.setdefault((name, names[:place].count(name)), len(known)) for place, name in enumerate(names)]
        for category, names in skeletons.items()
    }
    points, faults = np.zeros((len(annotations), len(known), 3), np.float32), {}
    for place, (annotation, values) in enumerate(zip(annotations, listed, strict=True)):
        own = columns.get(annotation.category_id, [])
        if len(values) == 3 * len(own):
            points[place, own] = np.array(values, np.float32).reshape(-1, 3)
        elif values:
            faults[place] = f"has {len(values)} numbers as keypoints, not x, y and visibility for each of {len(own)}"
    finite = np.isfinite(points).all(axis=2)
    for place in np.flatnonzero((~finite & (points[..., 2] != 0)).any(axis=1)).tolist():
        faults[place] = "has a labelled keypoint that is not three finite numbers"
    points[~finite] = 0
    return [name for name, _ in known], points, faults


def flip_pairs(names: Sequence[str]) -> list[tuple[int, int]] | None:
    """None if the names do not tell: none has a side, or one that has lacks its opposite."""
    spelled = [
        tuple(part for word in _WORDS.findall(name) for part in _JOINED_SIDE.split(word.lower()) if part)
        for name in names
    ]
    opposites = [tuple(_OPPOSITE.get(word, word) for word in words) for words in spelled]
    if len(set(spelled)) < len(spelled) or set(opposites) != set(spelled):
        return None
    return [(place, other) for place, other in enumerate(map(spelled.index, opposites)) if place < other] or None
