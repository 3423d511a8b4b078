"""Generators resume wherever a user keeps them. Each sample has one draw from every place, under that place's name."""

import os
import random
import threading
import warnings
from collections import OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from functools import cached_property, partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

from restrike import Callback, LightningModule, ResumeWarning
from support import sweeps
from support.hidden import EACH_BATCH, DrawsFrom, Lazy, Traces, assert_resumes, draw
from support.runs import run

rng = np.random.default_rng
Pair = namedtuple("Pair", "name generator")


class Helper:
    def __init__(self, generator):
        self.generator = generator

    def draw(self):
        return draw(self.generator)


class Slots:
    __slots__ = ("generator",)
    __init__, draw = Helper.__init__, Helper.draw


@dataclass(frozen=True)
class Frozen:
    generator: object
    draw = Helper.draw


class Settings(dict):
    def __len__(self):
        raise NotImplementedError


class Unlisted(list):
    __len__ = __iter__ = Settings.__len__


class Holds:
    """Keeps `held`, from which `find` takes the generator."""

    def __init__(self, held, find):
        self.held, self.find = held, find

    def draw(self):
        return draw(self.find(self.held))


class Wraps:
    def __init__(self, inner, depth):
        self.inner = Wraps(inner, depth - 1) if depth else inner

    def draw(self):
        return self.inner.draw()


class Calls:
    def __init__(self, function):
        self.draw = function


class Undeclared:
    def draw(self):
        if not hasattr(self, "generator"):
            self.generator = random.Random(21)
        return draw(self.generator)


class LazyByKey:
    def __init__(self, generators):
        self.generators = generators

    def draw(self):
        if "new" not in self.generators:
            self.generators["new"] = rng(22 + len(self.generators))
        return sum(map(draw, self.generators.values()))


class Cached:
    generator, draw = cached_property(lambda _: rng(24)), Helper.draw


def in_a_thread_local():
    local = threading.local()
    local.generator = rng(25)
    return Holds(local, lambda held: held.generator)


def places():
    return {
        "helper": Helper(rng(0)),
        "slots": Slots(random.Random(1)),
        "frozen": Frozen(np.random.RandomState(2)),
        "deep": Wraps(Helper(rng(3)), 40),
        "dict": Holds({"a": {"b": rng(4)}}, lambda held: held["a"]["b"]),
        "OrderedDict": Holds(OrderedDict(a=rng(5)), lambda held: held["a"]),
        "dict subclass": Holds(Settings(a=rng(6)), lambda held: held["a"]),
        "list subclass": Holds(Unlisted([*range(300), rng(26)]), lambda held: held[300]),
        "keyed by an object": Holds({object(): rng(7)}, lambda held: next(iter(held.values()))),
        "deque": Holds(deque([rng(8)]), lambda held: held[0]),
        "namedtuple": Holds(Pair("a", rng(9)), lambda held: held.generator),
        "namespace": Holds(SimpleNamespace(a=rng(10)), lambda held: held.a),
        "object array": Holds(np.array([None, rng(11)]), lambda held: held[1]),
        "long list": Holds([*range(700), [rng(12)], *range(700)], lambda held: held[700][0]),
        "long dict": Holds({**dict.fromkeys(range(700)), "a": Helper(rng(13))}, lambda held: held["a"].generator),
        "partial": Calls(partial(draw, generator=rng(14))),
        "bound method": Calls(Helper(rng(15)).draw),
        "generator's method": Calls(random.Random(16).random),
        "NumPy generator's method": Calls(rng(17).random),
        "lazy": Lazy(),
        "cached property": Cached(),
        "thread-local": in_a_thread_local(),
        "undeclared": Undeclared(),
        "lazy by key": LazyByKey({}),
        "lazy in a defaultdict": LazyByKey(defaultdict(list, old=rng(18))),
    }


class Draws(DrawsFrom):
    def __init__(self, held=places, size=6):
        super().__init__(held(), size)


