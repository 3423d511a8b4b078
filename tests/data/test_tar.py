import gzip
import io
import itertools
import os
import pickle
import shutil
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import numpy as np
import pytest

from restrike.data import Pipeline, ops, readers
from restrike.data.errors import ResumeError
from restrike.data.readers import tar_index
from restrike.data.workers import choice
from support.tars import content, write_shards, write_tar

LONG = "folder.v1/" + "long name é " * 12


def samples(reader):
    return [reader[index] for index in range(len(reader))]


def epoch(reader, number=0, **options):
    with Pipeline(reader, batch_size=8, shuffle=True, **options).iterator("numpy") as iterator:
        iterator.seek(number)
        rows = [row for batch in iterator for row in zip(batch["index"].tolist(), batch["image"], strict=True)]
    assert all(image == content(index) for index, image in rows)
    return np.array([index for index, _ in rows])


def by_webdataset(path):
    wds = pytest.importorskip("webdataset")
    decode = wds.autodecode.Decoder([])
    return [decode(sample) for sample in wds.WebDataset(path, shardshuffle=False)]


@pytest.fixture
def scans(monkeypatch):
    made, scan = [], tar_index._scan
    monkeypatch.setattr(tar_index, "_scan", lambda shard, blocks: made.append(shard.name) or scan(shard, blocks))
    return made


def test_shards_from_webdataset_give_what_it_reads():
    wds = pytest.importorskip("webdataset")
    with wds.ShardWriter("train-%03d.tar", maxcount=3, verbose=0) as writer:
        for number in range(8):
            parts = {"jpg": content(number, 511 * number), "cls": number - 1, "txt": f"é {number}", "seg.png": b"mask"}
            parts |= {"json": {"n": [number]}, "npy": np.arange(number), "note.txt.gz": "packed"}
            writer.write({"__key__": f"{LONG * (number % 2)}{number}", **parts})
    theirs = by_webdataset("train-{000..002}.tar")
    names = {"jpg": "image", "cls": "label"}
    expected = [{names.get(end, end): part for end, part in each.items() if end[:2] != "__"} for each in theirs]
    assert len(expected) == 8
    np.testing.assert_equal(samples(readers.tar("train-{000..002}.tar")), expected)
    chosen = readers.tar("train-*.tar", {"key": "__key__", "caption": "text;.TXT"})
    assert samples(chosen) == [{"key": each["__key__"], "caption": each["txt"]} for each in theirs]


@pytest.mark.parametrize("format", ["gnu", "posix", "ustar"])
def test_shards_from_gnu_tar_give_what_webdataset_reads(format):
    if not shutil.which("tar") or b"GNU" not in subprocess.check_output(["tar", "--version"]):
        pytest.skip("needs GNU tar")
    stems = ["a", "sub.dir/b", "sub.dir/c", "d" * 60 + "/" + "e" * 80 if format == "ustar" else LONG]
    for number, stem in enumerate(stems):
        Path("files", stem).parent.mkdir(parents=True, exist_ok=True)
        Path("files", stem + (".JPEG", ".png")[number % 2]).write_bytes(content(number, 700))
        Path("files", stem + ".cls").write_text(f"{number}\n")
    subprocess.run(["tar", f"--format={format}", "--sort=name", "-cf", "sorted.tar", "-C", "files", "."], check=True)
    theirs = by_webdataset("sorted.tar")
    expected = [{"image": each.get("jpeg") or each["png"], "label": each["cls"]} for each in theirs]
    assert len(expected) == 4 and samples(readers.tar("sorted.tar")) == expected
    assert readers.tar("sorted.tar").sample_name(-1) == f"{theirs[-1]['__key__']} in {Path('sorted.tar').absolute()}"

    # All images and then all labels, of which two are one file.
    os.remove("files/sub.dir/c.cls")
    os.link("files/a.cls", "files/sub.dir/c.cls")
    names = sorted((str(path) for path in Path("files").rglob("*.*") if path.is_file()), key=lambda name: name[::-1])
    subprocess.run(["tar", f"--format={format}", "-cf", "unsorted.tar", *names], check=True)
    found = {each["image"]: each["label"] for each in samples(readers.tar("unsorted.tar"))}
    assert found == {content(number, 700): label for number, label in enumerate([0, 1, 0, 3])}


