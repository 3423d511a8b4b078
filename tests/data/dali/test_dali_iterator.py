import json
import pickle
import shutil
import struct
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from restrike.data.dali import DALIPipeline
from support import sweeps

dali = pytest.importorskip("nvidia.dali")
fn = dali.fn
SHUFFLED = {"shuffle_after_epoch": True}
ORDERS = [{}, SHUFFLED, {"random_shuffle": True, "initial_fill": 4}, {"stick_to_shard": True, "pad_last_batch": False}]


def plain(batch):
    return {name: value.tolist() for name, value in batch.items()}


def epochs(iterator, count):
    return [[plain(batch) for batch in iterator] for _ in range(count)]


def ids(batches):
    return [row[0] for batch in batches for row, place in zip(batch["id"], batch["index"], strict=True) if place >= 0]


def test_importing_loads_no_framework():
    code = "import sys, restrike.data.dali; assert not {'nvidia.dali', 'torch', 'jax'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(("last_batch", "policy"), [("partial", "PARTIAL"), ("drop", "DROP"), ("fill", "FILL")])
def test_batches_equal_those_of_dalis_own_iterator(samples, last_batch, policy):
    data, order = samples(11), {"random_shuffle": True}
    ours = epochs(data.file(order, batch_size=3, seed=5, last_batch=last_batch).iterator(), 3)
    theirs = data.ready_built(policy=policy, reader=order, seed=5, auto_reset=True)
    for epoch in ours:
        assert [{"image": b["image"], "id": b["id"]} for b in epoch] == [plain(batch) for (batch,) in theirs]


@settings(max_examples=sweeps.examples(40), derandomize=True, deadline=None, database=None)
@given(
    size=st.integers(4, 14),
    batch_size=st.integers(1, 5),
    shards=st.integers(1, 3),
    last_batch=st.sampled_from(["partial", "drop", "fill"]),
    order=st.sampled_from(ORDERS),
    filler=st.booleans(),
    stop=st.integers(0, 12),
)
def test_any_layout_has_whole_epochs_and_resumes(samples, size, batch_size, shards, last_batch, order, filler, stop):
    pipeline = samples(size).file(order, batch_size=batch_size, last_batch=last_batch)
    if last_batch == "drop" and size // shards < batch_size:
        with pytest.raises(ValueError, match="leaves no batch"):
            len(pipeline.iterator("numpy", 0, shards))
        return
    seen = [[], [], []]
    for shard in range(shards):
        iterator, batches, states = pipeline.iterator("numpy", shard, shards, filler=filler), [], []
        for epoch in range(3):
            length, before = len(iterator), len(batches)
            for batch in iterator:
                batches.append(plain(batch))
                states.append(iterator.state_dict())
            assert len(batches) - before == length > 0
            seen[epoch] += ids(batches[before:])
        assert all(batch["id"] for batch in batches)
        done = stop % len(batches)
        resumed = pipeline.iterator("numpy", shard, shards, filler=filler)
        resumed.load_state_dict(json.loads(json.dumps(states[done])))
        rest = [batch for epoch in epochs(resumed, 3) for batch in epoch]
        assert rest[: len(batches) - done - 1] == batches[done + 1 :]
    kept = size // shards // batch_size * batch_size * shards if last_batch == "drop" else size
    assert all(len(epoch) == len(set(epoch)) == kept for epoch in seen)


def test_a_loop_that_stops_at_len_is_followed_by_a_whole_epoch(samples):
    iterator = samples(7).file(batch_size=3, last_batch="drop").iterator()
    for _ in range(3):
        assert ids(plain(b) for _, b in zip(range(len(iterator)), iterator, strict=False)) == [0, 1, 2, 3, 4, 5]


def test_26_files_in_4_shards_give_no_empty_batch(samples):
    pipeline = samples(26).file(batch_size=6)
    rows = [[len(batch["id"]) for batch in pipeline.iterator("torch", shard, 4)] for shard in range(4)]
    assert rows == [[6], [6, 1], [6], [6, 1]]
    assert [batch["index"].tolist() for batch in pipeline.iterator("torch", 0, 4, filler=True)][1] == [-1]