class Streamed(IterableDataset):
    def __init__(self):
        self.places = places()

    def __iter__(self):
        for _ in range(6):
            yield {name: place.draw() for name, place in self.places.items()}


class Collate:
    def __init__(self):
        self.draws = Draws()

    def __call__(self, rows):
        return self.draws[0]


WORKERS = [
    pytest.param({}, id="no workers"),
    pytest.param({"num_workers": 2}, id="workers"),
    sweeps.slow({"num_workers": 1, "persistent_workers": True}),
]


def assert_never_repeats(trace):
    for name in trace[0]:
        values = np.concatenate([np.ravel(batch[name]) for batch in trace])
        assert len(set(values)) == len(values), name


@pytest.mark.parametrize("workers", WORKERS)
def test_in_a_data_set(workers, tmp_path):
    def loader():
        return DataLoader(ConcatDataset([Subset(Subset(Draws(), range(6)), range(6))]), 2, **workers)

    assert_never_repeats(assert_resumes(partial(Traces, loader), tmp_path, [0, 3]).trace)


@pytest.mark.parametrize("workers", WORKERS)
def test_in_a_collate_object(workers, tmp_path):
    module = partial(Traces, lambda: DataLoader(range(6), 2, collate_fn=Collate(), **workers))
    assert_never_repeats(assert_resumes(module, tmp_path, [0, 3]).trace)


def test_in_a_stream(tmp_path):
    module = partial(Traces, lambda: DataLoader(Streamed(), 2))
    unbroken = run(module, tmp_path, **EACH_BATCH)
    for path, done in (unbroken.saves[number] for number in (0, 3, 4)):
        assert run(module, tmp_path, resume=path, most=0, **EACH_BATCH).trace == unbroken.trace[done:]


def test_in_each_of_many_data_sets(tmp_path):
    def loader():
        parts = [Draws(lambda seed=seed: {"helper": Helper(rng(seed))}, size=1) for seed in range(260)]
        return DataLoader(ConcatDataset(parts), 130)

    assert_resumes(partial(Traces, loader), tmp_path, [1], hooks=["on_train_batch_end"])


class Spawns:
    def __init__(self, parent):
        self.parent = parent

    def draw(self):
        return draw(rng(self.parent.spawn(1)[0]))


class Sobol:
    def __init__(self):
        self.engine = torch.quasirandom.SobolEngine(1, scramble=True)

    def draw(self):
        return self.engine.draw().item()


def sequences():
    spawning = {"spawning generator": Spawns(rng(2))} if hasattr(np.random.Generator, "spawn") else {}
    bits = Holds(np.random.Philox(0), np.random.Generator)
    return {"bit generator": bits, "seed sequence": Spawns(np.random.SeedSequence(1)), "Sobol": Sobol(), **spawning}


def test_other_sequences(tmp_path):
    module = partial(Traces, lambda: DataLoader(Draws(sequences), 2))
    assert_never_repeats(assert_resumes(module, tmp_path, [0, 3]).trace)


def test_in_workers_a_sequence_keeps_its_fixed_values_and_is_named_if_it_moves(tmp_path):
    def loader(place):
        def raise_warnings(_):
            warnings.simplefilter("error", ResumeWarning)

        return DataLoader(Draws(lambda: {"it": place}, size=2), 2, num_workers=1, worker_init_fn=raise_warnings)

    fixed = Holds(np.random.Philox(0), lambda held: rng(held.jumped(3)))
    assert run(partial(Traces, partial(loader, fixed)), tmp_path, **EACH_BATCH).trace[0] == {"it": [fixed.draw()] * 2}
    with pytest.raises(ResumeWarning, match=r"its own copy of places\.it\.engine"):
        run(partial(Traces, partial(loader, Sobol())), tmp_path, **EACH_BATCH)


class OnePerProcess:
    def __init__(self):
        self.pid, self.generator = -1, None

    def __call__(self, rows):
        if self.pid != os.getpid():
            self.pid, self.generator = os.getpid(), rng(0)
        return draw(self.generator)