def test_what_is_no_sample_is_passed_over():
    junk = ["._a.jpg", "d/._a.jpg", "./.DS_Store", "__MACOSX/a.jpg", "__meta__/b.json", "LICENSE"]
    path = write_tar("a.tar", {"a.jpg": b"1", **dict.fromkeys(junk, b"junk"), "a.cls": b"4"})
    assert samples(readers.tar(path)) == [{"image": b"1", "label": 4}]


@pytest.mark.parametrize(
    ("members", "expected"),
    [
        ({"a.txt": b"one"}, [{"txt": "one"}]),
        ({"a.png": b"mask", "a.jpg": b"1"}, [{"image": b"1", "png": b"mask"}]),
        ({"a.input.jpg": b"1", "a.output.cls": b"2"}, [{"image": b"1", "label": 2}]),
        ({"a.left.jpg": b"1", "a.right.jpg": b"2"}, [{"left.jpg": b"1", "right.jpg": b"2"}]),
        ({"a.jpg": b"", "a.cls": b"cat"}, [{"image": b"", "label": "cat"}]),
        ({"a.pkl": pickle.dumps(1)}, [{"pkl": pickle.dumps(1)}]),
        ({"\udcff.txt": b"1"}, [{"txt": "1"}]),
        ([("a.txt", b"1"), ("b.txt", b"2"), ("a.txt", b"3")], [{"txt": "1"}, {"txt": "2"}, {"txt": "3"}]),
        ({"a.jpg": b"1", "a.mp4": bytes(50_000), "a.txt": b"2"}, [{"image": b"1", "mp4": bytes(50_000), "txt": "2"}]),
    ],
)
def test_parts_become_fields(members, expected):
    assert samples(readers.tar(write_tar("a.tar", members))) == expected


def test_images_go_through_the_ops_as_those_of_a_folder_do(photos):
    files = readers.file(photos)
    members = {}
    for index, sample in enumerate(samples(files)):
        ending = Path(files.sample_name(index)).suffix
        members |= {f"{index}{ending}": sample["image"], f"{index}.cls": b"%d" % sample["label"]}
    steps = [ops.Decode(), ops.RandomResizedCrop(16), ops.RandomFlip(), ops.Normalize(0.5, 0.2)]
    pipelines = [
        Pipeline(each, steps, batch_size=5, shuffle=True) for each in (files, readers.tar(write_tar("a.tar", members)))
    ]
    np.testing.assert_equal(*(list(pipeline.iterator("numpy")) for pipeline in pipelines))


