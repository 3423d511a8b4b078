"""A pass over any iterable, recorded so that another process can run it again to the same point."""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice, repeat
from typing import TypedDict, TypeVar

from restrike.data.sources import random_state
from restrike.data.sources.attributes import Attributes, AttributeState
from restrike.data.sources.changes import same
from restrike.data.sources.torch_compat import stop_iterator

# Iterators over items that already exist draw no random numbers, so they need no stream of their own.
_CONTAINER_ITERATORS: tuple[type, ...] = (type(iter([])), type(iter(())), type(iter(range(0))), type(iter(deque())))
_CHANGES = "changes"  # the part of an `AttributeState` that holds all but generators and own states
Item = TypeVar("Item")
# An iterator, and whether it may use the global generators after its first item. Isolating that has a cost.
Pass = tuple[Iterator[object], bool]


class PassOrigin(TypedDict):
    """The state of the generators and of the loader just before the pass was opened."""

    random: random_state.RandomState
    attributes: AttributeState


class ReplayState(TypedDict):
    epoch: int
    origin: PassOrigin | None
    attempts: int
    ended: bool
    consumed: int


class Replay:
    """The first item draws from the global generators, as it would without us: that is where most shuffles happen.

    Later items draw from a private stream, since on the global one their draws would interleave with the model's.
    """

    def __init__(self, open_pass: Callable[[], Pass], attributes: Attributes, epoch: int) -> None:
        self._open_pass = open_pass
        self._attributes = attributes
        self._epoch = epoch
        self._origin: PassOrigin | None = None
        self._iterator: Iterator[object] | None = None
        self._stream: random_state.Stream | None = None
        self._ahead: deque[object] = deque()
        self.attempts = 0  # calls of `next` on the iterator, the one that found its end included
        self._ended = False
        self.position = 0

    @property
    def awaits_rerun(self) -> bool:
        return self._iterator is None and self._origin is not None

    def __iter__(self) -> "Replay":
        return self

    def __next__(self) -> object:
        if self._iterator is None:
            self.rerun()
        item = self._ahead.popleft() if self._ahead else self._draw()
        self.position += 1
        return item

    def state_dict(self, consumed: int) -> ReplayState:
        return {
            "epoch": self._epoch,
            "origin": self._origin,
            "attempts": self.attempts,
            "ended": self._ended,
            "consumed": consumed,
        }

    def load_state_dict(self, state: ReplayState) -> None:
        self._epoch, self._origin = state["epoch"], state["origin"]
        self.attempts, self._ended, self.position = state["attempts"], state["ended"], state["consumed"]

    def rerun(self, watched: Callable[[Iterator[object]], Iterator[object]] = iter) -> None:
        """Draw all that the saved run drew, and keep what it had not consumed."""
        if self._origin is None:
            return
        present = self._attributes.capture()
        self._attributes.restore(self._origin["attributes"])
        was_partial = _CHANGES not in self._origin["attributes"]  # before 0.1.3, fewer were saved
        if was_partial:
            self._origin = {**self._origin, "attributes": self._attributes.capture()}
        with random_state.Stream(self._origin["random"]):
            items = watched(islice(self._open(), self.attempts))
            first = list(islice(items, 1))
        with self._stream or random_state.Stream(self._origin["random"]):
            self._ahead.extend(first[self.position :])
            self._ahead.extend(islice(items, max(self.position - 1, 0), None))
        if was_partial:  # what the file lacks is best left as this pass has made it
            present = _merged(self._origin["attributes"], present, self._attributes.capture())
        self._attributes.restore(present)

    def close(self) -> None:
        stop_iterator(self._iterator)
        self._iterator = None
        self._ahead.clear()

    def _draw(self) -> object:
        if self._ended:
            raise StopIteration
        self.attempts += 1
        try:
            if self._iterator is None:
                self._origin = {"random": random_state.capture(), "attributes": self._attributes.capture()}
                return next(self._open())
            if self._stream is None:
                return next(self._iterator)
            with self._stream:
                return next(self._iterator)
        except StopIteration:
            self._ended = True
            raise

    def _open(self) -> Iterator[object]:
        assert self._origin is not None
        self._iterator, draws_later = self._open_pass()
        if draws_later:
            self._stream = random_state.Stream.branched(self._origin["random"], self._epoch)
        return rest_of(self._iterator)


def _merged(start: AttributeState, first: AttributeState, second: AttributeState) -> AttributeState:
    """What `first` has changed since `start`, and for the rest what `second` has."""
    kept = {key: value for key, value in first.items() if not same(value, start.get(key))}
    merged = {key: value for key, value in second.items() if key in first or key not in start} | kept
    if _CHANGES in start:
        merged[_CHANGES] = _merged(start[_CHANGES], first[_CHANGES], second[_CHANGES])
    return merged


def may_draw(iterator: Iterator[object]) -> bool:
    return not isinstance(iterator, _CONTAINER_ITERATORS)


def rest_of(iterator: Iterator[Item]) -> Iterator[Item]:
    """Hides the iterator's own `__iter__`, which in hand-written ones often starts the pass again."""
    return map(next, repeat(iterator))
