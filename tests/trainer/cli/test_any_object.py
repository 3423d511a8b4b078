"""`ckpt_path="auto"`, `inspect` and `diff` open an intact checkpoint, whatever objects it holds."""

import argparse
import copyreg
import dataclasses
import enum
import functools
import json
import zipfile
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint

from restrike import Trainer
from support.runs import BARE, Recorder

pytestmark = pytest.mark.filterwarnings("ignore")
Pair = namedtuple("Pair", "left right")


class Outer:
    class Colour(enum.Enum):
        RED, BLUE = 1, 2

    class Settings(argparse.Namespace):
        class Items(list):
            pass


class Items(list):
    pass


class Table(dict):
    pass


class Bag(set):
    pass


class Marked(torch.Tensor):
    pass


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    value: int


class Reduced:
    def __init__(self, *recipe):
        self.recipe = recipe or (Reduced, ())

    def __reduce__(self):
        return self.recipe

    @classmethod
    def build(cls, value):
        return cls()


class WithKeywords:
    def __new__(cls, *, value):
        made = super().__new__(cls)
        made.value = value
        return made

    def __getnewargs_ex__(self):
        return (), {"value": self.value}


class Generated(type):
    """Its classes are pickled as a call, and not by name."""


@functools.cache
def generate(name):
    return Generated(name, (argparse.Namespace,), {})


copyreg.pickle(Generated, lambda kind: (generate, (kind.__name__,)))


def with_attribute(owner, value):
    owner.note = value
    return owner


# Each gives a different object for 1 and for 2.
OBJECTS = {
    "nested class": lambda n: Outer.Settings(value=n),
    "twice nested list": lambda n: Outer.Settings.Items([n, n]),
    "nested enum": Outer.Colour,
    "generated class": lambda n: generate("Made")(value=n),
    "classmethod": lambda n: Reduced(Reduced.build, (n,), {"more": 0}),
    "bound method": lambda n: Reduced("a b".split, (" ", n)),
    "keywords for __new__": lambda n: WithKeywords(value=n),
    "list subclass": lambda n: with_attribute(Items([n, 0]), 0),
    "dict subclass": lambda n: Table(arguments=n, items=0),
    "set subclass": lambda n: Bag({n}),
    "frozenset": lambda n: frozenset({n}),
    "set of objects": lambda n: {argparse.Namespace, Outer.Colour(n), with_attribute(Reduced(Reduced, ()), 0)},
    "deque": lambda n: deque([n], 3),
    "defaultdict": lambda n: defaultdict([set, OrderedDict][n - 1]),
    "Counter": lambda n: Counter(a=n),
    "namedtuple": lambda n: Pair(n, b""),
    "slots": Slotted,
    "odd keys": lambda n: {Slotted(0): 0, torch.ones(2): 0, set: 0, Outer.Settings: 0, (Path("a"), b"b"): n},
    "key with an attribute named arguments": lambda n: {Reduced(Reduced, (), {"arguments": 0}): n},
    "array": lambda n: np.full((2, 2), n),
    "array of objects": lambda n: np.array([Outer.Settings(value=n)]),
    "NumPy scalar": np.float32,
    "tensor subclass": lambda n: torch.full((2,), n).as_subclass(Marked),
    "tensor with a state": lambda n: Reduced(*torch.full((2,), n).__reduce_ex__(2), ("any", "state", 0)),
    "sparse": lambda n: (n * torch.eye(2)).to_sparse(),
    "compressed sparse": lambda n: (n * torch.eye(2)).to_sparse_csr(),
    "quantized": lambda n: torch.quantize_per_tensor(n * torch.ones(2), 0.1, 0, torch.qint8),
    "meta": lambda n: torch.empty(n, device="meta"),
    "Parameter with attributes": lambda n: with_attribute(torch.nn.Parameter(torch.ones(2)), n),
    "Namespace": lambda n: argparse.Namespace(arguments=n),
    "Path": lambda n: Path(f"folder/{n}"),
}


@pytest.mark.parametrize("make", OBJECTS.values(), ids=OBJECTS)
def test_inspect_and_diff_open_it(restrike, make):
    for name, number in {"a.ckpt": 1, "same.ckpt": 1, "other.ckpt": 2}.items():
        torch.save({"global_step": 3, "x": make(number)}, name)
    summary = json.loads(restrike("inspect", "a.ckpt", "--json").out)
    assert (summary["integrity"], summary["step"]) == ("intact", 3)
    assert [restrike("diff", "a.ckpt", name).status for name in ("same.ckpt", "other.ckpt")] == [0, 1]


class Hoarder(Recorder):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["objects"] = [make(1) for name, make in OBJECTS.items() if name != "tensor with a state"]


def train(module):
    flags = {**BARE, "enable_checkpointing": True, "callbacks": [ModelCheckpoint("run", every_n_train_steps=1)]}
    trainer = Trainer(max_steps=2, **flags)
    trainer.fit(module)
    return trainer


def assert_auto_finds_the_last_save(trainer):
    trainer.validate(trainer.lightning_module, ckpt_path="auto", weights_only=False)
    assert trainer.ckpt_path == trainer.checkpoint_callback.best_model_path


def test_auto_finds_a_file_that_holds_them_all():
    assert_auto_finds_the_last_save(train(Hoarder()))


@pytest.mark.skipif(not hasattr(torch, "float8_e5m2"), reason="this torch names no dtype in its files")
def test_a_dtype_of_a_newer_torch_matters_only_when_its_tensor_is_read(restrike):
    trainer = train(Recorder())
    torch.save({"x": torch.ones(2).to(torch.float8_e5m2)}, "known.ckpt")
    with zipfile.ZipFile("known.ckpt") as known, zipfile.ZipFile("run/newer.ckpt", "w") as newer:
        for name in known.namelist():
            newer.writestr(name, known.read(name).replace(b"float8_e5m2", b"float9_e9m9"))
    assert_auto_finds_the_last_save(trainer)
    assert restrike("inspect", "run/newer.ckpt").status == 0
    compared = restrike("diff", "run/newer.ckpt", "run/newer.ckpt")
    assert compared.status == 2 and "run/newer.ckpt holds a torch.float9_e9m9, which this torch lacks" in compared.err
