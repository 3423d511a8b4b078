"""Declared masks and keypoints move with the image, and undeclared ones are warned of."""

import pickle
import warnings

import numpy as np
import pytest

from restrike.data import Pipeline, ops, readers

GEOMETRY = {
    "flips": [ops.RandomFlip(), ops.RandomFlip(vertical=True)],
    "crops": [ops.RandomCrop((20, 24)), ops.CenterCrop((15, 17))],
    "all": [ops.Pad((40, 50), centered=True), ops.RandomFlip(), ops.RandomCrop(30), ops.Pad(33)],
}


def batch_of(samples, steps, **options):
    reader = readers.dataset(samples) if isinstance(samples, list) else samples
    with Pipeline(reader, steps, batch_size=len(reader), **options).iterator("numpy") as iterator:
        return next(iterator)


@pytest.fixture
def scenes():
    """Each pixel of an image holds its own number, and so does each keypoint, as its visibility."""
    rng = np.random.default_rng(0)
    image = np.arange(1, 24 * 32 + 1, dtype=np.float32).reshape(24, 32)
    x, y = rng.integers(0, 32, (16, 5)), rng.integers(0, 24, (16, 5))
    return {
        "image": np.tile(image, (16, 1, 1)),
        "mask": np.tile(image % 7, (16, 1, 1)).astype(np.uint8),
        "keypoints": np.stack([x, y, image[y, x]], axis=-1),
    }


@pytest.mark.parametrize("name", GEOMETRY)
@pytest.mark.parametrize("ignore", [255, -100])
def test_each_target_stays_on_its_pixel(scenes, name, ignore):
    steps = [ops.DeclareMask(ignore=ignore), ops.DeclareKeypoints(flip_pairs=[]), *GEOMETRY[name]]
    batch = batch_of(readers.arrays(**scenes), pickle.loads(pickle.dumps(steps)))
    assert set(batch) == {"image", "mask", "keypoints", "index"}
    assert np.array_equal(batch["mask"], np.where(batch["image"] == 0, ignore, batch["image"] % 7))
    for image, points, before in zip(batch["image"], batch["keypoints"], scenes["keypoints"], strict=True):
        for point, (_, _, number) in zip(points.tolist(), before, strict=True):
            (y, x) = np.nonzero(image == number)
            assert point == ([x[0], y[0], number] if len(x) else [0, 0, 0])


def test_a_resize_scales_points_and_invents_no_class():
    sample = {"image": np.zeros((2, 2)), "label": [[0, 9], [4, 0]], "joints": [[1, 0.5]]}
    batch = batch_of([sample], [ops.DeclareMask("label"), ops.DeclareKeypoints("joints"), ops.Resize((2, 6))])
    assert batch["label"].tolist() == [[[0, 0, 0, 9, 9, 9], [4, 4, 4, 0, 0, 0]]]
    assert batch["joints"].tolist() == [[[3, 0.5]]]


@pytest.mark.parametrize(
    ("vertical", "expected"),
    [(False, [[4, 1, 2], [0, 0, 0], [7, 3, 1]]), (True, [[5, 4, 2], [0, 0, 0], [2, 2, 1]])],
)
def test_a_flip_swaps_left_and_right_and_leaves_unlabelled_points_at_zero(vertical, expected):
    sample = {"image": np.zeros((6, 10)), "keypoints": [[5, 1, 2], [2, 3, 1], [0, 0, 0]]}
    steps = [ops.DeclareKeypoints(flip_pairs=[(1, 2)]), ops.RandomFlip(1, vertical=vertical)]
    assert batch_of([sample], steps)["keypoints"].tolist() == [expected]


@pytest.mark.parametrize(("per_box", "expected"), [(None, [[[1, 1, 2]]]), (False, [[[0, 0, 0]], [[1, 1, 2]]])])
def test_points_of_boxes_are_dropped_with_them(per_box, expected):
    sample = {"image": np.zeros((10, 10)), "boxes": [[0, 0, 2, 2], [3, 3, 6, 6]], "box_format": "xyxy"}
    sample["keypoints"] = [[[1, 1, 2]], [[4, 4, 2]]]
    batch = batch_of([sample], [ops.DeclareKeypoints(per_box=per_box), ops.CenterCrop(4)])
    assert (batch["num_boxes"].tolist(), batch["keypoints"].tolist()) == ([1], [expected])


def test_points_of_boxes_are_padded_even_from_an_empty_list():
    empty = {"image": np.zeros((4, 4)), "boxes": [], "box_format": "xyxy", "keypoints": []}
    full = {**empty, "boxes": [[0, 0, 2, 2]], "keypoints": [[[0, 1], [1, 1]]]}
    batch = batch_of([empty, full], [ops.DeclareKeypoints(flip_pairs=[(0, 1)]), ops.RandomFlip(1)])
    assert batch["keypoints"].tolist() == [[[[0, 0], [0, 0]]], [[[2, 1], [3, 1]]]]


