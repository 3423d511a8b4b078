import gc
import json
import subprocess
import sys
import threading
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

jax = pytest.importorskip("jax")

from jax.sharding import Mesh, NamedSharding, PartitionSpec  # noqa: E402

from restrike.data import Pipeline, ops, readers  # noqa: E402
from restrike.data.buffers import BufferPool  # noqa: E402
from restrike.data.jax import ArraySpec, data_iterator, peekable_data_iterator  # noqa: E402

# A deprecated way to hand arrays over is what the next JAX would break.
pytestmark = pytest.mark.filterwarnings("error::DeprecationWarning")
both = pytest.mark.parametrize("decorator", [data_iterator, peekable_data_iterator])


def cpus(count=4):
    return jax.devices("cpu")[:count]


def by_rows(count=4, *spec):
    return NamedSharding(Mesh(np.array(cpus(count)), ("batch",)), PartitionSpec(*(spec or ["batch"])))


def table(size=22, width=3, **settings):
    x = np.arange(size * width, dtype=np.float32).reshape(size, width)
    return Pipeline(readers.arrays(x=x, y=np.arange(size) * 2), **{"shuffle": True, **settings})


def plain(batch):
    return {field: np.asarray(value).tolist() for field, value in batch.items()}


def epochs(iterator, count=1):
    return [plain(batch) for _ in range(count) for batch in iterator]


def on_host(pipeline):
    return epochs(pipeline.iterator(output="numpy"))


@pytest.fixture
def coco(tmp_path, texture):
    images, objects = [], []
    for number in range(19):
        cv2.imwrite(str(tmp_path / f"{number}.jpg"), texture(20, 30, seed=number))
        images.append({"id": number, "file_name": f"{number}.jpg", "height": 20, "width": 30})
        objects += [{"image_id": number, "category_id": 1 + box, "bbox": [box, 2, 9, 8]} for box in range(number % 4)]
    (tmp_path / "instances.json").write_text(json.dumps({"images": images, "annotations": objects}))

    def pipeline(**options):
        reader = readers.coco(tmp_path, tmp_path / "instances.json", **options)
        return Pipeline(reader, [ops.Decode(), ops.RandomResizedCrop(7), ops.RandomFlip()], shuffle=True)

    return pipeline


@both
@pytest.mark.parametrize("devices", [4, 2])
@pytest.mark.parametrize("max_boxes", [None, 5])
def test_coco_resumes_from_every_batch_also_on_fewer_devices(coco, decorator, devices, max_boxes):
    iterator, unbroken, saved = decorator(sharding=by_rows())(coco)(max_boxes=max_boxes, batch_size=8), [], []
    for _ in range(2):
        for batch in iterator:
            unbroken.append(plain(batch))
            saved.append(json.loads(json.dumps(iterator.checkpoints())))
    assert unbroken[:3] == on_host(coco(max_boxes=max_boxes).replace(batch_size=8, last_batch="fill"))
    assert sorted(index for batch in unbroken[:3] for index in batch["index"]) == [-1] * 5 + list(range(19))
    for done in range(1, 6):  # 3 is the last batch of an epoch
        resumed = decorator(sharding=by_rows(devices))(coco)(
            max_boxes=max_boxes, batch_size=8, checkpoints=saved[done - 1]
        )
        first = next(resumed)
        assert len(first["image"].sharding.device_set) == devices
        rest = [plain(next(resumed)) for _ in range(2 - done % 3)] + (epochs(resumed) if done < 3 else [])
        assert [plain(first), *rest] == unbroken[done:]


@settings(derandomize=True, deadline=None, max_examples=30, database=None)
@given(st.integers(1, 40), st.integers(1, 17), st.integers(1, 3), st.lists(st.booleans(), max_size=12), st.data())
def test_any_layout_and_any_peeks_give_the_pipelines_batches(size, width, rows, peeks, data):
    def start(checkpoints):
        count = data.draw(st.sampled_from([1, 2, 4]))
        layout = data.draw(st.sampled_from([{"sharding": by_rows(count)}, {"devices": cpus(count)}]))
        return peekable_data_iterator(**layout)(table)(size, width, batch_size=4 * rows, checkpoints=checkpoints)

    host = table(size, width, batch_size=4 * rows, last_batch="fill").iterator(output="numpy")
    iterator = start(None)
    for peeks_first in peeks:
        if peeks_first:
            iter(iterator).peek_async()
            iterator = start(iterator.checkpoints())
        batch, expected = next(iter(iterator)), next(iter(host))
        assert {f: np.reshape(np.asarray(v), expected[f].shape).tolist() for f, v in batch.items()} == plain(expected)


