"""Lets a tool change how every Trainer in this process is built, fits and saves.

It imports no Lightning, so it can be set before the user's own imports have chosen the namespace.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from restrike.compat.lightning import pl

FilePath = str | os.PathLike[str]
Flags = dict[str, Any]  # the Trainer's arguments
Fit = Callable[[FilePath | None], None]  # trains, from the checkpoint that it is given


class Interceptor:
    """The Trainer calls each of these. Here they change nothing."""

    def flags(self, trainer: pl.Trainer, flags: Flags) -> Flags:
        """The arguments to build the Trainer with."""
        return flags

    def after_init(self, trainer: pl.Trainer) -> None:
        """Called once the Trainer is built."""

    def fit(self, trainer: pl.Trainer, model: pl.LightningModule, fit: Fit, ckpt_path: FilePath | None) -> None:
        fit(ckpt_path)

    def save_path(self, path: FilePath) -> FilePath:
        """Where to write a checkpoint that is meant for `path`."""
        return path


_getters: list[Callable[[], Interceptor]] = [Interceptor]


def current_interceptor() -> Interceptor:
    return _getters[-1]()


@contextmanager
def intercepting(get_interceptor: Callable[[], Interceptor]) -> Iterator[None]:
    """Takes a function, so that an interceptor that imports Lightning is made only once a Trainer needs it."""
    _getters.append(get_interceptor)
    try:
        yield
    finally:
        _getters.pop()
