"""Splits a host batch into micro-batches, and concatenates batches or step outputs."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Number
from typing import Any, TypeGuard

import numpy as np
import torch
from lightning_utilities.core.apply_func import is_namedtuple

from restrike.data.sources.kinds import is_exactly

CONSTANTS = (Number, str, bytes, type(None))


def tree_map(function: Callable[..., object], *trees: Any, is_leaf: Callable[..., bool] | None = None) -> Any:
    """Map over the leaves of trees of one structure. A list of values, such as file names, is one leaf.

    Lightning's `apply_to_collections` takes at most two trees, and can tell a leaf only by its type.
    """
    first, recurse = trees[0], partial(tree_map, function, is_leaf=is_leaf)
    if is_leaf and is_leaf(*trees):
        return function(*trees)
    if all(isinstance(tree, Mapping) and tree.keys() == first.keys() for tree in trees):
        members = {key: recurse(*(tree[key] for tree in trees)) for key in first}
        return members if isinstance(first, defaultdict) else type(first)(members)
    if all(isinstance(tree, list | tuple) and not is_value_list(tree) and len(tree) == len(first) for tree in trees):
        items = [recurse(*members) for members in zip(*trees, strict=True)]
        return type(first)(*items) if is_namedtuple(first) else type(first)(items)
    return function(*trees)


def tree_leaves(tree: object) -> list[object]:
    found: list[object] = []
    tree_map(found.append, tree)
    return found


def is_value_list(value: object) -> TypeGuard[Sequence[object]]:
    """Whether this is a list or tuple of numbers or strings. In a batch, it has one for each row."""
    members = value if is_exactly(value, list, tuple) else ()
    return bool(members) and all(isinstance(one, Number | str | bytes) for one in members)


def is_sample_list(value: object, rows: int) -> bool:
    """Whether this is a list of `rows` samples, rather than a list of fields that each have `rows` rows."""
    if not is_exactly(value, list, tuple) or len(value) != rows:
        return False
    shapes = [leaf.shape for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor | np.ndarray)]
    return any(shape[:1] != (rows,) for shape in shapes)


def row_counts(batch: object) -> list[int]:
    """The first dimension of everything in the batch that has rows."""
    counts = []
    for leaf in tree_leaves(batch):
        if is_value_list(leaf) or (isinstance(leaf, torch.Tensor | np.ndarray) and leaf.ndim):
            counts.append(len(leaf))
        elif not isinstance(leaf, CONSTANTS):
            kind = "tensor with no dimensions" if isinstance(leaf, torch.Tensor) else type(leaf).__name__
            raise TypeError(
                f"The batch holds a {kind}, which cannot be cut into micro-batches. Collate into tensors whose first "
                "dimension is the rows, nested in tuples, lists or dicts."
            )
    if not counts:
        raise TypeError(f"The batch, {batch!r}, has no rows to cut into micro-batches. Collate into tensors.")
    return counts


def split_batch(batch: object, rows: int, micro_batch: int) -> list[object]:
    """A member whose length is not `rows`, such as a second loader's batch, is split in proportion."""

    def part(begin: int, end: int, leaf: Any) -> object:
        return leaf if isinstance(leaf, CONSTANTS) else leaf[begin * len(leaf) // rows : end * len(leaf) // rows]

    return [tree_map(partial(part, begin, begin + micro_batch), batch) for begin in range(0, rows, micro_batch)]


def concat_batches(batches: Sequence[object]) -> object:
    def join(*parts: object) -> object:
        constant = all(isinstance(part, CONSTANTS) and part == parts[0] for part in parts)
        return parts[0] if constant else _concat(*parts)

    return tree_map(join, *batches)


def concat_outputs(outputs: Sequence[object], micro_batches: Sequence[object]) -> Any:
    """Concatenate rows. A scalar, or a tensor whose row shape varies, gives one entry for each micro-batch."""

    def are_sample_lists(*parts: object) -> bool:
        lengths = [len(part) for part in parts if type(part) is list]
        if len(lengths) < len(parts):
            return False
        rows = [row_counts(micro_batch)[0] for micro_batch in micro_batches]
        return lengths == rows and any(map(is_sample_list, parts, rows))

    def join(*parts: object) -> object:
        widths = {part.shape[1:] for part in parts if isinstance(part, torch.Tensor | np.ndarray)}
        return list(parts) if len(widths) > 1 else _concat(*parts)

    return tree_map(join, *outputs, is_leaf=are_sample_lists)


def _concat(*parts: Any) -> object:
    if all(isinstance(part, torch.Tensor) for part in parts):
        return torch.cat([torch.atleast_1d(part) for part in parts])
    if all(isinstance(part, np.ndarray) for part in parts):
        return np.concatenate([np.atleast_1d(part) for part in parts])
    if all(isinstance(part, list | tuple) for part in parts):
        return [value for part in parts for value in part]
    return None if all(part is None for part in parts) else list(parts)
