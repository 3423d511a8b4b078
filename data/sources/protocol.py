"""The one protocol through which every kind of data reaches the loops, and the registry of its implementations."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from restrike.data.errors import ResumeError
from restrike.data.fingerprint import Fingerprint

Layout = dict[str, int | None]  # the settings that a position depends on, such as the batch size
Loader = TypeVar("Loader")
SourceType = TypeVar("SourceType", bound="type[Source[Any]]")


class UnusableState(ResumeError):
    """From `load_state_dict`: the saved position cannot be used, though running the pass again may reach it."""


def _unchanged(value: object) -> object:
    return value


@dataclass(frozen=True, kw_only=True)
class Shard:
    """This process's place among those that share a loader.

    For example:

        second_of_four = Shard(rank=1, count=4)

    Args:
        rank: This process's number, from 0.
        count: How many processes share the loader.
        from_first_rank: A broadcast. Every rank calls it, and gets what rank 0 passed.
    """

    rank: int = 0
    count: int = 1
    from_first_rank: Callable[[object], Any] = _unchanged


class Source(ABC, Generic[Loader]):
    """Reads one loader in passes, from a position that can be saved. A subclass needs only the abstract methods.

    The class methods act on a loader before it is read. None of them changes the loader that it is given.

    This one reads a list of batches:

        class ListSource(Source):
            position = 0

            def start(self, epoch, limit):
                self.position = 0

            def __next__(self):
                if self.position == len(self.loader):
                    raise StopIteration
                self.position += 1
                return self.loader[self.position - 1]

            def state_dict(self, consumed, *, finished=False):
                return {"position": consumed}

            def load_state_dict(self, state, *, finished):
                self.position = state["position"]
                return self.position

    Args:
        loader: What the user gave to the Trainer.
        name: What messages call the loader.
        shard: This rank's place among those that share it.
        training: False in validation, testing and prediction.
    """

    supports_resharding = False  # whether a position inside an epoch holds for any number of ranks
    resharding_obstacle = "its source does not set supports_resharding"  # the reason that a refusal gives
    fast_forwards = False  # whether `load_state_dict` itself runs the pass again
    is_checked = False  # whether a resume compares its batches with the saved run's; it may then be read one ahead
    shows_progress = False  # set by the Trainer, for a fast-forward

    def __init__(self, loader: Loader, name: str, shard: Shard, *, training: bool = True) -> None:
        self.loader, self.name, self.shard, self.training = loader, name, shard, training

    @property
    def kind(self) -> str:
        """Saved with the state, which only a source of the same kind can load."""
        return type(self).__name__

    @abstractmethod
    def start(self, epoch: int, limit: int | None) -> None:
        """Begin a new pass. At most `limit` batches are taken; with None the consumer may read one ahead."""

    @abstractmethod
    def __next__(self) -> object:
        """The next batch of this pass; StopIteration at its end."""

    @abstractmethod
    def state_dict(self, consumed: int, *, finished: bool = False) -> Mapping[str, object]:
        """The position after the first `consumed` batches of this pass, whatever was fetched beyond them.

        With `finished`, no more batches of the pass will be taken.
        """

    @abstractmethod
    def load_state_dict(self, state: Any, *, finished: bool) -> int:
        """Return to a saved position, and say how many batches of the pass lie before it.

        `next` then continues that pass. With `finished`, `start` is called instead.
        """

    def reshard(self, states: list[Any], *, finished: bool) -> Any:
        """The state that this rank loads, given those of all ranks of a run that had another number of them."""
        return states[self.shard.rank % len(states)]

    def can_reshard_saved(self, was_supported: bool) -> bool:
        """Given `supports_resharding` as the saved run had it."""
        return was_supported

    def state_loss(self, state: Any) -> str | None:
        """What a position inside a pass leaves out, in words. A resume then fast-forwards. None if it is exact."""
        return None

    def origin(self, consumed: int) -> object:
        """What a fast-forward of the next pass begins from, or None. `consumed` batches of the last one were taken."""
        try:
            return copy.deepcopy(self.state_dict(consumed, finished=True))
        except Exception:  # it is asked before every pass, also in a run that never saves
            return None

    def load_origin(self, origin: Any) -> None:
        """`start` comes next."""
        self.load_state_dict(origin, finished=True)

    def after_fast_forward(self, state: Any) -> None:
        """Take from the saved position what reading the pass does not bring about, such as a hook's changes."""

    def has_next(self) -> bool | None:
        """Whether the pass has another batch. With None, the consumer finds out by reading ahead."""
        return None

    def loss_weight(self, number: int) -> float:
        """This rank's weight in a step that was fetched: 1, unless the ranks have unequal numbers of rows."""
        return 1.0

    def fingerprint(self) -> Fingerprint | None:
        """Ints and strings that identify the data, with its size under "samples". They are compared on resume."""
        return None

    def progress(self, consumed: int) -> tuple[int | None, int | None]:
        """For `restrike inspect`: its own epoch, and the samples that all ranks have consumed. None where unknown."""
        return None, None

    def sample_indices(self, batch: Any) -> list[int] | None:
        """The places of a batch's rows in the data, for prediction writers."""
        return None

    def close(self) -> None:
        """Stop threads and workers. `state_dict` and `start` still work afterwards."""

    @classmethod
    def sharded(cls, loader: Loader, shard: Shard, *, stage: str, device: torch.device | None) -> object:
        """One rank's loader, whose batches may go straight to `device`. It must not shard a loader twice."""
        return loader

    @classmethod
    def batch_size(cls, loader: Loader) -> int | None:
        """The rows in a batch, if `rebatched` can change them. Otherwise a plugin has to join whole batches."""
        return None

    @classmethod
    def num_samples(cls, loader: Loader) -> int | None:
        """The samples in an epoch. It is asked only of a loader with a `batch_size`."""
        return None

    @classmethod
    def rebatched(cls, loader: Loader, batch_size: int, *, drop_last: bool) -> object:
        raise NotImplementedError(f"{cls.__name__} defines batch_size(), so it needs rebatched() too.")


def check_layout(name: str, saved: Layout, present: Layout, reason: str) -> None:
    if saved != present:
        raise ResumeError(f"{name} had {saved} and now has {present}. {reason}")


_SOURCES: dict[type | str, type[Source[Any]]] = {}


def register_source(*loader_types: type | str) -> Callable[[SourceType], SourceType]:
    """A class decorator: this `Source` reads loaders of these types and of their subclasses.

    For example:

        @register_source("my_package.loaders.Crops")
        class CropSource(Source): ...

    Args:
        *loader_types: Classes, or their paths as "module.Class", which spares importing the library.
    """
    if not loader_types or not all(isinstance(each, type | str) for each in loader_types):
        raise TypeError(f"register_source got {loader_types!r}. Pass the loader's class: @register_source(MyLoader).")

    def register(source: SourceType) -> SourceType:
        if not (isinstance(source, type) and issubclass(source, Source)):
            raise TypeError(f"register_source decorates a subclass of Source, and got {source!r}.")
        _SOURCES.update(dict.fromkeys(loader_types, source))
        return source

    return register


def source_type(loader: object) -> type[Source[Any]]:
    """The source registered for the nearest of the loader's classes. One is always registered for `object`."""
    keys = (key for base in type(loader).__mro__ for key in (base, f"{base.__module__}.{base.__qualname__}"))
    return next(_SOURCES[key] for key in keys if key in _SOURCES)


def is_registered(loader: object) -> bool:
    """Whether the loader has a source of its own, rather than the one for any iterable."""
    return source_type(loader) is not _SOURCES[object]
