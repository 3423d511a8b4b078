"""In a worker, seeds the generators of a map-style data set and of its collate function anew for each batch."""

import functools
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import Dataset, get_worker_info

from restrike.data.errors import warn_resume
from restrike.data.sources import methods, random_state, sequences
from restrike.data.sources.changes import same
from restrike.data.sources.kinds import SCALARS, attributes_of, is_blank, length_of, members_of
from restrike.data.sources.long_collections import LONG
from restrike.data.sources.parts import Found, Reach, Search, owner_roots
from restrike.data.sources.random_state import Generator

Groups = dict[int | str, list[Generator]]  # by the number or the path that a group's seed is derived from

_CACHED = functools.cached_property
_seedings: "weakref.WeakValueDictionary[int, BatchSeeding]" = weakref.WeakValueDictionary()


def generator_groups(dataset: object, *, only_near: bool = False) -> Groups:
    """With `only_near`, those that 0.1.2 and earlier seeded."""
    return _groups(_search(dataset, None), only_near=only_near)


def has_far_generators(dataset: object, collate: object) -> bool:
    """Whether there are any that 0.1.2 and earlier did not seed."""
    search = _search(dataset, collate)
    seeded = {id(generator) for group in _groups(search, only_near=True).values() for generator in group}
    return any(id(one.value) not in seeded for one in search.generators)


class BatchSeeding:
    """Takes the place of a loader's `collate_fn`, which is how it gets to the workers.

    Args:
        collate: The loader's own `collate_fn`.
        batched: Whether an index is a list of samples.
        only_near: Seed only what 0.1.2 did, for a run that it began.
    """

    def __init__(self, collate: Callable[[Any], object], *, batched: bool, only_near: bool) -> None:
        self._collate, self._batched, self._only_near = collate, batched, only_near
        self._groups: Groups | None = None
        self._places: list[_Place] = []
        self._unseeded: list[tuple[Found, object]] = []  # with their states before this worker's first batch
        self._task: tuple[object, int] | None = None
        self._token = id(self)
        _seedings[self._token] = self

    def __setstate__(self, state: dict[str, object]) -> None:  # in a spawned worker
        vars(self).update(state)
        _seedings[self._token] = self

    def task(self, index: object, seed: int) -> object:
        """What to send to a worker in place of `index`."""
        return _Task(self._token, index, seed)

    def __call__(self, samples: object) -> object:
        batch = self._collate(samples)
        # A generator that this batch made was not seeded for it. Which batch is a worker's first changes on resume.
        while self._task is not None and self._takes_new_generators():
            self.begin(*self._task)
            batch = self._collate(self._fetch(self._task[0]))
        if self._unseeded:
            self._warn_of_unseeded()
        return batch

    def begin(self, index: object, seed: int) -> None:
        if self._groups is None:
            search = _search(_dataset(), self._collate)
            self._places = [] if self._only_near else _places(search)
            self._groups = _groups(search, only_near=self._only_near)
            self._unseeded = [(one, sequences.get_state(one.value)) for one in sequences.found_by(search)]
        self._task = index, seed
        random_state.seed_all(seed)
        for name, generators in self._groups.items():
            for generator in generators:
                random_state.reseed(generator, random_state.mix(seed, name))

    def _warn_of_unseeded(self) -> None:
        moved = [one.path for one, first in self._unseeded if not same(sequences.get_state(one.value), first)]
        self._unseeded = []
        if moved and getattr(get_worker_info(), "id", None) == 0:
            warn_resume(
                f"Each worker draws from its own copy of {moved[0].lstrip('.')}, which is neither seeded for each "
                "batch nor saved, so a resume inside an epoch is not bit for bit. Draw from a Generator instead."
            )

    def _fetch(self, index: Any) -> object:
        dataset = _dataset()
        if not self._batched:
            return dataset[index]
        fetch_all = getattr(dataset, "__getitems__", None)
        return fetch_all(index) if fetch_all else [dataset[one] for one in index]

    def _takes_new_generators(self) -> bool:
        changed = [place for place in self._places if place.mark != place.present_mark()]
        if not changed:
            return False
        assert self._groups is not None
        known = {id(generator) for group in self._groups.values() for generator in group}
        new: list[Found] = []
        for place in changed:
            value = attributes_of(place.owner).get(place.name)
            search = Search(Found(value, place.path, reach=Reach.HELPERS))
            made = [one for one in search.generators if id(one.value) not in known]
            paths = {one.path for one in made}
            # One that is made again and again gets its seed from the user's code.
            if paths & place.made or not (search.generators or is_blank(value)):
                self._places.remove(place)
                continue
            place.mark, place.made = place.present_mark(), place.made | paths
            new += made
        self._groups.update(_by_path(new))
        return bool(new)