def test_one_that_is_made_for_each_process_goes_on_in_the_next(tmp_path, monkeypatch):
    module = partial(Traces, lambda: DataLoader(range(6), 2, collate_fn=OnePerProcess()))
    monkeypatch.setattr(os, "getpid", lambda: 1)  # as in a container
    unbroken = run(module, tmp_path, **EACH_BATCH)
    monkeypatch.setattr(os, "getpid", lambda: 7)
    path, done = unbroken.saves[0]
    assert run(module, tmp_path, resume=path, most=0, **EACH_BATCH).trace == unbroken.trace[done:]


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self._draws = Draws()

    def forward(self, batch):
        return self._draws[0]


class Teacher(LightningModule):
    def __init__(self):
        super().__init__()
        self.generator = rng(30)


class Noise(Callback):
    def __init__(self):
        self.draws = Draws()

    def on_train_batch_start(self, trainer, module, *_):
        module.trace.append(self.draws[0])


class Noisy(Traces):
    def __init__(self):
        super().__init__(lambda: DataLoader(range(6), 2))
        self.net, self.teacher, self.own = torch.nn.Sequential(torch.nn.Sequential(Layer())), Teacher(), None

    def seen(self, batch):
        self.own = self.own or rng(31)
        return {**self.net(batch), "teacher": draw(self.teacher.generator), "own": draw(self.own)}


def test_in_layers_and_callbacks(tmp_path):
    assert_resumes(Noisy, tmp_path, [0, 3], callbacks=lambda: [Noise()])


class MakesAHelper:
    helper = None

    def draw(self):
        if self.helper is None:
            self.helper = Helper(rng(0))
        return self.helper.draw()


def test_one_that_cannot_be_made_again_is_named_at_the_save(tmp_path):
    module = partial(Traces, lambda: DataLoader(Draws(lambda: {"helper": MakesAHelper()}), 2))
    [warning] = run(module, tmp_path, **EACH_BATCH).warnings
    assert "MakesAHelper.helper holds a random generator that cannot be restored" in warning


GLOBAL, ONLY_FOR_SET_UP = rng(0), rng(1)


class UsesAGlobal:
    def __init__(self):
        self.offset = draw(ONLY_FOR_SET_UP)

    def draw(self):
        return draw(GLOBAL)


def closure(seed=0):
    noise = rng(seed)
    return Calls(lambda: draw(noise))


@pytest.mark.parametrize(("place", "name"), [(UsesAGlobal, "the global `GLOBAL`"), (closure, "`noise` in the closure")])
def test_one_in_a_global_or_a_closure_is_named_at_the_save(place, name, tmp_path):
    [warning] = run(
        partial(Traces, lambda: DataLoader(Draws(lambda: {"it": place()}), 2)), tmp_path, **EACH_BATCH
    ).warnings
    assert f"a random generator that is not saved: {name}" in warning


def test_in_workers_those_are_seeded_too(tmp_path):
    def loader():
        return DataLoader(Draws(lambda: {"global": UsesAGlobal(), "a": closure(2), "b": closure(3)}), 2, num_workers=1)

    assert_never_repeats(assert_resumes(partial(Traces, loader), tmp_path, [0]).trace)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_partner_in_a_closure_stays_in_step(workers, tmp_path):
    def loader():
        return DataLoader(Draws(lambda: {"image": Helper(rng(7)), "mask": closure(7)}), 2, num_workers=workers)

    assert all(
        batch["image"] == batch["mask"] for batch in assert_resumes(partial(Traces, loader), tmp_path, [0]).trace
    )


@pytest.mark.slow
def test_in_spawned_workers(tmp_path):
    def loader():
        return DataLoader(DrawsFrom({"lazy": Lazy()}, 6), 2, num_workers=1, multiprocessing_context="forkserver")

    assert_never_repeats(assert_resumes(partial(Traces, loader), tmp_path, [0], max_epochs=1).trace)