@both
def test_bare_with_overrides(decorator):
    @decorator
    def numbers(size):
        """Some rows."""
        return table(size, batch_size=3)

    assert (numbers.__name__, numbers.__doc__) == ("numbers", "Some rows.")
    assert epochs(numbers(10)) == on_host(table(10, batch_size=3))
    with numbers(10, batch_size=4, seed=5, num_threads=2, device_id=len(jax.local_devices()) - 1) as iterator:
        batches = list(iterator)
        assert (len(iterator), iterator.epoch) == (3, 1)
    assert list(map(plain, batches)) == on_host(table(10, batch_size=4, seed=5))
    assert batches[0]["x"].devices() == {jax.local_devices()[-1]}


def test_a_function_gets_the_settings_that_it_names():
    def sized(batch_size, seed=1):
        return table(batch_size * 2, seed=seed)

    iterator = data_iterator(sharding=by_rows())(sized)(batch_size=8, device_id=0)
    assert epochs(iterator) == on_host(table(16, batch_size=8, seed=1))


@both
def test_output_map_picks_fields_and_the_filling_is_still_marked(decorator):
    iterator = decorator(output_map=["y"], sharding=by_rows())(table)(10, batch_size=8)
    seen = [(list(batch), iterator.is_nonpadding.tolist()) for batch in iterator]
    assert seen == [(["y"], [True] * 8), (["y"], [True] * 2 + [False] * 6)]
    assert len(decorator(sharding=by_rows())(table)(10, last_batch="drop", batch_size=8)) == 1


def test_each_field_may_have_its_own_sharding():
    mesh = Mesh(np.array(cpus()).reshape(2, 2), ("batch", "model"))
    shardings = {"x": NamedSharding(mesh, PartitionSpec("batch", "model")), "y": NamedSharding(mesh, PartitionSpec())}
    batches = list(data_iterator(sharding=shardings)(table)(8, 6, batch_size=4))
    assert {field: batches[0][field].sharding for field in shardings} == shardings
    assert [shard.data.shape for shard in batches[0]["x"].addressable_shards] == [(2, 3)] * 4
    assert list(map(plain, batches)) == on_host(table(8, 6, batch_size=4))


def test_devices_give_what_pmap_takes():
    devices = cpus()[::-1]
    batch = next(data_iterator(devices=devices)(table)(batch_size=8))
    rows = np.array(on_host(table(batch_size=8))[0]["x"]).reshape(4, 2, 3)
    assert jax.pmap(lambda x: x.sum(), devices=devices)(batch["x"]).tolist() == rows.sum((1, 2)).tolist()
    assert {shard.index[0].start: shard.device for shard in batch["x"].addressable_shards} == dict(enumerate(devices))