def test_the_seed_sets_the_full_shuffle(samples):
    data = samples(12)
    orders = [[ids(e) for e in epochs(data.file(SHUFFLED, batch_size=4, seed=s).iterator(), 2)] for s in (0, 0, 1)]
    assert orders[0] == orders[1]
    assert len({tuple(order) for order in orders[0] + orders[2]}) == 4


@pytest.mark.parametrize("output", ["torch", "numpy", "jax"])
@pytest.mark.parametrize("dynamic", [True, False])
def test_a_held_batch_stays_valid(samples, dynamic, output):
    pytest.importorskip(output)
    data = samples(12)
    pipeline = data.file(batch_size=2).replace(graph=partial(data.file_graph(), data.root, exec_dynamic=dynamic))
    with pipeline.iterator(output) as iterator:
        held = [(batch, plain(batch)) for _ in range(2) for batch in iterator]
    assert all(plain(batch) == as_it_came for batch, as_it_came in held)
    assert type(held[0][0]["image"]).__module__.startswith(output)


def test_coco_annotations_are_padded_and_counted(samples):
    data = samples(4)
    first, second = data.coco(batch_size=3).iterator()
    assert first.keys() == second.keys() == {"image", "boxes", "num_boxes", "labels", "num_labels", "id", "index"}
    assert first["num_boxes"].tolist() == [0, 1, 2]
    assert first["labels"].tolist() == [[-1, -1], [1, -1], [1, 2]]
    assert first["boxes"][1, :, 1:].tolist() == [[2 / 16, 4 / 16, 8 / 16], [0, 0, 0]]
    assert second["boxes"].shape == (1, 0, 4)
    assert {b["boxes"].shape[1] for b in data.coco(batch_size=3, ragged={"boxes": 5}).iterator()} == {5}
    with pytest.raises(ValueError, match=r"2 rows of 'boxes'.*Raise it"):
        next(data.coco(batch_size=3, ragged={"boxes": 1}).iterator())


@pytest.mark.parametrize(
    ("change", "shards", "named"),
    [
        ({}, 1, "num_shards was 2 and is now 1"),
        ({"batch_size": 3}, 2, "batch_size was 2 and is now 3"),
        ({"seed": 1}, 2, "seed was 0 and is now 1"),
        ({"reader": SHUFFLED}, 2, "order was sequential and is now shuffle_after_epoch"),
    ],
)
def test_another_layout_is_refused(samples, change, shards, named):
    data = samples(8)
    saved = data.file(batch_size=2).iterator("torch", 0, 2)
    next(saved)
    with pytest.raises(ValueError, match=f"{named}.*resume_data=False"):
        data.file(**{"batch_size": 2, **change}).iterator("torch", 0, shards).load_state_dict(saved.state_dict())


def test_moved_data_resumes_and_changed_data_is_refused(samples, tmp_path):
    data = samples(6)
    saved = data.file(batch_size=2).iterator()
    next(saved)
    state = saved.state_dict()
    data.root = shutil.copytree(data.root, tmp_path / "moved")
    moved = data.file(batch_size=2, num_threads=2).iterator()
    moved.load_state_dict(state)
    assert epochs(moved, 2) == epochs(saved, 2)
    (data.root / "00" / "image.jpg").rename(data.root / "00" / "other.jpg")
    with pytest.raises(ValueError, match="file names or labels are different"):
        data.file(batch_size=2).iterator().load_state_dict(state)


def external(source, **options):
    @dali.pipeline_def
    def graph():
        return fn.external_source(source, batch=False, name="numbers") + fn.random.uniform()

    return DALIPipeline(graph, ["x"], **{"batch_size": 2, "size": 6, "num_threads": 1, **options})


def six_numbers(info):
    if info.idx_in_epoch == 6:
        raise StopIteration
    return np.float32([100 * info.epoch_idx + 10 * info.idx_in_epoch])


