"""Counters and orders in a loader's attributes resume, at a cost that follows the state and not the data."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset, Sampler

from restrike.data.sources import attributes, changes
from restrike.state import encoding
from support import sweeps
from support.hidden import EACH_BATCH, Traces, assert_resumes
from support.runs import run

BETWEEN_EPOCHS = {"hooks": ["on_train_epoch_end"], "max_epochs": 4}


class Stage:
    def __init__(self):
        self.epoch = 0

    def run(self, rows):
        self.epoch += 1
        return [row + self.epoch for row in rows]


class SlotStage:
    __slots__ = ("epoch",)
    __init__, run = Stage.__init__, Stage.run


class ClassDefaultStage:
    epoch, run = 0, Stage.run


class Staged(IterableDataset):
    def __init__(self, copies):
        self.stages = {"main": [kind() for kind in (Stage, SlotStage, ClassDefaultStage) * copies]}

    def __iter__(self):
        rows = range(4)
        for stage in self.stages["main"]:
            rows = stage.run(rows)
        return iter(rows)


@pytest.mark.parametrize("copies", [1, 90])
def test_counters_on_a_streams_stages(copies, tmp_path):
    assert_resumes(partial(Traces, lambda: DataLoader(Staged(copies), 2)), tmp_path, [0], **BETWEEN_EPOCHS)


class BeginsBlank(IterableDataset):
    def __init__(self):
        self.epoch, self.backwards, self.order, self.left = None, False, None, None
        self.size = self.rows = None  # lazy set-up, of which no part may come back

    def open(self):
        if self.size is None:
            self.rows = torch.arange(8).reshape(4, 2)
            self.size = len(self.rows) - 2

    def __iter__(self):
        self.open()
        self.epoch = self.epoch + 1 if self.epoch is not None else 0
        self.passes = getattr(self, "passes", 0) + 1
        self.backwards = not self.backwards
        if self.order is None:
            self.order = list(range(9))
        random.shuffle(self.order)
        for row in self.rows[: self.size]:
            if not self.left:
                self.left = list(range(5))
            yield self.epoch, self.passes, self.backwards, list(self.order), self.left.pop(), row


def test_state_that_begins_as_none_as_a_flag_or_not_at_all(tmp_path):
    module = partial(Traces, lambda: DataLoader(BeginsBlank()))
    assert_resumes(module, tmp_path, [0], **BETWEEN_EPOCHS)
    unbroken = run(module, tmp_path, **EACH_BATCH)
    for path, done in (unbroken.saves[number] for number in (0, 3)):
        assert run(module, tmp_path, resume=path, most=0, **EACH_BATCH).trace == unbroken.trace[done:]


class Shards:
    """Without its rows, the number of the open shard must not come back."""

    def __init__(self):
        self.number, self.rows = -1, None

    def read(self, number):
        if number != self.number:
            self.number, self.rows = number, torch.full((2, 2), number)
        return self.rows


class Cached(IterableDataset):
    def __init__(self):
        self.shards = Shards()

    def __iter__(self):
        return iter(self.shards.read(0))


def test_a_helpers_cache_is_filled_again(tmp_path):
    assert_resumes(partial(Traces, lambda: DataLoader(Cached(), 2)), tmp_path, [0], **BETWEEN_EPOCHS)


class Rows(IterableDataset):
    def __init__(self, shuffles, first=0):
        self.rows, self.shuffles = [(f"images/{number}.jpg", number) for number in range(first, 20_000)], shuffles

    def __iter__(self):
        if self.shuffles:
            random.shuffle(self.rows)
        return (number for _, number in self.rows[:4])


@pytest.mark.parametrize(("shuffles", "most_bytes"), [(False, 100_000), (True, 200_000)])
def test_a_long_list_is_saved_as_its_order_or_not_at_all(shuffles, most_bytes, tmp_path):
    module = partial(Traces, lambda: DataLoader(Rows(shuffles), 2))
    unbroken = assert_resumes(module, tmp_path, [0], **BETWEEN_EPOCHS)
    assert unbroken.saves[-1][0].stat().st_size < most_bytes  # the names alone have 300,000


def test_an_order_is_not_put_on_other_rows(tmp_path):
    path, _ = run(partial(Traces, lambda: DataLoader(Rows(True), 2)), tmp_path, **BETWEEN_EPOCHS).saves[0]
    resumed = run(partial(Traces, lambda: DataLoader(Rows(True, 1), 2)), tmp_path, resume=path, **BETWEEN_EPOCHS)
    assert "Rows.rows is not restored" in resumed.warnings[0]


class InPlace(Sampler):
    def __init__(self, size):
        self.order, self.rng = np.arange(size), np.random.default_rng(0)

    def __len__(self):
        return 4

    def __iter__(self):
        self.rng.shuffle(self.order[:100])
        return iter(self.order[:4].tolist())


@pytest.mark.parametrize("size", [2**21 + 1, sweeps.slow(34_000_000)])
def test_a_large_array_is_saved_as_the_elements_that_changed(size, tmp_path):
    module = partial(Traces, lambda: DataLoader(range(100), 2, sampler=InPlace(size)))
    assert assert_resumes(module, tmp_path, [3], max_epochs=3).saves[-1][0].stat().st_size < 100_000


class Table(IterableDataset):
    def __init__(self):
        self.table = np.arange(8).reshape(4, 2)

    def __iter__(self):
        np.random.shuffle(self.table)
        return iter(self.table.copy())


class Reordered(Table):
    def __iter__(self):
        self.table = self.table[np.random.permutation(4)]
        return iter(self.table)


def test_what_is_too_large_is_named_at_the_save(tmp_path, monkeypatch):
    monkeypatch.setattr(attributes, "MAX_SAMPLER_BYTES", 799)
    sampled = partial(Traces, lambda: DataLoader(range(100), 2, sampler=InPlace(100)))
    [warning] = run(sampled, tmp_path, **EACH_BATCH).warnings
    assert "InPlace.order changes during training and is not saved" in warning
    for stream in Table, Reordered:
        [warning] = run(partial(Traces, lambda stream=stream: DataLoader(stream(), 2)), tmp_path, **EACH_BATCH).warnings
        assert f"{stream.__name__}.table changes during training and is not saved" in warning


VALUES = {
    "numbers": lambda: list(range(12)),
    "rows": lambda: [(str(number), number) for number in range(12)],
    "dicts": lambda: [{"name": str(number)} for number in range(12)],
    "lists": lambda: [[number, -number, 0.5] for number in range(12)],
}
EDITS = {
    "shuffle": lambda rows, rng: rng.shuffle(rows) or rows,
    "sample": lambda rows, rng: rng.sample(rows, len(rows)),
    "drop": lambda rows, rng: [rows.pop(), rows][1],
    "add": lambda rows, rng: rows.append(rng.random()) or rows,
    "inside": lambda rows, rng: [row.reverse() for row in rows[:2] if type(row) is list] * 0 or rows,
}


@settings(max_examples=sweeps.examples(400), derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(list(VALUES)),
    st.sampled_from([8, changes.MIB]),
    st.lists(st.sampled_from(list(EDITS)), max_size=4),
    st.permutations(range(5)),
)
def test_any_saved_state_comes_back_after_any_other(kind, budget, edits, visits):
    value, rng, saved = VALUES[kind](), random.Random(0), []
    watch = changes.watch(value, changes.MIB, budget=budget)
    for edit in [None, *edits]:
        value = EDITS[edit](value, rng) if edit else value
        saved.append((repr(value), encoding.encode(watch.change(value))))
    value = VALUES[kind]()
    watch = changes.watch(value, changes.MIB, budget=budget)
    for expected, change in (saved[number] for number in visits if number < len(saved)):
        value = watch.restored(value, encoding.decode(change))
        assert repr(value) == expected
