"""Tells a resume where this release gives other samples than the one that saved its position."""

from collections.abc import Mapping, Sequence

from restrike.data.errors import warn_resume
from restrike.data.held import comes_from, held_by
from restrike.data.targets import KeypointSpec, MaskSpec
from restrike.data.types import Op, Reader


def corrections(reader: Reader, ops: Sequence[Op]) -> dict[str, bool]:
    """The optional keys of an iterator's state: one for each correction that may change this pipeline's samples."""
    held = [value for op in ops for _, value in held_by(op)]
    if not any(comes_from(value, "restrike.data.ops.transform") and vars(value).get("moves_targets") for value in held):
        return {}
    held += [value for _, value in held_by(reader)]
    return {"corrected_padding": True} if any(map(_gives_targets, held)) else {}


def warn_of_corrections(state: Mapping[str, object], current: Mapping[str, bool]) -> None:
    if "corrected_padding" in current and "corrected_padding" not in state:
        warn_resume(
            "This pipeline's position was saved by Restrike 0.2.0, or without its ops.Transform. If that transform "
            "pads, the run now goes on with corrected targets: a mask's padding is its ignore value and no longer "
            "class 0, and holds no object and no keypoint that a crop cut off. To keep the run bit for bit, finish it "
            "with 0.2.0."
        )


def _gives_targets(value: object) -> bool:
    is_coco = comes_from(value, "restrike.data.readers.coco_reader")
    return issubclass(type(value), MaskSpec | KeypointSpec) or (is_coco and getattr(value, "has_masks", False))
