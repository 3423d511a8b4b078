"""Lists of files, and leaving broken ones out."""

import numpy as np
import pytest

from restrike.data import Pipeline, ops, readers


def listing(reader, root):
    return [
        (reader.sample_name(index).removeprefix(f"{root}/"), reader[index]["label"]) for index in range(len(reader))
    ]


@pytest.mark.parametrize(
    "text",
    [
        "b/01.jpg 7\na/my cat, 2.png -1\n",
        "\ufeffb\\01.jpg\t7\r\n\r\n./a/my cat, 2.png   -1  ",
        'b/01.jpg,7\n"a/my cat, 2.png",-1',
        "b/01.jpg,7.0,\n,,\na/my cat, 2.png,-1.0,",
        "{root}/b/01.jpg; 7\na/my cat, 2.png;-1",
    ],
)
def test_a_list_file_gives_its_lines_in_order(photos, text):
    (photos / "a/00.png").rename(photos / "a/my cat, 2.png")
    (photos / "list.txt").write_bytes(text.format(root=photos).encode())
    assert listing(readers.file(photos, photos / "list.txt"), photos) == [("b/01.jpg", 7), ("a/my cat, 2.png", -1)]


def test_pairs_take_integers_or_class_names(photos):
    paths = ["b/01.jpg", photos / "a/00.png"]
    numbered = readers.file(photos, zip(paths, np.array([1, 0]), strict=True))
    named = readers.file(photos, list(zip(paths, ["dog", "cat"], strict=True)))
    assert listing(numbered, photos) == listing(named, photos) == [("b/01.jpg", 1), ("a/00.png", 0)]
    assert (numbered.classes, named.classes) == ([], ["cat", "dog"])
    assert numbered.fingerprint() == named.fingerprint()


@pytest.mark.parametrize(
    ("file_list", "message"),
    [
        (b"path,label\nb/01.jpg,7", r"Line 1 of .*list\.txt, 'path,label'.*no header"),
        (b"b/01.jpg 7\na/00.png 0.5", "Line 2 of"),
        (b"b/01.jpg 7\na/9.png 0", r"1 of the 2 images in .*list\.txt are not under .*: a/9\.png"),
        (b"\n", r"list\.txt is empty"),
        ("b/01.jpg 7".encode("utf-16"), r"list\.txt is not UTF-8"),
        (["b/01.jpg"], r"file_list\[0\] is 'b/01.jpg'"),
        ([("b/01.jpg", 1), ("a/00.png", "cat")], r"file_list\[1\].*all integers or all strings"),
        (3, "file_list is a int"),
    ],
)
def test_a_faulty_list_is_named(photos, file_list, message):
    if isinstance(file_list, bytes):
        (photos / "list.txt").write_bytes(file_list)
        file_list = photos / "list.txt"
    with pytest.raises((TypeError, ValueError, FileNotFoundError), match=message):
        readers.file(photos, file_list)


@pytest.fixture
def damaged(photos):
    for name, kept in {"a/00.png": 500, "b/07.jpg": -40, "c/02.jpg": 0}.items():
        (photos / name).write_bytes((photos / name).read_bytes()[:kept])
    return photos


def pipeline(reader):
    return Pipeline(reader, [ops.Decode(), ops.RandomResizedCrop(8)], batch_size=2, shuffle=True)


def test_broken_files_are_reported_and_every_other_is_read_once(damaged):
    with pytest.warns(UserWarning, match=r"Skipping 3 of 12 images.*a/00\.png, b/07\.jpg, c/02\.jpg") as caught:
        reader = readers.file(damaged, skip_broken=True)
    assert caught[0].filename == __file__
    assert "cut short" in reader.skipped["b/07.jpg"]
    assert "empty" in reader.skipped["c/02.jpg"]
    seen = []
    for shard_id in range(3):
        with pipeline(reader).iterator("numpy", shard_id, 3) as iterator:
            batches = list(iterator)
        assert len(batches) == len(iterator)
        seen += [index for batch in batches for index in batch["index"]]
    assert sorted(seen) == list(range(9))


@pytest.mark.filterwarnings("ignore:Skipping")
def test_a_saved_scan_resumes_and_a_file_that_broke_since_is_refused(damaged):
    reader = readers.file(damaged, skip_broken=True)
    with pipeline(reader).iterator("numpy") as stopped:
        next(stopped)
        state, expected = stopped.state_dict(), next(stopped)
    with pipeline(readers.file(damaged, exclude=reader.skipped)).iterator("numpy") as resumed:
        resumed.load_state_dict(state)
        assert np.array_equal(next(resumed)["image"], expected["image"])
    (damaged / "b/01.jpg").write_bytes(b"")
    with pytest.raises(ValueError, match="had 9 samples and now has 8"):
        pipeline(readers.file(damaged, skip_broken=True)).iterator().load_state_dict(state)


def test_leaving_every_file_out_is_an_error(photos):
    with pytest.raises(ValueError, match=r"Every image under .* was left out, b/01\.jpg because"):
        readers.file(photos, [("b/01.jpg", 0)], exclude=[photos / "b/01.jpg"])