@pytest.mark.parametrize("output", ["torch", "jax"])
def test_an_external_function_resumes_from_every_batch(output):
    pytest.importorskip(output)
    iterator = external(six_numbers).iterator(output)
    run = [(plain(batch), iterator.state_dict()) for _ in range(3) for batch in iterator]
    assert [round(batch["x"][0][0], -1) for batch, _ in run] == [0, 20, 40, 100, 120, 140, 200, 220, 240]
    for done, (_, state) in enumerate(run[:6], 1):
        resumed = external(six_numbers).iterator(output)
        resumed.load_state_dict(state)
        assert [b for epoch in epochs(resumed, 3) for b in epoch][: 9 - done] == [b for b, _ in run[done:]]


def test_a_tfrecord_reader_has_whole_epochs_and_resumes(tmp_path):
    from nvidia.dali import tfrecord

    def field(number, content):
        return bytes([number << 3 | 2, len(content)]) + content

    records = []
    for number in range(5):
        example = field(1, field(1, field(1, b"id") + field(2, field(3, field(1, bytes([number]))))))
        records.append(struct.pack("<QI", len(example), 0) + example + bytes(4))
    (tmp_path / "records").write_bytes(b"".join(records))
    (tmp_path / "index").write_text("".join(f"{n * len(each)} {len(each)}\n" for n, each in enumerate(records)))

    @dali.pipeline_def
    def graph():
        features = {name: tfrecord.FixedLenFeature([1], tfrecord.int64, -1) for name in ("absent", "id")}
        paths = {"path": str(tmp_path / "records"), "index_path": str(tmp_path / "index")}
        return fn.readers.tfrecord(**paths, features=features)["id"]

    pipeline = DALIPipeline(graph, ["id"], batch_size=2, num_threads=1)
    saved, resumed = pipeline.iterator(), pipeline.iterator()
    next(saved)
    resumed.load_state_dict(saved.state_dict())
    assert [ids(epoch) for epoch in epochs(resumed, 2)] == [[2, 3, 4], [0, 1, 2, 3, 4]]


def test_a_scalar_made_from_coco_annotations_is_not_padded(samples):
    root = samples(3).root

    @dali.pipeline_def
    def graph():
        return fn.readers.coco(file_root=str(root), annotations_file=str(root / "annotations.json"))[1].shape()[0]

    (batch,) = DALIPipeline(graph, ["count"], batch_size=3, num_threads=1)
    assert plain(batch) == {"count": [0, 1, 2], "index": [0, 1, 2]}


@pytest.mark.parametrize("order", [{"random_shuffle": True, "seed": 3}, {**SHUFFLED, "shuffle_after_epoch_seed": 3}])
def test_a_reader_with_its_own_seed_does_not_repeat_an_epoch_when_built_anew(samples, order):
    pipeline = samples(9).file(order, batch_size=3)
    iterator, resumed, orders = pipeline.iterator(), pipeline.iterator(), set()
    for epoch in range(3):
        iterator.seek(epoch)
        first = plain(next(iterator))
        resumed.load_state_dict(iterator.state_dict())
        (rest,) = epochs(iterator, 1)
        assert epochs(resumed, 1) == [rest]
        orders.add(tuple(ids([first, *rest])))
    assert len(orders) == 3


def test_a_source_that_dali_cannot_restore_is_named():
    pipeline = external([np.float32([number]) for number in range(20)])
    iterator = pipeline.iterator()
    next(iterator)
    with pytest.raises(ValueError, match=r"external_source 'numbers' \(list\).*resume_data=False"):
        pipeline.iterator().load_state_dict(iterator.state_dict())


def test_a_graph_may_have_parameters_named_as_dalis_settings():
    @dali.pipeline_def(enable_conditionals=True)
    def graph(batch_size, seed):
        value = fn.random.uniform(range=(0, 1))
        if value > 0.5:
            value = value + batch_size
        return value

    first, second = (epochs(DALIPipeline(graph, ["x"], batch_size=4, size=8).iterator(), 1) for _ in range(2))
    assert first == second
    assert {int(x) for batch in first[0] for x in batch["x"]} == {0, 4}


def constant():
    return np.zeros(1)