def test_a_declaration_outlasts_an_op_that_builds_a_new_dict(scenes):
    steps = [ops.DeclareMask(), lambda sample, rng: {"image": sample["image"], "mask": sample["mask"]}]
    batch = batch_of(readers.arrays(**scenes), [*steps, ops.RandomFlip(1)])
    assert np.array_equal(batch["mask"], scenes["mask"][..., ::-1])


def warnings_of(reader, steps, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with Pipeline(reader, steps, batch_size=4, **options).iterator("numpy") as iterator:
            batches = list(iterator)
            iterator.close()
            list(iterator)
    return batches, [str(warning.message) for warning in caught if warning.category is UserWarning]


@pytest.mark.parametrize("options", [{"num_threads": 0}, {"num_threads": 3}, {"num_workers": 2}])
def test_an_undeclared_target_stays_behind_with_one_warning(scenes, options):
    batches, texts = warnings_of(readers.arrays(**scenes), [ops.RandomFlip(1), ops.Pad(1)], **options)
    assert np.array_equal(batches[0]["mask"], scenes["mask"][:4])
    assert np.array_equal(batches[0]["keypoints"], scenes["keypoints"][:4])
    assert sorted(text.rpartition("Put ")[2] for text in texts) == [
        "ops.DeclareKeypoints('keypoints') before them.",
        "ops.DeclareMask('mask') before them.",
    ]


@pytest.mark.parametrize(
    ("field", "value", "warned"),
    [
        ("label", np.zeros((6, 8), int), True),
        ("depth", np.zeros((1, 6, 8)), True),
        ("seg.png", b"file", True),
        ("gt_masks", np.zeros((2, 3, 4)), True),
        ("landmarks", [[1, 2]], True),
        ("kpts", np.zeros(51), True),
        ("attention_mask", np.zeros(9), False),
        ("num_keypoints", 3, False),
        ("segment_ids", np.zeros((2, 2)), False),
        ("intrinsics", np.eye(3), False),
    ],
)
def test_what_looks_like_a_target(field, value, warned):
    reader = readers.dataset([{"image": np.zeros((6, 8, 3), np.uint8), field: value}])
    assert len(warnings_of(reader, [ops.RandomFlip(0)])[1]) == warned
    assert warnings_of(reader, [ops.Normalize(0, 1)])[1] == []


def test_declaring_too_late_is_warned_of(scenes):
    del scenes["keypoints"]
    assert len(warnings_of(readers.arrays(**scenes), [ops.RandomFlip(), ops.DeclareMask()])[1]) == 1
    assert warnings_of(readers.arrays(**scenes), [ops.DeclareMask(), ops.RandomFlip()])[1] == []


@pytest.mark.parametrize(
    ("fields", "op", "message"),
    [
        ({}, ops.DeclareMask(), "no field 'mask'"),
        ({"mask": np.zeros((3, 4))}, ops.DeclareMask(), "resize=True"),
        ({"mask": np.zeros((2, 9))}, ops.DeclareMask(resize=True), "belongs to this image"),
        ({"mask": np.zeros((6, 8, 3))}, ops.DeclareMask(), "channels first, or .* mapping="),
        ({"mask": "a.png"}, ops.DeclareMask(), "holds no numbers"),
        ({"keypoints": np.zeros(51)}, ops.DeclareKeypoints(), r"shape \(51,\)"),
        ({"keypoints": np.ones((2, 2))}, ops.DeclareKeypoints(), r"flip_pairs=\[\] for none"),
        ({"keypoints": np.ones((2, 2))}, ops.DeclareKeypoints(flip_pairs=[(1, 2)]), "Count from 0"),
        ({"keypoints": np.ones((2, 2))}, ops.DeclareKeypoints(per_box=True), "needs 'boxes'"),
    ],
)
def test_a_faulty_target_is_named(fields, op, message):
    with pytest.raises(RuntimeError, match=f"sample 0: .*{message}"):
        batch_of([{"image": np.zeros((6, 8)), **fields}], [op, ops.RandomFlip(1)])


@pytest.mark.parametrize(
    "options",
    [
        {"field": "image"},
        {"ignore": 0.5},
        {"others": 1},
        {"mapping": [1]},
        {"mapping": {0: 0, "#000000": 1}},
        {"mapping": {"#12": 1}},
        {"flip_pairs": [1, 2]},
        {"flip_pairs": [(1, 2), (2, 3)]},
    ],
)
def test_a_bad_argument_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        (ops.DeclareKeypoints if "flip_pairs" in options else ops.DeclareMask)(**options)
