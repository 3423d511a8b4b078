"""Grain's data sets, loaders and iterators. Their position is the `get_state` of an iterator."""

from collections.abc import Iterator
from typing import Any

from restrike.data.sources.dataset_generators import generator_groups
from restrike.data.sources.elastic import Elastic, GrainIterator
from restrike.data.sources.own_state import class_names
from restrike.data.sources.protocol import Shard, UnusableState
from restrike.data.sources.stateful import StatefulSource, StatefulState


def has_grain_state(loader: object) -> bool:
    """False too for an iterable with a generator in one of its transforms, which no iterator's state holds."""
    is_grain = any(name.startswith("grain.") for name in class_names(loader))
    return is_grain and (isinstance(loader, Iterator) or not generator_groups(loader))


class GrainSource(StatefulSource):
    kind = "Grain loader"

    def __init__(self, loader: object, name: str, shard: Shard) -> None:
        super().__init__(_WithState(loader), name, shard, searched=False)
        self._always_goes_on = self.supports_resharding

    def load_state_dict(self, state: StatefulState, *, finished: bool) -> int:
        if finished and not isinstance(self.loader.grain, Iterator):  # a data set begins each pass anew
            return state["consumed"]
        return super().load_state_dict(state, finished=finished)

    def origin(self, consumed: int) -> object:
        self._end_resumed_pass()
        return {"iterator": self.loader.state_dict() if isinstance(self.loader.grain, Iterator) else None}

    def load_origin(self, origin: Any) -> None:
        self._restored = False
        self.loader.load_state_dict(origin["iterator"])

    def _elastic_of(self, loader: object) -> Elastic:
        return GrainIterator(loader, self.name, self.shard.count)


class _WithState:
    """Gives the latest iterator's state the usual two methods."""

    def __init__(self, grain: Any) -> None:
        self.grain = grain
        self._iterator: Any = grain if isinstance(grain, Iterator) else None
        self._loaded = False

    def __len__(self) -> int:
        return len(self.grain)

    def __iter__(self) -> Iterator[object]:
        if not self._loaded:
            self._iterator = iter(self.grain)
        self._loaded = False
        return self._iterator

    def state_dict(self) -> object:
        return None if self._iterator is None else self._iterator.get_state()

    def load_state_dict(self, state: object) -> None:
        self._loaded = False
        if state is not None:
            self._iterator = iter(self.grain)
            try:
                self._iterator.set_state(state)
            except ValueError as error:  # it compares the `repr` of the data, which may hold an address
                raise UnusableState(f"Grain refuses its state: {str(error).splitlines()[0]}") from error
            self._loaded = True
