"""A batch's digest changes with its content, and with nothing else."""

import dataclasses
import enum
import itertools
import time
import uuid
from collections import UserDict, namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch

from restrike.data.sources import digest
from restrike.data.sources.digest import batch_digest, batch_digests


class Subclass(torch.Tensor):
    pass


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes, made=time.perf_counter_ns(), itself=self)


class Slotted:
    __slots__ = ("rows", "unset")

    def __init__(self, rows):
        self.rows = rows


@dataclasses.dataclass
class Fields:
    count: int
    made: int = dataclasses.field(default_factory=time.perf_counter_ns, compare=False)


class Unreadable:
    def __array__(self, *args, **kwargs):
        raise KeyError


def padded_record(n):
    record = np.frombuffer(bytearray(uuid.uuid4().bytes), np.dtype([("a", "u1"), ("b", "f8")], align=True))
    record["a"], record["b"] = 1, n
    return record


def row(n):
    return torch.tensor([1.0, 0.0, n])


KINDS = {
    "tensor": row,
    "scalar": torch.tensor,
    "bfloat16": lambda n: row(n).bfloat16(),
    "bool": lambda n: row(n) > 2,
    "complex": lambda n: (row(n) * 1j).conj(),
    "one element of a view": lambda n: row(n)[2::3],
    "expanded": lambda n: torch.tensor([n]).expand(3),
    "shape": lambda n: torch.zeros(6).view(n, -1),
    "empty": lambda n: torch.zeros(0, n),
    "subclass": lambda n: row(n).as_subclass(Subclass),
    "parameter": lambda n: torch.nn.Parameter(row(n)),
    "sparse": lambda n: row(n).to_sparse(),
    "sparse places": lambda n: torch.eye(4)[n].to_sparse(),
    "csr": lambda n: row(n)[None].to_sparse_csr(),
    "nested": lambda n: torch.nested.nested_tensor([row(1)[:2], row(n)]),
    "packed": lambda n: torch.nn.utils.rnn.pack_sequence([row(n), row(1)[:2]]),
    "array": lambda n: np.arange(6).reshape(2, 3).T * n,
    "NumPy scalar": np.float32,
    "dates": lambda n: np.array([n], "datetime64[D]"),
    "array of objects": lambda n: np.array([row(n).numpy(), object()], dtype=object),
    "array of strings": lambda n: np.array(["a", f"b{n}"]),
    "record": padded_record,
    "tokens": lambda n: [[1, 2], [3, n]],
    "strings": lambda n: ["a", f"{n}/4"],
    "surrogates": lambda n: f"\udc80{n}",
    "bytes": lambda n: [bytes([n])],
    "enum": lambda n: enum.Enum("Split", "a b c")(n),
    "named tuple": lambda n: namedtuple("Pair", "x y")(row(1), row(n)),
    "mapping": lambda n: UserDict(x=row(n), y=None),
    "swapped values": lambda n: {"x": n, "y": 5 - n},
    "keys that are objects": lambda n: {object(): row(n), object(): row(7)},
    "set": lambda n: {frozenset({n, "a"}), object(), 7},
    "dataclass": Fields,
    "object": lambda n: Plain(store=Plain(fields={"x": row(n)})),
    "object of strings": lambda n: Plain(texts=[f"text {n}"]),
    "slots": lambda n: Slotted([1, n]),
    "an address in text": lambda n: [repr(Plain()), repr(lambda: 0), f"text {n}"],
    "moved files": lambda n: [f"/{uuid.uuid4()}/{n}.jpg", Path("/", str(uuid.uuid4()), "a.jpg")],
    "ids beside numbers": lambda n: {"x": row(n), "id": str(uuid.uuid4())},
    "beside what has no data": lambda n: [
        torch.nn.Linear(1, 1),
        torch.ones(1, device="meta"),
        Unreadable(),
        np,
        row(n),
    ],
}


@pytest.mark.filterwarnings("ignore:.*(beta|prototype)")
@pytest.mark.parametrize("kind", KINDS)
def test_equal_batches_have_equal_digests_and_others_do_not(kind):
    first, again, other = (KINDS[kind](n) for n in (2, 2, 3))
    assert batch_digest(first) == batch_digest(again) != batch_digest(other)


def test_the_order_of_keys_and_of_a_sets_members_does_not_count():
    one, other = set(range(0, 24, 8)), set(range(16, -1, -8))
    assert list(one) != list(other)
    assert batch_digests({"a": one, "b": {1: "x", 2: "y"}}) == batch_digests({"b": {2: "y", 1: "x"}, "a": other})


def test_the_whole_digest_counts_text_beside_numbers():
    one, other = (batch_digests((text, row(1))) for text in ("good", "bad"))
    assert one.content == other.content and one.whole != other.whole


def test_an_iterator_in_a_batch_is_not_consumed():
    counter, generator = itertools.count(), (n for n in range(3))
    batch_digest([counter, generator])
    assert next(counter) == next(generator) == 0


@pytest.mark.parametrize("make", [torch.zeros, np.zeros])
def test_a_very_large_batch_is_sampled(make, monkeypatch):
    monkeypatch.setattr(digest, "MAX_ELEMENTS", 10)
    zeros, read, passed_over = make(30), make(30), make(30)
    read[27] = passed_over[28] = 1
    assert batch_digest(read) != batch_digest(zeros) == batch_digest(passed_over)


def jax_array(n):
    jax = pytest.importorskip("jax")
    return {"x": jax.numpy.full(3, n, "bfloat16"), "key": jax.random.key(0)}


def tensor_dict(n):
    return pytest.importorskip("tensordict").TensorDict({"inner": {"x": row(n)}}, batch_size=[3])


def image(n):
    return pytest.importorskip("PIL.Image").new("L", (2, 2), n)


@pytest.mark.parametrize("make", [jax_array, pytest.param(tensor_dict, marks=pytest.mark.slow), image])
def test_other_libraries_batches(make):
    assert batch_digest(make(2)) == batch_digest(make(2)) != batch_digest(make(3))