def test_bad_input_names_its_cause(samples):
    data = samples(4)
    good = data.file(batch_size=2)
    for change, message in [
        ({"last_batch": "PARTIAL"}, "last_batch='PARTIAL' is not known"),
        ({"graph": good.graph(batch_size=2)}, "without calling it"),
        ({"graph": constant}, "must be a @pipeline_def function"),
        ({"output_map": "image"}, "not a list of names"),
        ({"output_map": ["image"]}, "the graph has 2 output"),
        ({"output_map": ["image", "index"]}, "another name"),
        ({"reader_name": "reader"}, r"Pass one of \['Reader'\]"),
        ({"batch_size": None}, "no batch_size"),
        ({"ragged": {"boxes": 3}}, "output_map lacks"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            len(good.replace(**change).iterator())
    with pytest.raises(ValueError, match="ended after 3 of this shard's 4 batches"):
        list(external(six_numbers, size=8))
    with pytest.raises(ValueError, match="only a first axis can be padded"):
        list(external(lambda info: np.zeros((2, info.idx_in_epoch + 1), np.float32)))
    with pytest.raises(ValueError, match="no position in a DALIPipeline"):
        good.iterator().load_state_dict(pickle.dumps({}))


def test_a_graph_that_cannot_be_sharded_is_refused(samples):
    root = str(samples(4).root)

    @dali.pipeline_def
    def ignores_them(shard_id=0, num_shards=1):
        return fn.readers.file(file_root=root)[1]

    with pytest.raises(ValueError, match="reads shard 0 of 1, and this is shard 1 of 2"):
        len(DALIPipeline(ignores_them, ["id"], batch_size=2).iterator("torch", 1, 2))
    with pytest.raises(ValueError, match="cannot be split into 2 shards"):
        len(external(six_numbers).iterator("torch", 1, 2))


@pytest.mark.parametrize("kind", ["file", "coco"])
def test_the_jax_decorators_shard_and_resume(samples, kind):
    jax = pytest.importorskip("jax")
    from restrike.data.jax import peekable_data_iterator

    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("batch",))
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("batch"))
    make = peekable_data_iterator(partial(getattr(samples(7), kind), SHUFFLED), sharding=sharding)
    iterator, run = make(batch_size=4), []
    for _ in range(2):
        iterator.peek()
        for batch in iterator:
            assert batch["image"].sharding.is_equivalent_to(sharding, 4)
            run.append((plain(batch), iterator.checkpoints(), int(iterator.is_nonpadding.sum())))
    assert [real for *_, real in run] == [4, 3, 4, 3]
    for done in (1, 2):
        resumed = make(batch_size=4, checkpoints=json.loads(json.dumps(run[done - 1][1])))
        assert [b for epoch in epochs(resumed, 2) for b in epoch][: 4 - done] == [b for b, *_ in run[done:]]


def test_the_jax_decorators_point_from_a_bare_graph_to_dali_pipeline(samples):
    data = samples(4)
    pytest.importorskip("jax")
    from restrike.data.jax import data_iterator

    with pytest.raises(TypeError, match=r"DALIPipeline\(graph"):
        data_iterator(data.file_graph())(data.root, batch_size=2)


@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [True, False])
@pytest.mark.parametrize("output", ["torch", "jax"])
def test_mixed_decoding_stays_on_the_gpu_and_resumes(samples, output, dynamic):
    if output == "jax" and pytest.importorskip("jax").default_backend() != "gpu":
        pytest.skip("needs JAX with CUDA")
    data = samples(8)
    graph = partial(data.file_graph(exec_dynamic=dynamic), data.root, SHUFFLED, "mixed")
    pipeline = data.file(batch_size=3).replace(graph=graph)
    iterator, resumed = pipeline.iterator(output), pipeline.iterator(output)
    first = next(iterator)
    as_it_came = plain(first)
    assert first["image"].is_cuda if output == "torch" else first["image"].device.platform == "gpu"
    resumed.load_state_dict(iterator.state_dict())
    assert epochs(resumed, 2) == epochs(iterator, 2)
    assert plain(first) == as_it_came
