"""Tells whether a stream's workers have drawn random numbers, which its own state would leave out."""

import multiprocessing.context
import pickle
from collections.abc import Callable
from ctypes import c_byte
from operator import getitem
from typing import Any

from torch.utils.data import get_worker_info

from restrike.data.sources import random_state
from restrike.data.sources.dataset_generators import generator_groups
from restrike.data.sources.torch_compat import TorchLoader

_at_start: list[object] = []  # in a worker: the state of its global generators


def note_worker_start() -> None:
    _at_start[:] = [comparable(random_state.capture())]


def comparable(state: random_state.RandomState) -> object:
    return state["python"], pickle.dumps(state["numpy"]), state["torch"].numpy().tobytes()


class WorkerDraws:
    """Watches the workers that start between `watch` and `unwatch`. With `any_generator`, keeping one counts too."""

    def __init__(self, loader: TorchLoader, *, any_generator: bool) -> None:
        self._loader, self._any_generator = loader, any_generator
        self._drew = multiprocessing.RawValue(c_byte, 0)

    @property
    def drew(self) -> bool:
        return bool(self._drew.value)

    def watch(self) -> None:
        self.unwatch()
        self._loader.collate_fn = _Collate(self._loader.collate_fn, self._drew, self._any_generator)

    def unwatch(self) -> None:
        if isinstance(self._loader.collate_fn, _Collate):
            self._loader.collate_fn = self._loader.collate_fn.collate


class _Collate:
    """Sets the shared flag before the batch leaves the worker, so no save after that batch can miss it."""

    def __init__(self, collate: Callable[[Any], object], drew: c_byte, any_generator: bool) -> None:
        self.collate, self._drew, self._searches = collate, drew, any_generator

    def __call__(self, samples: object) -> object:
        batch = self.collate(samples)
        if not self._drew.value and (_at_start != [comparable(random_state.capture())] or self._keeps_a_generator()):
            self._drew.value = 1
        return batch

    def __reduce__(self) -> tuple[object, ...]:
        if multiprocessing.context.get_spawning_popen() is None:  # the loader is being copied
            return getitem, ([self.collate], 0)
        return _Collate, (self.collate, self._drew, self._searches)

    def _keeps_a_generator(self) -> bool:
        """Searched after the first batch, which may have made one."""
        searches, self._searches = self._searches, False
        worker = get_worker_info()
        return searches and worker is not None and bool(generator_groups([worker.dataset, self.collate]))