@pytest.mark.parametrize(
    ("shards", "numbers"),
    [
        ("s/train-{000..002}.tar", [0, 1, 2]),
        ("s/train-0{10..08}.tar", [10, 9, 8]),
        ("s/train-{000..010..5}.tar", [0, 5, 10]),
        ("s/train-{001,00{3,4}}.tar", [1, 3, 4]),
        ("s/train-00[12].tar", [1, 2]),
        ("**/*1.tar", [1]),
        (Path("s"), range(11)),
        (["s/train-007.tar", Path("s/train-00{0,1}.tar")], [7, 0, 1]),
        ("memory://tars/train-{001..002}.tar", [1, 2]),
        ("memory://tars/*0.tar", [0, 10]),
        ("memory://tars", range(11)),
    ],
)
def test_shards_are_named_by_patterns(shards, numbers):
    for path in write_shards("s", [1] * 11):
        fsspec.filesystem("memory").put_file(path, f"/tars/{Path(path).name}")
    assert [each["image"] for each in samples(readers.tar(shards))] == list(map(content, numbers))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"shards": "s/train-{000..003}.tar"}, "2 of 4 shards do not exist: .*train-002.tar, .*train-003.tar"),
        ({"shards": "s/val-*.tar"}, r"No shard matches s/val-\*.tar"),
        ({"shards": []}, "shards is empty"),
        ({"shards": 3}, "3, which is not a path"),
        ({"shards": "s/{0..999999999}.tar"}, "more than 1,000,000 shards"),
        ({"shards": "pipe:cat s/train-000.tar"}, "is a command"),
        ({"fields": ["jpg"]}, "dict from names to endings"),
        ({"fields": {"caption": "txt"}}, r"4 of 4 samples lack a part: 00000 in .* has no .txt part, only .cls, .jpg"),
        ({"shards_at_once": 0}, "shards_at_once=0"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    write_shards("s", [2, 2])
    with pytest.raises((OSError, TypeError, ValueError), match=message):
        readers.tar(**{"shards": "s", **arguments})


def test_a_shard_that_is_cut_anywhere_is_named():
    whole = Path(write_tar("whole.tar", {LONG + ".jpg": bytes(600), LONG + ".cls": b"1", "b.jpg": b"2", "b.cls": b"2"}))
    data = whole.read_bytes()
    for length in range(0, -(-len(data.rstrip(b"\0")) // 512) * 512 + 1, 256):
        Path(f"cut-{length}.tar").write_bytes(data[:length])
    for path in Path().glob("cut-*"):
        with pytest.raises(ValueError, match=f"{path} .* is truncated"):
            readers.tar([whole, path])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (gzip.compress, "is compressed with gzip"),
        (lambda data: b"\x28\xb5\x2f\xfd" + bytes(range(256)) * 4, "is compressed with zstd"),
        (lambda data: b"version https://git-lfs", "is not a tar file"),
        (lambda data: data[:2048] + b"x" + data[2049:], "damaged at or after 00000.cls"),
        (lambda data: data[:2048] + bytes(2048) + data[4096:], "damaged at or after 00000.cls"),
    ],
)
def test_a_compressed_or_damaged_shard_is_named(spoil, message):
    path = Path(write_shards("s", [3, 1])[0])
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(ValueError, match=f"train-000.tar .*{message}"):
        readers.tar("s")


def test_a_sample_with_a_missing_part_is_named_or_left_out():
    members = {"a.jpg": b"1", "a.png": b"m", "b.png": b"m", "c.jpg": b"3", "c.png": b"m", "README.md": b"?"}
    path = write_tar("a.tar", members)
    with pytest.raises(ValueError, match=r"2 of 4 .*: b in .*a.tar has no .jpg part, only .png.*skip_incomplete"):
        readers.tar(path)
    with pytest.warns(UserWarning, match="2 of 4 samples lack a part"):
        reader = readers.tar(path, skip_incomplete=True)
    assert [each["image"] for each in samples(reader)] == [b"1", b"3"] and reader.sample_name(1).startswith("c in")
    assert [name.split()[0] for name in reader.skipped] == ["b", "README"]


def test_a_name_that_is_used_again_lends_no_part_to_the_earlier_sample():
    members = [("a.jpg", b"1"), ("b.cls", b"2"), ("b.jpg", b"2"), ("a.cls", b"3"), ("a.jpg", b"3")]
    with pytest.warns(UserWarning, match="1 of 3 samples lack a part"):
        reader = readers.tar(write_tar("a.tar", members), skip_incomplete=True)
    assert samples(reader) == [{"image": b"2", "label": 2}, {"image": b"3", "label": 3}]


def test_a_hard_link_is_followed_or_named():
    def linked(target):
        link = tarfile.TarInfo("b.jpg")
        link.type, link.linkname = tarfile.LNKTYPE, target
        with tarfile.open(write_tar("a.tar", {"./a.jpg": b"1"}), "a") as archive:
            archive.addfile(link)
        return readers.tar("a.tar")

    assert samples(linked("a.jpg")) == [{"image": b"1"}] * 2
    with pytest.raises(ValueError, match=r"b\.jpg: it is a hard link to gone\.jpg"):
        linked("gone.jpg")


def test_symbolic_links_are_warned_of():
    link = tarfile.TarInfo("b.jpg")
    link.type, link.linkname = tarfile.SYMTYPE, "../blobs/1"
    with tarfile.open(write_tar("a.tar", {"a.jpg": b"1"}), "a") as archive:
        archive.addfile(link)
    with pytest.warns(UserWarning, match="symbolic links.*--dereference"):
        assert len(readers.tar("a.tar")) == 1


def test_an_unfinished_download_of_the_full_size_is_named_but_a_large_record_is_not():
    path = Path(write_shards("s", [4], size=500_000)[0])
    data = path.read_bytes()
    path.write_bytes(data.ljust(4 << 20, b"\0"))  # as by `tar -b 8192`
    assert len(readers.tar(path)) == 4
    path.write_bytes(data[:400_000].ljust(len(data), b"\0"))
    with pytest.raises(ValueError, match="zeros, as after an unfinished download"):
        readers.tar(path)


def test_a_guess_between_two_images_is_named():
    with pytest.warns(UserWarning, match=r"both \.png and \.tif parts"):
        readers.tar(write_tar("a.tar", {"a.tif": b"image", "a.png": b"mask"}))


def test_rare_repeated_and_undecodable_parts_are_named():
    with pytest.warns(UserWarning, match="Only some samples .* txt"):
        readers.tar(write_tar("rare.tar", {"a.jpg": b"", "b.jpg": b"", "c.jpg": b"", "c.txt": b""}))
    with pytest.raises(ValueError, match=r"twice.tar holds a.JPG twice"):
        readers.tar(write_tar("twice.tar", {"a.jpg": b"", "a.JPG": b""}))
    with pytest.raises(ValueError, match="no samples in"):
        readers.tar(write_tar("empty.tar", {}))
    np.save(pickled := io.BytesIO(), np.array([{}]))
    for ending, data in [("json", b"{"), ("npy", pickled.getvalue())]:
        pipeline = Pipeline(readers.tar(write_tar(f"{ending}.tar", {f"cat.{ending}": data})), batch_size=1)
        with pytest.raises(RuntimeError, match=rf"cat in .*{ending}.tar.*field '{ending}' cannot be decoded"):
            next(pipeline.iterator("numpy"))


def test_the_index_is_built_once_even_by_many_at_a_time(scans):
    paths = write_shards("s", [3, 4])
    with ThreadPoolExecutor(4) as pool:
        opened = list(pool.map(readers.tar, ["s"] * 4))
    assert all(len(samples(reader)) == 7 for reader in [*opened, pickle.loads(pickle.dumps(opened[0]))])
    assert sorted(scans) == list(map(os.path.abspath, paths)) and len(os.listdir("s")) == 2


def test_a_damaged_index_is_built_again_and_an_unwritable_folder_is_named_once(scans):
    write_shards("s", [3, 4])
    expected = samples(readers.tar("s", index_dir="kept"))
    for path in Path("kept").rglob("*.index"):
        path.write_bytes(path.read_bytes()[:-9])
    assert samples(readers.tar("s", index_dir="kept")) == expected and len(scans) == 4
    Path("file").touch()
    with pytest.warns(UserWarning, match="cannot be kept") as caught:
        assert samples(readers.tar("s", index_dir="file/below")) == expected
    assert (len(caught), len(scans)) == (1, 6)


def test_a_rewritten_shard_never_meets_its_old_index():
    path = write_tar("a.tar", {"a.jpg": b"1", "a.cls": b"1"})
    old, status = readers.tar(path), os.stat(path)
    assert old[0] == {"image": b"1", "label": 1}
    write_tar(path, {"b.cls": b"2", "b.jpg": b"22"})
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert os.path.getsize(path) == status.st_size
    with pytest.raises(OSError, match=r"a\.tar has changed since it was indexed"):
        old[0]
    assert readers.tar(path)[0] == {"image": b"22", "label": 2}


def test_moved_shards_resume_and_changed_ones_are_named():
    def iterator(shards, **options):
        return Pipeline(readers.tar(shards, **options), batch_size=2, shuffle=True).iterator("numpy")

    paths = write_shards("s", [3, 4, 2])
    unbroken = iterator("s", shards_at_once=2)
    next(unbroken)
    state, rest = unbroken.state_dict(), list(unbroken)
    assert state["fingerprint"]["members"] == "413d719c2f2bdf09e6e8d8398f34721d"
    for number, path in enumerate(paths):
        fsspec.filesystem("memory").put_file(path, f"/moved/{number}.tar")
    moved = iterator("memory://moved/*.tar", shards_at_once=2)
    moved.load_state_dict(state)
    np.testing.assert_equal(list(moved), rest)
    write_shards("relabelled", [3, 4, 2], label=lambda number: 1)
    for changed, message in [
        (iterator("s"), "shards_at_once was 2 and is now 'not set'"),
        (iterator(paths[::-1], shards_at_once=2), "in another order"),
        (iterator("relabelled", shards_at_once=2), "labels in its shards are different"),
    ]:
        with pytest.raises(ResumeError, match=message):
            changed.load_state_dict(state)


@pytest.mark.parametrize("balanced", [False, True])
def test_a_shuffle_by_shards_works_through_a_few_at_a_time(balanced):
    write_shards("s", [20] * 8, label=lambda number: int(number % 4 == 0))
    reader, plain = readers.tar("s", shards_at_once=3), readers.tar("s")
    if balanced:
        reader, plain = readers.balanced(reader), readers.balanced(plain)
    groups = []
    for number in range(2):
        indices = epoch(reader, number)
        assert sorted(indices) == sorted(epoch(plain, number)) and abs(np.diff(indices)).tolist().count(1) < 30
        shards = (indices // 20).tolist()
        cuts = [place for place in range(161) if set(shards[:place]).isdisjoint(shards[place:])]
        groups.append([set(shards[start:stop]) for start, stop in itertools.pairwise(cuts)])
        assert sorted(map(len, groups[-1])) == [2, 3, 3]
    assert groups[0] != groups[1]


@pytest.mark.skipif(sys.platform != "linux", reason="counts the files in /proc")
def test_many_shards_keep_few_files_open_and_pickle_small():
    for number in range(150):
        write_tar(f"s/{number:03}.tar", {f"{number}.jpg": content(number)}, tarfile.GNU_FORMAT)
    before = len(os.listdir("/proc/self/fd"))
    reader = readers.tar("s")
    size = len(pickle.dumps(reader))
    assert sorted(epoch(reader, num_threads=3)) == list(range(150))
    assert len(os.listdir("/proc/self/fd")) <= before + 64 and len(pickle.dumps(reader)) == size


def test_an_index_of_the_first_format_is_read(scans):
    path = write_tar("a.tar", {"a.jpg": b"1", "a.cls": b"4", "b.png": b"22", "b.cls": b"5"})
    digest = readers.tar(path, index_dir="kept").fingerprint()
    (saved,) = Path("kept").rglob("*.index")
    shutil.copy(Path(__file__).with_name("tar_format_1.index"), saved)
    reader = readers.tar(path, index_dir="kept")
    assert samples(reader) == [{"image": b"1", "label": 4}, {"image": b"22", "label": 5}]
    assert (reader.fingerprint(), reader.sample_name(1)[0], len(scans)) == (digest, "b", 1)


@pytest.mark.skipif(sys.platform != "linux", reason="workers need Linux")
def test_worker_processes_give_the_batches_of_threads():
    write_shards("s", [7, 9, 4])
    mix = readers.mix([readers.balanced(readers.tar("s", shards_at_once=2)), readers.tar("s/*0.tar")], [3, 1])
    pipeline = Pipeline(mix, batch_size=4, shuffle=True, num_workers=2)
    with pipeline.iterator("numpy") as iterator:
        np.testing.assert_equal(list(iterator), list(pipeline.replace(num_workers=0).iterator("numpy")))
        assert len(iterator.worker_pids) == 2


def test_shards_go_to_workers_by_default_only_with_ops_and_not_from_memory():
    fsspec.filesystem("memory").put_file(write_shards("s", [1])[0], "/alone/a.tar")
    recipes = [[readers.tar("s")], [readers.tar("s"), ops.Decode()], [readers.tar("memory://alone"), ops.Decode()]]
    assert [choice.seconds_before_workers(parts) is not None for parts in recipes] == [False, True, False]


@pytest.mark.slow
def test_check_resume_finds_nothing_lost_in_a_mix_of_shards():
    from restrike import Trainer
    from restrike.testing import check_resume
    from support import runs

    def features(sample, rng):
        return {"x": rng.normal(size=4).astype(np.float32) + sample["image"][-2], "y": sample["label"] % 2}

    def train():
        mix = readers.mix([readers.balanced(readers.tar("s", shards_at_once=2)), readers.tar("s")], [3, 1])
        module = runs.Recorder(lambda: Pipeline(mix, [features], batch_size=4, shuffle=True))
        Trainer(max_epochs=2, **runs.BARE).fit(module)

    write_shards("s", [7, 9, 4])
    report = str(check_resume(train, steps=0, ignore=["trace"]))
    assert "bit for bit" in report and "readers" not in report and "_tables" not in report
