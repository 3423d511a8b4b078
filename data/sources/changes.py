"""Watches a value from when it is first seen, and describes it later by how it has changed."""

import copy
import math
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Sequence
from typing import Any, TypedDict, TypeGuard, TypeVar

import numpy as np
import torch

from restrike.data.sources.devices import devices_of, map_leaves, on_devices
from restrike.data.sources.kinds import SCALARS, is_exactly, members_of

T = TypeVar("T")
Array = np.ndarray | torch.Tensor
MIB = 2**20
_PLAIN_CONTAINERS = (list, tuple, deque, set, dict, OrderedDict, Counter, defaultdict)
_SMALL = MIB  # up to here a container is copied, compared and saved whole
_SMALL_ARRAY = 16 * MIB
_PROBES = 2048  # members of a long collection that are watched for changes inside them


class Change(TypedDict, total=False):
    in_place: bool  # the first object was changed, and not replaced
    value: object  # the whole value; all keys below are other ways to give it
    devices: list[str]
    first: int  # a checksum of the first value, on which the keys below build
    order: np.ndarray | None  # of a collection: the first place of each member
    members: dict[int, "Change"]  # by first place
    places: np.ndarray  # of an array: the elements that differ
    elements: Array


class NotSaved(Exception):
    """The value has changed, and is too large to be saved."""


class OtherStart(Exception):
    """The change was made to another first value than this one."""


class Watch:
    """For a value that is small enough to be copied. No more than `limit` bytes are saved."""

    def __init__(self, value: Any, limit: int, budget: int) -> None:
        self.original, self._limit, self._budget = value, limit, budget
        self._first = self._remember(value)

    def change(self, now: object) -> Change | None:
        """None if there is none, or if the value is no longer plain data."""
        return None if same(now, self._first) else self._whole(now)

    def restored(self, now: object, change: Change | None) -> object:
        """The value that `change` describes, or with None the first one. Where it can, it changes `now` itself."""
        try:
            if same(self.change(now), change):
                return now
        except NotSaved:
            if change is None:
                return now
        if change is None or "value" not in change:
            return self._rebuilt(change or Change(in_place=True))
        value = _copied(change["value"])
        if "devices" in change:
            value = on_devices(value, change["devices"])
        is_shared = isinstance(now, torch.Tensor) and now is self.original and now.is_shared()
        return self._overwrite(value) if change.get("in_place", is_shared) else value

    def _remember(self, value: object) -> object:
        return _copied(value)

    def _rebuilt(self, change: Change) -> object:
        if "first" in change:
            raise OtherStart
        return self._overwrite(_copied(self._first))

    def _whole(self, now: object) -> Change | None:
        size = size_of(now, self._limit)
        if math.isinf(size):
            return None
        if size > self._limit:
            raise NotSaved
        change = Change(value=_copied(now), in_place=now is self.original)
        if not _is_flat(now) and set(devices := devices_of(now)) - {"cpu"}:
            change["devices"] = devices
        return change

    def _overwrite(self, value: Any) -> object:
        """Other objects, and workers through shared memory, may hold the original too."""
        target = self.original
        if type(target) is not type(value):
            return value
        if isinstance(target, list | deque | set | dict):
            target.clear()
            (target.extend if isinstance(target, list | deque) else target.update)(value)
        elif _is_array(target) and (target.shape, target.dtype) == (value.shape, value.dtype) and _is_writable(target):
            target[...] = value
        else:
            return value
        return target


class _ArrayWatch(Watch):
    """Saves only the elements that differ, if those are few."""

    _first: Any  # an array or a tensor, as the value is

    def change(self, now: Any) -> Change | None:
        first = self._first
        if type(now) is not type(first) or (now.shape, now.dtype) != (first.shape, first.dtype):
            return self._whole(now)
        differs = (now != first).reshape(-1)
        differs = differs.cpu().numpy() if isinstance(differs, torch.Tensor) else differs
        if np.count_nonzero(differs) > len(differs) // 4:
            return self._whole(now)
        if not len(places := np.flatnonzero(differs)):
            return None
        elements = now.reshape(-1)[places]
        return Change(in_place=now is self.original, first=checksum(first), places=places, elements=elements)

    def _rebuilt(self, change: Change) -> object:
        if change.get("first", checksum(self._first)) != checksum(self._first):
            raise OtherStart
        flat = _copied(self._first).reshape(-1)
        if "places" in change:
            elements = change["elements"]
            flat[change["places"]] = elements.to(flat.device) if isinstance(elements, torch.Tensor) else elements
        value = flat.reshape(self._first.shape)
        return self._overwrite(value) if change["in_place"] else value