@pytest.mark.parametrize("layout", ["one", "sharding", "devices"])
@pytest.mark.parametrize("source", ["arrays", "odd arrays", "op", "images", "large"])
def test_no_copy_is_made_and_held_batches_keep_their_values(monkeypatch, photos, layout, source):
    written, allocate = [], BufferPool.allocate

    def noting_addresses(self, shape, dtype):
        array = allocate(self, shape, dtype)
        written.append(range(array.ctypes.data, array.ctypes.data + array.nbytes))
        return array

    monkeypatch.setattr(BufferPool, "allocate", noting_addresses)
    field, pipeline = {  # Most of these give a device a number of bytes that is no multiple of 64.
        "arrays": lambda: ("x", table(width=16)),
        "odd arrays": lambda: ("x", table(width=3)),
        "op": lambda: ("x", table(width=5, ops=[lambda sample, rng: sample])),
        "images": lambda: ("image", Pipeline(readers.file(photos), [ops.Decode(), ops.RandomResizedCrop(5)])),
        "large": lambda: ("x", table(width=1 << 16)),  # these buffers are recycled
    }[source]()
    options = {"one": {"sharding": by_rows(1)}, "sharding": {"sharding": by_rows()}, "devices": {"devices": cpus()}}
    iterator = data_iterator(lambda: pipeline, **options[layout])(batch_size=4, num_threads=0)
    held = next(iterator)[field]
    for shard in held.addressable_shards:
        assert any(shard.data.unsafe_buffer_pointer() in memory for memory in written)
    one_shard = next(iterator)[field].addressable_shards[-1].data
    expected = [batch[field].copy() for batch in pipeline.replace(batch_size=4).iterator(output="numpy")]
    gc.collect(0)
    for _ in range(100):
        next(iter(iterator))
    np.testing.assert_array_equal(np.reshape(np.asarray(held), expected[0].shape), expected[0])
    np.testing.assert_array_equal(np.from_dlpack(one_shard).ravel(), expected[1].ravel()[-one_shard.size :])


def test_a_peeked_batch_is_not_consumed():
    make = peekable_data_iterator(output_map=["x", "y"], sharding=by_rows())(table)
    iterator, expected = make(batch_size=8), epochs(make(batch_size=8), 2)
    spec = {"x": ArraySpec(np.dtype("float32"), (8, 3)), "y": ArraySpec(np.dtype("int32"), (8,))}
    for batch in expected[:3]:
        before, future = iterator.checkpoints(), iterator.peek_async()
        assert iterator.checkpoints() == before and iterator.element_spec == spec
        iterator.close()
        assert plain(iterator.peek()) == plain(next(iter(iterator))) == plain(future.result()) == batch
    with pytest.raises(StopIteration):
        iterator.peek()
    assert iterator.element_spec == spec
    assert epochs(iterator) == expected[3:]


def test_peek_async_does_not_wait_and_a_failed_batch_is_tried_again():
    released, failures = threading.Event(), [OSError("gone")]

    def slow(sample, rng):
        assert released.wait(60)
        if failures:
            raise failures.pop()
        return sample

    iterator = peekable_data_iterator(table)(ops=[slow], batch_size=4, num_threads=0)
    future = iterator.peek_async()
    assert not future.done() and not future.cancel()
    released.set()
    with pytest.raises(RuntimeError, match="gone"):
        next(iterator)
    assert epochs(iterator) == on_host(table(batch_size=4))


def test_saved_checkpoints_of_format_1_still_load():
    saved = json.loads(Path(__file__).with_name("checkpoints_format_1.json").read_text())
    iterator = data_iterator(sharding=by_rows(2))(table)(batch_size=8, checkpoints=saved)
    assert iterator.checkpoints() == saved
    assert epochs(iterator) == epochs(table(batch_size=8, last_batch="fill").iterator(output="numpy"), 2)[4:]


@pytest.mark.parametrize(
    ("change", "named"),
    [({"seed": 3}, "seed was 0 and is now 3"), ({"size": 9}, "22 samples and now has 9"), ({"width": 2}, "its fields")],
)
def test_checkpoints_of_another_pipeline_are_refused(change, named):
    make = data_iterator(table)
    with pytest.raises(ValueError, match=named):
        make(**change, batch_size=4, checkpoints=make(batch_size=4).checkpoints())


@pytest.mark.parametrize("layout", ["sharding", "devices"])
def test_an_int64_that_does_not_fit_is_an_error(layout):
    options = {"sharding": by_rows()} if layout == "sharding" else {"devices": cpus()}
    pipeline = Pipeline(readers.arrays(id=np.array([1, 2, 3, 2**40]), y=np.arange(4)), batch_size=4)
    with pytest.raises(OverflowError, match=rf"'id'.*{2**40}.*jax_enable_x64"):
        next(data_iterator(lambda: pipeline, **options)())
    assert next(data_iterator(lambda: pipeline, output_map=["y"], **options)())["y"].sum() == 6


