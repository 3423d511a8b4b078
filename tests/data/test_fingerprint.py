import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from restrike.data import readers
from restrike.data.fingerprint import describe_change, fingerprint


class Opaque:
    def __init__(self, size, **attributes):
        self.size = size
        self.__dict__.update(attributes)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        raise AssertionError("a fingerprint must load no sample")


def image_folder(root, names=("cat/1.png", "dog/2.png"), labels=(0, 1)):
    samples = [(os.path.join(root, name), label) for name, label in zip(names, labels, strict=True)]
    return Opaque(len(samples), root=root, samples=samples)


def change(saved, current):
    return describe_change(fingerprint(saved), fingerprint(current))


def tensors(size=6, dtype=torch.float32, start=0):
    return TensorDataset(torch.arange(start, start + size).to(dtype), torch.zeros(size, 2))


@pytest.mark.parametrize(
    ("saved", "current"),
    [
        (Opaque(3), Opaque(3)),
        (tensors(), readers.dataset(tensors())),
        (tensors(dtype=torch.bfloat16), tensors(dtype=torch.bfloat16)),
        (Subset(tensors(), range(3)), Subset(tensors(), torch.arange(3))),
        (Subset(tensors(), [0, 1]), Subset(tensors(), np.arange(2))),
        (ConcatDataset([tensors(), Opaque(2)]), ConcatDataset([tensors(), Opaque(2)])),
        (image_folder("/old/photos"), image_folder(Path("new"))),
        (image_folder("photos/"), image_folder(".")),
        (readers.arrays(x=np.eye(3), y=[1, 2, 3]), readers.arrays(y=[1, 2, 3], x=np.eye(3, dtype=">f8", order="F"))),
        (readers.arrays(x=[object()]), readers.arrays(x=[object()])),
    ],
)
def test_the_same_content_matches(saved, current):
    assert change(saved, current) is None


@pytest.mark.parametrize(
    ("saved", "current", "phrase"),
    [
        (Opaque(100), Opaque(90), "it had 100 samples and now has 90"),
        (tensors(), tensors(start=1), "values in its arrays"),
        (tensors(), tensors(dtype=torch.int32), "were 0: float32[], 1: float32[2] and are now 0: int32[]"),
        (tensors(), Opaque(6), "another kind of data"),
        (readers.arrays(x=[1]), readers.arrays(y=[1]), "its fields were x"),
        (readers.arrays(x=["a"]), readers.arrays(x=["b"]), "values in its arrays"),
        (Subset(Opaque(6), [0, 1]), Subset(Opaque(6), [1, 0]), "different indices"),
        (Subset(Opaque(6), [0, 1]), Subset(Opaque(7), [0, 1]), "subset of 6 samples and is now a subset of 7"),
        (Subset(tensors(), [0]), Subset(tensors(start=1), [0]), "values in its arrays"),
        (Subset(Subset(Opaque(6), [0, 1]), [0]), Subset(Subset(Opaque(6), [2, 1]), [0]), "different indices"),
        (ConcatDataset([Opaque(1), Opaque(2)]), ConcatDataset([Opaque(2), Opaque(1)]), "in another order"),
        (image_folder("a"), image_folder("a", names=("cat/1.png", "dog/3.png")), "file names or labels"),
        (image_folder("a"), image_folder("a", labels=(1, 0)), "file names or labels"),
        (Opaque(1, fingerprint=lambda: {"version": 1}), Opaque(1, fingerprint=lambda: {"version": 2}), "version was 1"),
    ],
)
def test_a_change_is_named(saved, current, phrase):
    assert phrase in change(saved, current)


@pytest.mark.parametrize(
    "attributes",
    [
        {"samples": 3, "root": "a"},
        {"samples": [1, 2, 3], "root": None},
        {"tensors": {"x": 1}},
        {"tensors": [torch.eye(3).to_sparse()]},
        {"dataset": "cifar", "indices": ["a", "b", "c"]},
        {"fingerprint": "abc"},
    ],
)
def test_attributes_that_only_share_a_name_are_passed_over(attributes):
    assert fingerprint(Opaque(3, **attributes)) == {"samples": 3}


def test_a_fingerprint_that_a_checkpoint_could_not_hold_is_refused():
    with pytest.raises(TypeError, match=r"Opaque.fingerprint\(\) returned"):
        fingerprint(Opaque(1, fingerprint=lambda: {"version": np.int64(1)}))


def test_the_work_is_bounded_however_large_the_data():
    size = 10**12
    reader = readers.arrays(x=np.broadcast_to(np.arange(4), (size, 4)))
    assert fingerprint(Subset(reader, range(size - 1)))["subset_of"] == size


@pytest.mark.parametrize("row", [0, -1])
def test_both_ends_of_a_large_array_are_looked_at(row):
    edited = np.zeros(100_000)
    edited[row] = 1
    assert change(readers.arrays(x=np.zeros(100_000)), readers.arrays(x=edited)) is not None


def test_the_digest_of_a_listing_never_changes(tmp_path):
    for name in ("cat/1.png", "dog/2.png"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    expected = {"samples": 2, "files": "c9475238374b27c71d6ba931a0960c29"}
    assert fingerprint(readers.file(tmp_path)) == fingerprint(image_folder("photos")) == expected
