"""Cuts a host batch into micro-batches, and joins batches or step outputs again."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Number
from typing import Any

import numpy as np
import torch

_CONSTANTS = (Number, str, bytes, type(None))


def mapped(function: Callable[..., Any], *trees: Any, are_leaves: Callable[..., bool] | None = None) -> Any:
    """`function` over the leaves of trees of one shape. A list of plain values, such as file names, is one leaf."""
    first, within = trees[0], partial(mapped, function, are_leaves=are_leaves)
    if are_leaves and are_leaves(*trees):
        return function(*trees)
    if all(isinstance(tree, Mapping) and tree.keys() == first.keys() for tree in trees):
        members = {key: within(*(tree[key] for tree in trees)) for key in first}
        return members if isinstance(first, defaultdict) else type(first)(members)
    if all(isinstance(tree, list | tuple) and not is_column(tree) and len(tree) == len(first) for tree in trees):
        items = [within(*members) for members in zip(*trees, strict=True)]
        return type(first)(*items) if hasattr(first, "_fields") else type(first)(items)
    return function(*trees)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, tree)
    return found


def is_column(value: Any) -> bool:
    """Whether this is a Python sequence with one plain value for each row."""
    return type(value) in (list, tuple) and bool(value) and all(isinstance(one, Number | str | bytes) for one in value)


def lists_rows(value: Any, rows: int) -> bool:
    """Whether this sequence has a member for each of the rows, rather than members that each have all the rows."""
    if type(value) not in (list, tuple) or len(value) != rows:
        return False
    shapes = [leaf.shape for leaf in leaves(value) if isinstance(leaf, torch.Tensor | np.ndarray)]
    return any(shape[:1] != (rows,) for shape in shapes)


def is_plain(value: Any) -> bool:
    return isinstance(value, _CONSTANTS) or is_column(value)


def row_counts(batch: Any) -> list[int]:
    """The first dimension of everything in the batch that has rows."""
    counts = []
    for leaf in leaves(batch):
        if is_column(leaf) or (isinstance(leaf, torch.Tensor | np.ndarray) and leaf.ndim):
            counts.append(len(leaf))
        elif not isinstance(leaf, _CONSTANTS):
            kind = "tensor with no dimensions" if isinstance(leaf, torch.Tensor) else type(leaf).__name__
            raise TypeError(
                f"The batch holds a {kind}, which cannot be cut into micro-batches. Collate into tensors whose first "
                "dimension is the rows, nested in tuples, lists or dicts."
            )
    if not counts:
        raise TypeError(f"The batch, {batch!r}, has no rows to cut into micro-batches. Collate into tensors.")
    return counts


def cut(batch: Any, rows: int, micro_batch: int) -> list[Any]:
    """A member of another length than `rows`, as from a second loader, is cut in proportion."""

    def part(begin: int, end: int, leaf: Any) -> Any:
        return leaf if isinstance(leaf, _CONSTANTS) else leaf[begin * len(leaf) // rows : end * len(leaf) // rows]

    return [mapped(partial(part, begin, begin + micro_batch), batch) for begin in range(0, rows, micro_batch)]


def joined_batches(batches: Sequence[Any]) -> Any:
    def join(*parts: Any) -> Any:
        constant = all(isinstance(part, _CONSTANTS) and part == parts[0] for part in parts)
        return parts[0] if constant else _joined(*parts)

    return mapped(join, *batches)


def joined_outputs(outputs: Sequence[Any], micro_batches: Sequence[Any]) -> Any:
    """Rows are concatenated. What has no rows, or rows of changing shape, gives one entry for each micro-batch."""

    def are_lists_of_rows(*parts: Any) -> bool:
        if any(type(part) is not list for part in parts):
            return False
        rows = [row_counts(micro_batch)[0] for micro_batch in micro_batches]
        return [len(part) for part in parts] == rows and any(map(lists_rows, parts, rows))

    def join(*parts: Any) -> Any:
        widths = {part.shape[1:] for part in parts if isinstance(part, torch.Tensor | np.ndarray)}
        return list(parts) if len(widths) > 1 else _joined(*parts)

    return mapped(join, *outputs, are_leaves=are_lists_of_rows)


def _joined(*parts: Any) -> Any:
    if all(isinstance(part, torch.Tensor) for part in parts):
        return torch.cat([torch.atleast_1d(part) for part in parts])
    if all(isinstance(part, np.ndarray) for part in parts):
        return np.concatenate([np.atleast_1d(part) for part in parts])
    if all(isinstance(part, list | tuple) for part in parts):
        return [value for part in parts for value in part]
    return None if all(part is None for part in parts) else list(parts)
