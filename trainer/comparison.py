"""Compares two nested values bit for bit, for `restrike diff` and for `restrike check-resume`."""

import struct
from collections.abc import Callable, Iterator

Keys = tuple[str, ...]  # the way from the top to a member
Container = tuple[str, dict[object, object]]  # its kind and its members
ABSENT = object()  # stands for a member that only the other value has


def _unpack_dict(keys: Keys, value: object) -> Container | None:
    return ("dict", value) if isinstance(value, dict) else None


def unequal_members(
    first: object,
    second: object,
    *,
    unpack: Callable[[Keys, object], Container | None] = _unpack_dict,
    ignore: Callable[[Keys], bool] = lambda _: False,
) -> Iterator[tuple[Keys, object, object]]:
    """Each place where they differ and the two values there, in the order of `first`.

    Two containers of one kind are compared member by member. `unpack` gives None for what is no container.
    """
    waiting: list[tuple[Keys, object, object]] = [((), first, second)]
    visited = {}  # objects may refer to each other in a circle; holding them keeps their ids unique
    while waiting:
        keys, one, other = waiting.pop()
        if ignore(keys) or (id(one), id(other)) in visited:
            continue
        left, right = unpack(keys, one), unpack(keys, other)
        if left and right and left[0] == right[0]:
            visited[id(one), id(other)] = (one, other)
            ours, theirs = _by_name(left[1]), _by_name(right[1])
            for name in reversed(ours | theirs):
                waiting.append(((*keys, name[0]), ours.get(name, ABSENT), theirs.get(name, ABSENT)))
        elif type(one) is not type(other) or _bits(one) != _bits(other):
            yield keys, one, other


def _by_name(members: dict[object, object]) -> dict[tuple[str, int | None], object]:
    """Keys are matched by their text. Those with the same text, such as 1 and "1", are matched by their position."""
    named: dict[tuple[str, int | None], object] = {}
    for position, (key, value) in enumerate(members.items()):
        named[str(key), position if (str(key), None) in named else None] = value
    return named


def _bits(value: object) -> object:
    return struct.pack("d", value) if isinstance(value, float) else value  # NaN equals itself, and 0.0 is not -0.0
