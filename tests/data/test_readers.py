import unicodedata
from collections import namedtuple

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from restrike.data import Pipeline, readers


def one_batch(reader, ops=()):
    with Pipeline(reader, ops, batch_size=len(reader), shuffle=True).iterator("numpy") as iterator:
        return next(iterator)


def write(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(name.encode())
    return root


def contents(reader):
    return [(reader[index]["image"].decode(), reader[index]["label"]) for index in range(len(reader))]


@pytest.mark.parametrize("ops", [[], [lambda sample, rng: sample]])
def test_arrays_of_every_layout_give_their_rows(tmp_path, ops):
    data = np.arange(24, dtype=np.float32).reshape(6, 4)
    np.save(tmp_path / "data.npy", data)
    fields = {
        "plain": data,
        "mapped": np.load(tmp_path / "data.npy", mmap_mode="r"),
        "by_column": np.asfortranarray(data),
        "strided": np.repeat(data, 2, axis=0)[::2],
        "big_endian": data.astype(">f4"),
        "tensor": torch.tensor(data, requires_grad=True),
        "lists": data.tolist(),
    }
    batch = one_batch(readers.arrays(**fields, doubles=data[:, 0].astype(np.float64)), ops)
    for name in fields:
        assert batch[name].dtype == np.float32, name
        assert batch[name].flags.c_contiguous, name
        assert np.array_equal(batch[name], data[batch["index"]]), name
    assert batch["doubles"].dtype == np.float64


def test_arrays_of_strings_give_lists():
    batch = one_batch(readers.arrays(name=["a", "bc", "d"], other=np.array(["a", "bc", "d"], object)))
    assert batch["name"] == batch["other"] == [["a", "bc", "d"][index] for index in batch["index"]]
    assert type(batch["name"][0]) is str


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "no fields"),
        ({"x": [1, 2], "y": [1]}, "{'x': 2, 'y': 1}"),
        ({"x": 3}, "'x' is a single int"),
        ({"index": [1]}, "'index'"),
        ({"x": [[1], [1, 2]]}, "'x' cannot be made an array.*Pad its rows"),
        ({"x": torch.zeros(2, dtype=torch.bfloat16)}, r"'x' cannot be made an array.*float\(\)"),
    ],
)
def test_bad_arrays_are_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        readers.arrays(**fields)


@pytest.mark.parametrize(
    ("item", "fields", "expected"),
    [
        ({"a": 1, "b": 2}, None, {"a": 1, "b": 2}),
        ((1, 2), None, {"image": 1, "label": 2}),
        (1, None, {"image": 1}),
        ((1, 2, 3), ["a", "b", "c"], {"a": 1, "b": 2, "c": 3}),
        (namedtuple("Point", "x y")(1, 2), None, {"x": 1, "y": 2}),
    ],
)
def test_a_datasets_items_get_names(item, fields, expected):
    assert readers.dataset([item], fields)[0] == expected


def test_a_datasets_tensors_and_pil_images_become_arrays():
    pixels = np.arange(36, dtype=np.uint8).reshape(2, 2, 3, 3)
    for dataset in (
        TensorDataset(torch.from_numpy(pixels), torch.arange(2)),
        [(Image.fromarray(image), label) for label, image in enumerate(pixels)],
    ):
        batch = one_batch(readers.dataset(dataset))
        assert batch["image"].dtype == np.uint8
        assert np.array_equal(batch["image"], pixels[batch["label"]])


def test_a_dataset_that_cannot_be_read_or_named_is_refused():
    with pytest.raises(TypeError, match="dataset must have __len__"):
        readers.dataset(iter([]))
    for fields in ("xy", ["x", "x"], []):
        with pytest.raises(ValueError, match="list of different strings"):
            readers.dataset([(1, 2)], fields)
    with pytest.raises(RuntimeError, match=r"sample 0.*3 values for the fields \['image', 'label'\]"):
        one_batch(readers.dataset([(1, 2, 3)]))
    with pytest.raises(RuntimeError, match="gives dicts"):
        one_batch(readers.dataset([{"a": 1}], ["x"]))


