"""Argument checks shared by pipelines, readers and ops."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any


def whole_number(name: str, value: Any, *, least: int, most: int | None = None) -> int:
    """Returns `value` as a plain int, which unlike a NumPy one can go into JSON or a checkpoint."""
    wanted = f"of at least {least}" if most is None else f"from {least} to {most}"
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name}={value!r} is a {type(value).__name__}. Pass an integer {wanted}.")
    number = int(value)
    if number < least or (most is not None and number > most):
        raise ValueError(f"{name}={number} is out of range. Pass an integer {wanted}.")
    return number


def one_of(name: str, value: Any, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name}={value!r} is not known. Pass one of {', '.join(map(repr, choices))}.")


def random_access(name: str, value: Any) -> None:
    if not (hasattr(value, "__len__") and hasattr(value, "__getitem__")):
        raise TypeError(
            f"{name} must have __len__ and __getitem__, and this {type(value).__name__} does not. "
            "Use one of restrike.data.readers, or for a stream of unknown length, a DataLoader."
        )
