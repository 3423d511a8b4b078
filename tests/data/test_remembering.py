"""Which of a user's transforms may keep something between calls."""

from collections import deque
from functools import partial
from types import SimpleNamespace

import pytest

from restrike.data.sources.remembering import users_code_remembers

REST, SETTINGS, count = [], {"size": 3}, 0


def in_a_global(rows):
    REST.extend(rows)


def counts(rows):
    global count
    count += 1


def in_a_default(rows, rest=deque()):  # noqa: B006
    rest.append(rows)


def in_an_argument(rows, rest):
    rest[0] = rows


def in_a_closure():
    rest = None

    def transform(rows):
        nonlocal rest
        rest = rows

    return transform


def in_locals(rows):
    rest, size = [], 0

    def add(row):
        nonlocal size
        size += 1
        rest.append(row)

    rows["labels"] = [add(row) for row in rows["id"]]


class Data:
    def __init__(self):
        self.rest = []

    def setup(self):
        self.size = SETTINGS["size"]

    def cut(self, rows):
        return rows[: self.size]

    def pack(self, rows):
        self.rest.append(self.cut(rows))

    def cutting(self):
        return lambda rows: self.cut(rows)

    def packing(self):
        return lambda rows: self.pack(rows)


REMEMBERING = {
    "global list": in_a_global,
    "global counter": counts,
    "called function": lambda rows: in_a_global(rows),
    "default": in_a_default,
    "partial": partial(in_an_argument, rest=[None]),
    "closure": in_a_closure(),
    "method": Data().pack,
    "method in a lambda": Data().packing(),
}
PURE = {
    "locals": in_locals,
    "reads a global": lambda rows: rows[: SETTINGS["size"]],
    "pure method": Data().cut,
    "pure method in a lambda": Data().cutting(),
    "built-in": len,
}


@pytest.mark.parametrize("name", [*REMEMBERING, *PURE])
def test_transforms(name):
    stage = SimpleNamespace(function={**REMEMBERING, **PURE}[name])
    assert users_code_remembers(stage) == (name in REMEMBERING)