def test_files_are_listed_in_order_without_litter(tmp_path):
    images = ["Zebra/1.PNG", "cat/10.Jpeg", "cat/2.jpg", "cat/kittens/1.webp", "dog/a b.tif"]
    litter = ["cat/._2.jpg", "cat/.DS_Store", "cat/Thumbs.db", "cat/notes.txt", "cat/@eaDir/2.jpg/thumb.jpg"]
    litter += ["__MACOSX/cat/2.jpg", ".ipynb_checkpoints/1.jpg", "dog/.cache/1.jpg", "README.md", "cover.jpg"]
    reader = readers.file(write(tmp_path, *reversed(images), *litter))
    assert reader.classes == ["Zebra", "cat", "dog"]
    assert contents(reader) == list(zip(images, [0, 1, 1, 1, 2], strict=True))


def test_an_empty_class_keeps_the_other_labels_in_place(tmp_path):
    (tmp_path / "cat").mkdir()
    assert contents(readers.file(write(tmp_path, "dog/1.jpg"))) == [("dog/1.jpg", 1)]


def test_links_are_followed_but_not_in_circles(tmp_path):
    write(tmp_path, "root/cat/1.jpg", "elsewhere/2.jpg")
    (tmp_path / "root/dog").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "root/cat/up").symlink_to(tmp_path / "root")
    assert contents(readers.file(tmp_path / "root")) == [("root/cat/1.jpg", 0), ("elsewhere/2.jpg", 1)]


def test_accents_sort_and_match_however_the_file_system_spells_them(tmp_path):
    composed, decomposed = (
        readers.file(write(tmp_path / form, unicodedata.normalize(form, "élan/é.jpg"), "fox/1.jpg"))
        for form in ("NFC", "NFD")
    )
    assert composed.classes == decomposed.classes == ["fox", "élan"]
    assert composed.fingerprint() == decomposed.fingerprint()


def test_a_relative_root_survives_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, "photos/cat/1.jpg"))
    reader = readers.file("photos")
    monkeypatch.chdir(tmp_path / "photos")
    assert contents(reader) == [("photos/cat/1.jpg", 0)]


@pytest.mark.parametrize(
    ("root", "message"),
    [("missing", "does not exist"), ("flat/1.jpg", "is not a folder"), ("flat", "no folders"), ("text", "no files")],
)
def test_a_root_without_class_folders_is_named(tmp_path, root, message):
    write(tmp_path, "flat/1.jpg", "text/cat/1.txt")
    with pytest.raises(OSError, match=f"{root}.* {message}.*a folder per class"):
        readers.file(tmp_path / root)


def test_a_file_that_vanishes_is_named(tmp_path):
    reader = readers.file(write(tmp_path, "cat/1.jpg", "cat/2.jpg"))
    (tmp_path / "cat/2.jpg").unlink()
    with pytest.raises(RuntimeError, match=r"sample 1 \(.*2\.jpg\): FileNotFoundError"):
        one_batch(reader)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["cat/1.jpg", "cat/9.jpg", "dog/3.jpg"], "file names or labels"),
        (["cat/1.jpg", "dog/2.jpg", "dog/3.jpg"], "file names or labels"),
        (["cat/1.jpg", "dog/3.jpg"], "had 3 samples and now has 2"),
        (["cat/1.jpg", "cat/2.jpg", "dog/3.jpg", "dog/4.jpg"], "had 3 samples and now has 4"),
    ],
)
def test_a_moved_folder_resumes_and_a_changed_one_is_refused(tmp_path, names, message):
    def iterator(root):
        return Pipeline(readers.file(root), batch_size=2).iterator("numpy")

    with iterator(write(tmp_path / "old", "cat/1.jpg", "cat/2.jpg", "dog/3.jpg")) as stopped:
        next(stopped)
    with iterator((tmp_path / "old").rename(tmp_path / "new")) as resumed:
        resumed.load_state_dict(stopped.state_dict())
        assert next(resumed)["image"] == [b"dog/3.jpg"]
    with pytest.raises(ValueError, match=message):
        iterator(write(tmp_path / "changed", *names)).load_state_dict(stopped.state_dict())


def test_a_root_that_holds_splits_is_named(photos):
    for name, split in zip("abc", ("train", "val", "test"), strict=True):
        (photos / name).rename(photos / split)
    with pytest.warns(UserWarning, match="look like splits"):
        assert readers.file(photos).classes == ["test", "train", "val"]
