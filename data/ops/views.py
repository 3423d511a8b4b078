"""Several views of one image, for self-supervised training."""

import copy
from collections.abc import Sequence

import numpy as np

from restrike.data import checks
from restrike.data.deferred import can_defer, materialize
from restrike.data.targets import HIDDEN_FIELDS, target_fields
from restrike.data.types import Op, Sample
from restrike.data.values import as_numpy, is_numeric


class Views:
    """Runs ops several times on one image, each time with other random numbers, and stacks the results.

    The image is decoded once. In a batch, `image` becomes [rows, views, ...]. Declared masks and keypoints, and
    fields that the ops add, are stacked too. For views of another size, put a `Views` with `into` before this one.

    >>> from restrike.data.ops import RandomCrop
    >>> sample, rng = {"image": np.zeros((9, 9, 3), np.uint8)}, np.random.default_rng(0)
    >>> sample = Views([RandomCrop(4)], 6, into="local")(sample, rng)
    >>> sample = Views([RandomCrop(8)], 2)(sample, rng)
    >>> sample["image"].shape, sample["local"].shape
    ((2, 8, 8, 3), (6, 4, 4, 3))

    Args:
        ops: The ops of a view. Or a list of such lists, for views that are made in different ways.
        count: The views that each list makes. By default two, or one if there are several lists.
        field: The field that the views are of.
        into: A new field for the views, which leaves the sample's own fields as they are. Other stacked fields get
            it as a prefix, as in `local_mask`.
    """

    def __init__(
        self,
        ops: Sequence[Sequence[Op]] | Sequence[Op],
        count: int | None = None,
        *,
        field: str = "image",
        into: str | None = None,
    ) -> None:
        nested = isinstance(ops, Sequence) and bool(ops) and all(isinstance(one, list | tuple) for one in ops)
        lists = [checks.ops(one) for one in ops] if nested else [checks.ops(ops)]
        default = 2 if len(lists) == 1 else 1
        count = default if count is None else checks.whole_number("count", count, least=1, most=1024)
        if not isinstance(field, str) or not isinstance(into, str | None):
            raise TypeError(f"field={field!r} and into={into!r} must be names of fields. Pass strings.")
        self.ops = tuple(op for one in lists for op in one)
        self.moves_targets = any(getattr(op, "moves_targets", False) for op in self.ops)
        self._lists = [one for one in lists for _ in range(count)]
        self._field, self._into = field, None if into == field else into

    def __call__(self, sample: Sample, rng: np.random.Generator) -> Sample:
        if self._field not in sample:
            raise ValueError(f"the sample has no field {self._field!r}, only {list(sample)}. Pass field=...")
        if "boxes" in sample:
            raise ValueError("views have different numbers of boxes, which cannot be stacked. Drop the boxes first.")
        views = [_view(ops, sample, rng) for ops in self._lists]
        moved = {self._field, *target_fields(sample)}
        result = dict(sample)
        for field in dict.fromkeys(field for view in views for field in view if field not in HIDDEN_FIELDS):
            values = [as_numpy(view.get(field)) for view in views]
            if field in moved or field not in sample:
                result[self._name(field)] = _stacked(field, values)
            elif any(field in view and _differs(view[field], sample[field]) for view in views):
                raise ValueError(f"a view changed {field!r}, which all views share. Write to a new field instead.")
        return result

    def _name(self, field: str) -> str:
        if self._into is None:
            return field
        return self._into if field == self._field else f"{self._into}_{field}"


def _view(ops: Sequence[Op], sample: Sample, rng: np.random.Generator) -> Sample:
    hidden = {field: sample[field] for field in HIDDEN_FIELDS if field in sample}
    # Ops may edit in place.
    view = {field: copy.deepcopy(one) if isinstance(one, np.ndarray | list) else one for field, one in sample.items()}
    for op in ops:
        returned = op.call_deferred(view, rng) if can_defer(op) else op(materialize(view), rng)
        view = {**hidden, **checks.sample(returned, "End each op of a view with `return sample`.")}
    return materialize(view)


def _differs(value: object, original: object) -> bool:
    value, original = as_numpy(value), as_numpy(original)
    if is_numeric(original):
        return not is_numeric(value) or not np.array_equal(value, original, equal_nan=True)
    return isinstance(original, str | bytes) and value != original


def _stacked(field: str, values: list[np.ndarray]) -> object:
    if not any(map(is_numeric, values)):
        return values
    if len(shapes := {np.shape(value) if is_numeric(value) else None for value in values}) > 1:
        raise ValueError(
            f"the views of {field!r} cannot be stacked: their shapes are {sorted(shapes, key=str)}. Give them one "
            "size, and make views of another size with an ops.Views(..., into='local') before this one."
        )
    return np.stack([np.float32(value) if type(value) is float else value for value in values])
