"""Several views of a sample, and batches that the user puts together."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from restrike.data import Pipeline, ops, readers, stack
from restrike.data.images import decoding
from support import sweeps
from support.batches import by_index, global_states, shapes_from_config
from support.runs import scramble

RNG = np.random.default_rng
PIXELS = RNG(0).integers(0, 256, (10, 12, 12, 3), np.uint8)
TEXTS = [{"tokens": np.arange(1, length + 1), "name": f"text {length}"} for length in (3, 1, 4, 1, 5, 9, 2, 6, 5, 3)]


def test_views_are_the_ops_run_in_turn_on_one_decoded_image(photos, monkeypatch):
    steps, decoded = [ops.RandomResizedCrop(16), ops.RandomFlip(), ops.Normalize(0.5, 0.2)], []
    decode = decoding.Jpeg.decode
    monkeypatch.setattr(decoding.Jpeg, "decode", lambda *given, **named: decoded.append(1) or decode(*given, **named))

    def by_hand(sample, rng):
        views = [dict(sample) for _ in range(3)]
        for number in range(3):
            for step in steps:
                views[number] = step(views[number], rng)
        return {**sample, "image": np.stack([view["image"] for view in views])}

    def batch(op):
        return next(Pipeline(readers.file(photos), [ops.Decode(), op], batch_size=12, num_threads=0).iterator())

    views = batch(ops.Views(steps, 3))
    assert len(decoded) == len(list(photos.rglob("*.jpg")))
    assert views["image"].shape == (12, 3, 3, 16, 16) and views["label"].shape == (12,)
    assert torch.equal(views["image"], batch(by_hand)["image"])
    assert not torch.equal(views["image"][:, 0], views["image"][:, 1])


def test_multi_crop_gives_the_same_views_on_any_layout():
    noise = ops.Transform(lambda image: image + np.random.rand(1).astype(np.float32))
    steps = [
        ops.Views([ops.RandomCrop(4), noise], 3, into="local"),
        ops.Views([[ops.RandomCrop(8)], [ops.Resize((8, 8))]]),
    ]
    pipeline = Pipeline(readers.arrays(image=PIXELS), steps, batch_size=4, num_threads=2)
    batch = next(pipeline.iterator(device="cpu"))
    assert (batch["image"].shape, batch["local"].shape) == ((4, 2, 8, 8, 3), (4, 3, 4, 4, 3))
    assert by_index(pipeline, "local") == by_index(pipeline.replace(batch_size=1, shuffle=True), "local", shards=2)


def test_each_view_has_its_own_copy_its_own_targets_and_its_own_new_fields():
    def darken(sample, rng):
        sample["image"] //= 2
        return {**sample, "turn": 1}

    sample = ops.DeclareMask()({"image": PIXELS[0], "mask": PIXELS[0, ..., 0] // 2, "label": 3}, RNG(0))
    views = ops.Views([darken, ops.RandomCrop(5), ops.RandomFlip()], 4, into="small")(sample, RNG(0))
    np.testing.assert_array_equal(views["small"][..., 0], views["small_mask"])
    assert views["small_turn"].tolist() == [1] * 4 and views["label"] == 3 and views["image"] is sample["image"]


@pytest.mark.parametrize(
    ("steps", "more", "message"),
    [
        ([[ops.RandomCrop(4)], [ops.RandomCrop(5)]], {}, "into='local'"),
        ([lambda sample, rng: {**sample, "label": 1}], {"label": 0}, "a view changed 'label'"),
        ([], {"boxes": np.ones((1, 4))}, "Drop the boxes"),
        ([lambda sample, rng: None], {}, "return sample"),
        (ops.RandomFlip(), {}, "is not a list"),
    ],
)
def test_views_that_cannot_be_made_are_refused(steps, more, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.Views(steps)({"image": PIXELS[0], **more}, RNG(0))


def pad(samples, rng):
    longest = max(len(sample["tokens"]) for sample in samples)
    batch = stack([{**one, "tokens": np.pad(one["tokens"], (0, longest - len(one["tokens"])))} for one in samples])
    drawn = [rng.random(), torch.rand(()).item(), np.random.rand(), random.random()]
    return {**batch, "drawn": torch.tensor([drawn] * len(samples)), "longest": np.array(longest)}


def plain(pipeline, *place, **options):
    with pipeline.iterator(options.pop("output", "numpy"), *place, **options) as batches:
        return [{field: np.asarray(value).tolist() for field, value in batch.items()} for batch in batches]


def test_ragged_rows_are_padded_to_the_longest_of_each_batch():
    first, _, last = plain(Pipeline(TEXTS, batch_size=4, collate=pad))
    assert first["tokens"] == [[1, 2, 3, 0], [1, 0, 0, 0], [1, 2, 3, 4], [1, 0, 0, 0]]
    assert (last["name"], last["longest"], last["index"]) == (["text 5", "text 3"], 5, [8, 9])


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"num_threads": 3}, {}),
        ({}, {"output": "torch"}),
        ({}, {"output": "torch", "device": "cpu"}),
        sweeps.slow({}, {"output": "jax"}),
        sweeps.slow({"num_workers": 2}, {"output": "torch", "device": "cpu"}),
        sweeps.slow({"num_workers": 1, "num_threads": 2}, {}),
    ],
)
def test_a_collate_draws_the_same_anywhere_and_leaves_the_global_generators_alone(settings, options):
    if options.get("output") == "jax":
        pytest.importorskip("jax")
    pipeline = Pipeline(TEXTS, batch_size=4, shuffle=True, last_batch="fill", collate=pad, num_threads=0)
    expected = plain(pipeline)
    scramble()
    before = global_states()
    assert plain(pipeline.replace(**{"num_threads": None, **settings}), **options) == expected
    assert global_states() == before
    assert expected[-1]["index"][2:] == [-1, -1] and len(expected[-1]["tokens"]) == 4


def test_its_draws_depend_on_the_seed_the_epoch_and_the_rows_and_not_on_the_rank():
    pipeline = Pipeline(TEXTS[:8], batch_size=2, collate=pad)
    rows = by_index(pipeline, "drawn", epochs=2)
    assert by_index(pipeline, "drawn", epochs=2, shards=2) == rows
    every = [*rows.values(), *by_index(pipeline.replace(seed=1), "drawn").values()]
    assert len({value for row in every for value in row}) == 4 * (8 + 4)
    with pipeline.iterator("numpy") as resumed:
        resumed.seek(1, 4)
        assert next(resumed)["drawn"][0].tolist() == rows[1, 4]


def test_a_filler_row_goes_through_it():
    assert plain(Pipeline(TEXTS[:5], batch_size=2, collate=pad), 1, 2, filler=True)[-1]["index"] == [-1]


@pytest.mark.parametrize("collate", [default_collate, stack])
@pytest.mark.parametrize("steps", [[], [ops.RandomCrop(8), ops.Normalize(0.5, 0.2)]])
def test_a_collate_that_only_stacks_changes_nothing(collate, steps):
    pipeline = Pipeline(readers.arrays(image=PIXELS, label=np.arange(10)), steps, batch_size=4)
    assert plain(pipeline.replace(collate=collate), output="torch", device="cpu") == plain(pipeline)


def test_stack_pads_boxes():
    samples = [{"boxes": np.ones((n, 4)), "labels": np.arange(n), "box_format": "xyxy"} for n in (2, 0)]
    assert plain(Pipeline(samples, batch_size=2, collate=stack)) == plain(Pipeline(samples, batch_size=2))


@pytest.mark.parametrize(
    ("collate", "message"),
    [
        (lambda samples: (1, 2), "returned tuple, not a dict"),
        (lambda samples: {"index": 1}, "another name"),
        (stack, r"collate \(stack\) failed on the batch that begins with the samples \[0, 1\].*'tokens'"),
        ("pad", "is not callable"),
    ],
)
def test_a_bad_collate_is_named(collate, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        plain(Pipeline(TEXTS, batch_size=2, collate=collate))


def test_jax_peeks_and_spreads_a_collated_batch():
    jax = pytest.importorskip("jax")
    from restrike.data.jax import peekable_data_iterator

    pipeline = Pipeline(TEXTS[:8], batch_size=8, collate=pad)
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("rows",))
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("rows"))
    with peekable_data_iterator(lambda: pipeline, output_map=["tokens"], sharding=sharding)(batch_size=8) as batches:
        peeked = batches.peek_async()
        assert peeked.done()  # Or the collate would seed the generators while the caller draws from them.
        assert peeked.result()["tokens"].tolist() == plain(pipeline)[0]["tokens"]


@pytest.mark.filterwarnings("error:(?s).*Unable to serialize")
@pytest.mark.parametrize("nested", [False, sweeps.slow(True)])
def test_a_config_names_views_a_transform_and_a_collate(photos, tmp_path, nested):
    def op(name, **arguments):
        return {"class_path": f"restrike.data.ops.{name}", "init_args": arguments}

    view = [op("RandomCrop", size=8), op("Transform", transform="numpy.fliplr")]
    train = {
        "reader": {"class_path": "restrike.data.readers.file", "init_args": {"root": str(photos)}},
        "ops": [op("Decode"), op("Views", ops=[view, view] if nested else view)],
        "collate": "restrike.data.stack",
        "batch_size": 3,
    }
    assert shapes_from_config(train, tmp_path)["image"] == (3, 2, 8, 8, 3)