class _DataWatch(Watch):
    """For an array that is taken to be data. A few of its elements are watched, to tell if that is wrong."""

    original: Array

    def _remember(self, value: object) -> int:
        return checksum(self.original)

    def change(self, now: object) -> Change | None:
        if now is self.original and checksum(self.original) != self._first:
            raise NotSaved
        return None


class _CollectionWatch(Watch):
    """Copies no member. A collection in another order is saved as that order."""

    original: list[object] | tuple[object, ...] | deque[object] | dict[object, object]
    _first: list[object]

    def _remember(self, value: object) -> list[object]:
        members = members_of(value)
        self._keys = list(value) if isinstance(value, dict) else []
        places = _spread(len(members), max(_PROBES * self._budget // _SMALL, 16))
        self._sees_all = len(places) == len(members)
        places = [place for place in places if not _is_constant(members[place])]
        share = max(self._budget // (len(places) or 1), 1024)
        inner = {place: watch(members[place], self._limit, budget=share) for place in places}
        self._inner = {place: one for place, one in inner.items() if one and not _is_table(one.original)}
        self._start = checksum(members)
        self._latest: tuple[list[object], np.ndarray | None] = (members, None)
        return members

    def change(self, now: object) -> Change | None:
        if type(now) is not type(self.original) or (isinstance(now, dict) and list(now) != self._keys):
            return self._whole(now)
        inner = {place: change for place, one in self._inner.items() if (change := one.change(one.original))}
        if inner and not self._sees_all:
            return self._whole(now)
        members = now if type(now) is list else members_of(now)
        if not _are_same_members(members, self._latest[0]):
            unchanged = _are_same_members(members, self._first)
            # Integers are as small as their order, and then do not depend on the first value.
            order = None if unchanged or _are_integers(members) else _order(self._first, members)
            if order is None and not unchanged:
                return self._whole(now)
            self._latest = (list(members), order)
        if self._latest[1] is None and not inner:
            return None
        return Change(in_place=now is self.original, first=self._start, order=self._latest[1], members=inner)

    def _whole(self, now: object) -> Change | None:
        change = super()._whole(now)
        # Where a member has changed, the original is the only record of what that was.
        return change and {**change, "in_place": change["in_place"] and not self._inner}

    def _rebuilt(self, change: Change) -> object:
        if change.get("first", self._start) != self._start:
            raise OtherStart
        members = list(self._first)
        for place, one in self._inner.items():
            members[place] = one.restored(one.original, change.get("members", {}).get(place))
        if (order := change.get("order")) is not None:
            members = list(map(members.__getitem__, order.tolist()))
        if isinstance(self.original, tuple):
            return tuple(members)
        value = self.original.copy()
        value.clear()
        if isinstance(value, dict):
            value.update(dict(zip(self._keys, members, strict=True)))
        else:
            value.extend(members)
        return self._overwrite(value) if change["in_place"] else value


def watch(value: object, limit: int, *, is_data: bool = False, budget: int = _SMALL) -> Watch | None:
    """None for what is neither plain data nor a collection. About `budget` bytes of a collection are copied."""
    size = size_of(value, budget)
    if _is_array(value) and not math.isinf(size):
        if is_data or size > limit:
            return _DataWatch(value, limit, budget)
        return (Watch if size <= _SMALL_ARRAY else _ArrayWatch)(value, limit, budget)
    if size <= budget or (type(value) is set and _is_flat(value)):
        return Watch(value, limit, budget)
    return (
        _CollectionWatch(value, limit, budget) if type(value) in _PLAIN_CONTAINERS and type(value) is not set else None
    )


def size_of(value: Any, most: float, depth: int = 6) -> float:
    """Roughly the bytes in plain data, counted only until they exceed `most`. Infinite for anything else."""
    if type(value) in SCALARS or isinstance(value, np.number):
        return 8
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value.nbytes
    if type(value) is torch.Tensor and not value.requires_grad and value.layout is torch.strided and not value.is_meta:
        return value.numel() * value.element_size()
    if depth == 0 or type(value) not in _PLAIN_CONTAINERS:
        return math.inf
    if 8 * len(value) > most or _is_flat(value):
        return 8 * len(value)
    if getattr(value, "default_factory", None) not in (None, list, set, dict, int, float):
        return math.inf
    total = 0.0
    for member in (list(value), *value.values()) if isinstance(value, dict) else value:
        # Tables inside a container are samples or ready-made batches.
        total += math.inf if _is_table(member) else 64 + size_of(member, most - total, depth - 1)
        if total > most:
            break
    return total


def same(left: Any, right: Any) -> bool:
    if left is right:
        return True
    if type(left) is not type(right):
        return False
    if isinstance(left, np.ndarray):
        return np.array_equal(left, right)
    if isinstance(left, torch.Tensor):
        return torch.equal(left.cpu(), right.cpu())
    if isinstance(left, dict):
        return list(left) == list(right) and all(map(same, left.values(), right.values()))
    if isinstance(left, list | tuple | deque) and not (_is_flat(left) and _is_flat(right)):
        return len(left) == len(right) and all(map(same, left, right))
    return bool(left == right)


def _is_array(value: object) -> TypeGuard[Array]:
    return type(value) in (np.ndarray, torch.Tensor)


def _is_table(value: object) -> bool:
    return isinstance(value, np.ndarray | torch.Tensor) and value.ndim > 1


def _is_writable(array: Array) -> bool:
    return array.flags.writeable if isinstance(array, np.ndarray) else array.is_contiguous()


def _is_flat(value: object) -> bool:
    return is_exactly(value, list, tuple, set) and set(map(type, value)) <= SCALARS


def _is_constant(value: object) -> bool:
    return type(value) in SCALARS or (type(value) is tuple and _is_flat(value))


def _copied(value: T) -> T:
    if _is_flat(value):
        return copy.copy(value)
    return map_leaves(value, lambda leaf: leaf if type(leaf) in SCALARS else copy.deepcopy(leaf))


def _spread(size: int, count: int) -> Sequence[int]:
    """All places, or the first ones and some from everywhere."""
    return range(size) if size <= count else sorted({*range(count // 8), *range(0, size, size // count + 1), size - 1})


def checksum(value: Array | list[object]) -> int:
    """Of some elements of an array, or of some plain members of a list."""
    if isinstance(value, list):
        members = [value[place] for place in _spread(len(value), 64)]
        return zlib.crc32(repr([len(value), *filter(_is_constant, members)]).encode(errors="replace"))
    places = np.unravel_index(np.array(_spread(math.prod(value.shape), _PROBES), dtype=np.int64), value.shape or (1,))
    return zlib.crc32(repr(value.reshape(value.shape or (1,))[places].tolist()).encode())


def _are_same_members(left: list[object], right: list[object]) -> bool:
    try:
        return left == right  # compares only those that are not the same object
    except (ValueError, RuntimeError, TypeError):  # arrays have no single truth value
        return False


def _order(first: list[object], members: list[object]) -> np.ndarray | None:
    """The place in `first` of each member; None if one is not there."""
    known, wanted = _addresses(first), _addresses(members)
    if not len(known):
        return None
    by_id, wanted_by_id = np.argsort(known), np.argsort(wanted)  # a search for sorted values is much quicker
    order = np.empty(len(wanted), np.min_scalar_type(len(known)))
    known, wanted = known[by_id], wanted[wanted_by_id]
    if not np.array_equal(known, wanted):  # not merely shuffled
        places = np.searchsorted(known, wanted).clip(max=len(known) - 1)
        if not np.array_equal(known[places], wanted):
            return None
        by_id = by_id[places]
    order[wanted_by_id] = by_id
    return order


def _addresses(members: list[object]) -> np.ndarray:
    """Several times quicker than calling `id` on each."""
    return np.frombuffer(np.fromiter(members, object, len(members)).tobytes(), np.uintp)


def _are_integers(members: list[object]) -> bool:
    return bool(members) and type(members[0]) is int and set(map(type, members)) == {int}