@pytest.mark.parametrize(
    ("outputs", "call", "message"),
    [
        (lambda: {"sharding": by_rows(), "devices": cpus()}, {}, "only one of them"),
        (lambda: {"sharding": by_rows()}, {"batch_size": 6}, "batch_size=6.*among 4 devices.*such as 8"),
        (lambda: {"devices": cpus(3)}, {}, "batch_size=4.*among 3 devices"),
        (lambda: {"devices": 4}, {}, "devices=4.*list of JAX devices"),
        (lambda: {"devices": cpus(1) * 2}, {}, "repeats itself"),
        (lambda: {"sharding": PartitionSpec("batch")}, {}, "Pass a jax.sharding.Sharding"),
        (lambda: {"sharding": {"x": by_rows()}}, {}, "none for the field 'y'"),
        (lambda: {"sharding": by_rows(4, None, "batch")}, {}, "does not fit the field 'x'"),
        (lambda: {"output_map": "x"}, {}, "output_map='x'.*list of field names"),
        (lambda: {"output_map": ["x", "label"]}, {}, r"\['label'\].*\['x', 'y', 'index'\]"),
        (dict, {"batch_size": None}, "no batch_size"),
        (dict, {"device_id": 99}, "device_id=99"),
        (dict, {"checkpoints": {"epoch": 0}}, "checkpoints is a dict, not a list"),
        (dict, {"checkpoints": []}, "holds no position"),
        (dict, {"checkpoints": [b"of DALI"]}, "holds no position"),
        (dict, {"checkpoints": [{"epoch": 0}, {"epoch": 1}]}, "positions that differ"),
    ],
)
def test_bad_arguments_are_named(outputs, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        next(data_iterator(**outputs())(table)(**{"batch_size": 4, **call}))


def test_the_function_must_return_a_pipeline():
    with pytest.raises(TypeError, match=r"returned a list\. Return a Pipeline"):
        data_iterator(lambda: [])()
    with pytest.raises(TypeError, match="Cannot decorate a list"):
        data_iterator(["image"])


def test_needs_no_torch_and_a_stuck_peek_does_not_hold_up_the_exit():
    script = """
import sys, threading
from restrike.data import Pipeline, readers
from restrike.data.jax import peekable_data_iterator
make = peekable_data_iterator(lambda *ops: Pipeline(readers.arrays(x=[1, 2]), ops, batch_size=2, num_threads=0))
print(make().peek()["x"], {"torch", "pytorch_lightning", "lightning"} & set(sys.modules))
make(lambda sample, rng: threading.Event().wait()).peek_async()
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120) == "[1 2] set()\n"


@pytest.mark.gpu
def test_batches_reach_the_gpus():
    if jax.default_backend() != "gpu":
        pytest.skip("needs a JAX that is built for CUDA")
    sharding, rows = (
        NamedSharding(Mesh(np.array(jax.devices()), ("batch",)), PartitionSpec("batch")),
        2 * jax.device_count(),
    )
    batches = list(data_iterator(sharding=sharding)(table)(width=1 << 17, batch_size=rows))
    assert all(batch["x"].sharding == sharding for batch in batches)
    assert list(map(plain, batches)) == on_host(table(width=1 << 17, batch_size=rows, last_batch="fill"))


@pytest.mark.skipif(sys.platform != "linux", reason="workers need Linux")
def test_workers_fill_each_devices_block_after_jax_has_started():
    rows = np.random.default_rng(0).random((48, 9001), np.float32)  # so that the blocks of one array would be unaligned
    sharding = NamedSharding(Mesh(np.array(cpus()), ("rows",)), PartitionSpec("rows"))

    @data_iterator(sharding=sharding)
    def pipeline():
        return Pipeline(readers.arrays(x=rows, small=rows[:, :3]), num_workers=1)

    batches = list(pipeline(batch_size=8))
    assert {batch["x"].sharding for batch in batches} == {sharding}
    assert np.array_equal(np.concatenate([batch["x"] for batch in batches]), rows)
    assert np.array_equal(np.concatenate([batch["small"] for batch in batches]), rows[:, :3])