@dataclass(eq=False)
class _Place:
    """An attribute in which loading a batch may put a new generator."""

    owner: object
    name: str
    path: str
    mark: object = None
    made: frozenset[str] = frozenset()

    def present_mark(self) -> object:
        value = attributes_of(self.owner).get(self.name)
        if isinstance(value, list | dict):
            length = length_of(value)
            return length, list(map(id, members_of(value))) if length <= 16 * LONG else None
        return None if type(value) in SCALARS else id(value)


class _Task:
    """Unpickles as the bare index, and seeds the worker that unpickles it, just before that loads the batch.

    So `get_worker_info().dataset` is still the user's object rather than a wrapper.
    """

    def __init__(self, *arguments: object) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[object, ...]:
        return _begin, self._arguments


def _begin(token: int, index: object, seed: int) -> object:
    _seedings[token].begin(index, seed)
    return index


def _dataset() -> Dataset[object]:
    worker = get_worker_info()
    assert worker is not None
    return worker.dataset


def _search(dataset: object, collate: object) -> Search:
    bound_to = getattr(collate, "__self__", None)
    model = {".model": bound_to} if hasattr(type(bound_to), "training_step") else {}
    collate_root = Found(collate, ".collate_fn", reach=Reach.HELPERS)
    return Search(Found(dataset, "", True), collate_root, *owner_roots(model, Reach.HELPERS), owners=model)


def _places(search: Search) -> list[_Place]:
    holding = {(one.parent, one.attribute) for one in search.generators}
    places = []
    for part in search.parts:
        own, cls = attributes_of(part.owner), type(part.owner)
        if not methods.methods_of(cls):
            continue
        assigned = {name for names in methods.assignments(cls).values() for name in names}
        assigned |= {name for base in cls.__mro__ for name, one in vars(base).items() if type(one) is _CACHED}
        containers = {name for name, value in own.items() if type(value) is not tuple and not name.startswith("__")}
        containers = {name for name in containers if issubclass(type(own[name]), list | dict)}
        for name in sorted(assigned | containers):
            if is_blank(own.get(name)) or (part, name) in holding:
                places.append(place := _Place(part.owner, name, f"{part.path}.{name}"))
                place.mark = place.present_mark()
    return places


def _groups(search: Search, *, only_near: bool) -> Groups:
    """Generators in equal states are one group.

    A data set keeps such generators in step on purpose, for example to flip an image and its mask alike.
    """
    near = [one for one in search.generators if one.reach is Reach.NEAR]
    names: dict[bytes, int | str] = {random_state.state_key(one.value): number for number, one in enumerate(near)}
    if not only_near:
        for path, (generator, *_) in _by_path([*search.generators, *search.hidden_generators()]).items():
            names.setdefault(random_state.state_key(generator), path)
    groups: Groups = {name: [] for name in names.values()}
    candidates = [*search.generators, *search.hidden_generators()] if names else []
    for generator in {id(one.value): one.value for one in candidates}.values():
        if (name := names.get(random_state.state_key(generator))) is not None:
            groups[name].append(generator)
    return groups


def _by_path(found: Iterable[Found]) -> Groups:
    """Groups of equal generators, each under the path of its first."""
    groups: dict[bytes, tuple[str, list[Generator]]] = {}
    for one in found:
        groups.setdefault(random_state.state_key(one.value), (one.path, []))[1].append(one.value)
    named: Groups = {}
    for path, generators in groups.values():  # closures made by one function have the same path
        named[f"{path} {len(named)}" if path in named else path] = generators
    return named
