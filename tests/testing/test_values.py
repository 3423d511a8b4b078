"""Any batch is compared by its content, and none makes the check crash."""

import datetime
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils._pytree import tree_map

from restrike.testing.run import UNREADABLE
from restrike.testing.values import describe_fields


class Fussy(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        raise ValueError("no operation is allowed")


class Wrapper(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return Wrapper(func(*tree_map(lambda one: getattr(one, "inner", one), args), **kwargs or {}))


class Slotted:
    __slots__ = ("unset", "x")

    def __init__(self, x):
        self.x = x


def circle(n):
    node = SimpleNamespace(x=n)
    node.others = [SimpleNamespace(parent=node) for _ in range(3)]
    return node


def long(middle, row):
    return [[row(number) for number in (*[0] * 150, middle, *[0] * 150)]]


BATCHES = {
    "subclass": lambda n: torch.full((3,), n).as_subclass(Fussy),
    "scalar subclass": lambda n: torch.tensor(n).as_subclass(Fussy),
    "wrapper": lambda n: Wrapper(torch.full((3,), n)),
    "sparse": lambda n: torch.eye(4)[n].to_sparse(),
    "bfloat16": lambda n: torch.full((2, 3), n, dtype=torch.bfloat16).T,
    "packed": lambda n: pack_sequence([torch.ones(n + 1), torch.ones(1)]),
    "masked": lambda n: np.ma.array([1, 2, 3], mask=np.arange(3) == n),
    "records": lambda n: np.array([(n, "a"), (0, "b")], dtype="i4,U1"),
    "objects": lambda n: np.array([Slotted(n), None]),
    "slots": Slotted,
    "native": lambda n: datetime.date(2020, 1, n),
    "circle": circle,
    "deep": lambda n: {"a": [SimpleNamespace(b={"c": [Slotted(torch.tensor([n, 0]))]})]},
    "long text": lambda n: long(n, str),
    "long objects": lambda n: long(n, lambda value: (0, Slotted(value))),
    "image": lambda n: pytest.importorskip("PIL.Image").new("L", (2, 2), n),
    "tensordict": lambda n: pytest.importorskip("tensordict").TensorDict({"a": {"b": torch.full((2,), n)}}, [2]),
}


@pytest.mark.parametrize("make", BATCHES.values(), ids=list(BATCHES))
def test_batches_have_equal_texts_exactly_when_they_are_equal(make):
    one, same, other = (describe_fields("batch", batch) for batch in [make(1), make(1), make(2)])
    assert one == same != other and UNREADABLE not in str(one)


def test_what_cannot_be_read_is_marked_and_the_rest_is_still_read():
    fields = describe_fields("batch", {"x": 1, "rows": [(threading.Lock(),)] * 20})
    assert fields["batch['x']"] == "1" and UNREADABLE in fields["batch['rows']"]
