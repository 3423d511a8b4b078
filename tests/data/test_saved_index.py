import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from restrike.data.saved_index import file_stamp, index_folder, pack_json, read_index, saved_index

ARRAYS = {"odd": np.uint8([1, 2, 3]), "table": np.eye(2), "none": np.zeros((0, 4), int), "names": pack_json(["é"])}


class Build:
    calls = 0

    def __call__(self):
        self.calls += 1
        time.sleep(0.01)
        return ARRAYS


def assert_same(arrays):
    assert list(arrays) == list(ARRAYS)
    for name, array in arrays.items():
        assert array.dtype == ARRAYS[name].dtype and np.array_equal(array, ARRAYS[name])


def test_those_who_ask_at_once_build_once():
    build = Build()
    with ThreadPoolExecutor(6) as pool:
        for arrays in pool.map(lambda _: saved_index("test1", "a", 1, build, "kept"), range(6)):
            assert_same(arrays)
    assert build.calls == 1


def test_a_file_of_format_1_opens():
    assert_same(read_index(Path(__file__).with_name("format_1.index")))


def test_damage_anywhere_is_noticed_and_mended():
    build = Build()
    saved_index("test1", "a", 1, build, "kept")
    (path,) = Path("kept").glob("*.index")
    whole = path.read_bytes()
    for place in range(len(whole)):
        for damaged in (whole[:place], whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]):
            path.write_bytes(damaged)
            assert read_index(path) is None
    assert_same(saved_index("test1", "a", 1, build, "kept"))
    assert build.calls == 2 and path.read_bytes() == whole


def test_an_outdated_index_goes_once_nobody_uses_it():
    held = saved_index("test1", "a", 1, Build(), "kept")
    saved_index("test1", "a", 2, Build(), "kept")
    assert len(list(Path("kept").glob("*.index"))) == 2
    del held
    saved_index("test1", "a", 3, Build(), "kept")
    assert len(list(Path("kept").glob("*.index"))) == 1


def test_a_folder_that_cannot_be_written_costs_only_time():
    Path("file").touch()
    with pytest.warns(UserWarning, match="cannot be kept in .*file/kept .* RESTRIKE_INDEX_DIR"):
        assert_same(saved_index("test1", "a", 1, Build(), "file/kept"))


def test_a_change_at_once_that_keeps_size_and_date_changes_the_stamp():
    stamps = set()
    for digit in "12345":
        Path("data").write_text(digit)
        os.utime("data", (0, 0))
        stamps.add(tuple(file_stamp("data")))
    assert len(stamps) == 5


def test_the_folder_is_the_argument_then_the_variable_then_the_users_cache():
    os.environ.update(RESTRIKE_INDEX_DIR="/b", XDG_CACHE_HOME="/c", HOME="/d")
    assert (index_folder("/a"), index_folder(None)) == (Path("/a"), Path("/b"))
    del os.environ["RESTRIKE_INDEX_DIR"]
    assert index_folder(None) == Path("/c/restrike")
    del os.environ["XDG_CACHE_HOME"]
    assert index_folder(None) == Path("/d/.cache/restrike")
