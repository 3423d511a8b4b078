import colorsys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageEnhance, ImageOps

from restrike.data import Pipeline, ops, readers

quick = settings(derandomize=True, deadline=None, max_examples=100, database=None)
sizes = st.tuples(st.integers(5, 60), st.integers(5, 60))
exact_steps = st.one_of(
    st.builds(ops.RandomFlip, st.sampled_from([0, 0.5, 1]), vertical=st.booleans()).map(lambda op: [op]),
    st.builds(ops.Pad, sizes, centered=st.booleans()).map(lambda op: [op]),
    st.builds(lambda kind, size: [ops.Pad(size), kind(size)], st.sampled_from([ops.CenterCrop, ops.RandomCrop]), sizes),
)
scaling_steps = st.builds(lambda kind, size: [kind(size)], st.sampled_from([ops.Resize, ops.RandomResizedCrop]), sizes)


def chains(steps, most=4):
    return st.lists(steps, min_size=1, max_size=most).map(lambda lists: [op for some in lists for op in some])


def apply(op, image, seed=0, **fields):
    sample = op({"image": image, **fields}, np.random.default_rng(seed))
    return sample if fields else sample["image"]


def row_of(sample, steps, seed=0):
    batch = next(Pipeline([sample], steps, batch_size=1, num_threads=0, seed=seed).iterator("numpy"))
    return {field: values[0] for field, values in batch.items()}


def distance(actual, expected):
    assert actual.shape == np.shape(expected)
    return np.abs(actual - np.asarray(expected, float)).max()


def scene(box_format):
    """Three rectangles, each painted in a channel of its own."""
    corners = np.array([[2, 3, 20, 17], [25, 0, 48, 9], [10, 22, 33, 36]])
    masks = np.zeros((3, 36, 48), np.uint8)
    for mask, (left, top, right, bottom) in zip(masks, corners, strict=True):
        mask[top:bottom, left:right] = 1
    boxes = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]) if "xywh" in box_format else corners
    return {
        "image": masks.transpose(1, 2, 0) * np.uint8(255),
        "boxes": boxes / ((48, 36, 48, 36) if "normalized" in box_format else 1),
        "box_format": box_format,
        "labels": np.arange(3),
        "iscrowd": np.array([False, True, False]),
        "masks": masks,
    }


def corners_of(row, box_format):
    height, width = row["image"].shape[:2]
    boxes = row["boxes"][: row["num_boxes"]] * ((width, height, width, height) if "normalized" in box_format else 1)
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]) if "xywh" in box_format else boxes


def extent(mask):
    rows, columns = np.nonzero(mask)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@quick
@given(chains(exact_steps), st.sampled_from(["xywh", "xyxy", "normalized_xywh", "normalized_xyxy"]), st.integers(0, 99))
def test_boxes_and_masks_follow_crops_flips_and_padding_exactly(steps, box_format, seed):
    row = row_of(scene(box_format), steps, seed)
    visible = [label for label in range(3) if row["image"][..., label].any()]
    assert row["labels"][: row["num_boxes"]].tolist() == visible
    for place, label in enumerate(visible):
        assert np.array_equal(row["masks"][place] * 255, row["image"][..., label])
        assert corners_of(row, box_format)[place] == pytest.approx(extent(row["masks"][place]), abs=1e-3)
        assert row["iscrowd"][place] == (label == 1)


@quick
@given(scaling_steps, st.sampled_from(["xywh", "normalized_xyxy"]), st.integers(0, 99))
def test_boxes_and_masks_follow_scaling_to_half_a_pixel(steps, box_format, seed):
    row = row_of(scene(box_format), [ops.RandomFlip(), *steps], seed)
    for corners, label, mask in zip(corners_of(row, box_format), row["labels"], row["masks"], strict=False):
        if mask.any():
            assert corners == pytest.approx(extent(mask), abs=0.501)
        assert mask[row["image"][..., label] > 200].all()
        assert not mask[row["image"][..., label] == 0].any()


@quick
@given(chains(exact_steps | scaling_steps), st.sampled_from([(), (1,), (3,), (4,)]), st.booleans(), st.integers(0, 99))
def test_fused_ops_give_what_they_give_one_by_one(steps, channels, floats, seed):
    image = np.random.default_rng(seed).integers(0, 256, (30, 41, *channels), np.uint8)
    sample = {"image": np.float32(image / 255) if floats else image}
    steps = [*steps, ops.Normalize(0, 1 / 255)]
    one_by_one = [lambda sample, rng, op=op: op(sample, rng) for op in steps]
    # A flip may change places with a resize, which then rounds the other way here and there.
    assert distance(row_of(sample, steps, seed)["image"], row_of(sample, one_by_one, seed)["image"]) < 2.01


@pytest.mark.parametrize("shrinkage", [0.4, 1.05, 1.3, 1.9, 2.6, 4.5, 9])
def test_resizing_agrees_with_pillow_at_every_scale(texture, shrinkage):
    pixels = texture(round(40 * shrinkage), round(50 * shrinkage), grain=round(4 * shrinkage))
    expected = Image.fromarray(pixels).resize((50, 40), Image.Resampling.BILINEAR)
    assert np.abs(apply(ops.Resize((40, 50)), pixels) - np.float32(expected)).mean() < 2


@pytest.mark.parametrize("width", [120, 97, 75, 47, 33, 21])
def test_fine_stripes_alias_no_more_than_in_pillow(width):
    stripes = np.tile(np.uint8([0, 255]), (8, 90))
    expected = np.asarray(Image.fromarray(stripes).resize((width, 8), Image.Resampling.BILINEAR))
    assert apply(ops.Resize((8, width)), stripes)[:, 2:-2].std() <= expected[:, 2:-2].std() + 8


@pytest.mark.parametrize(
    ("sides", "expected"),
    [
        ({"shorter_side": 10}, (10, 25)),
        ({"longer_side": 10}, (4, 10)),
        ({"shorter_side": 10, "longer_side": 20}, (8, 20)),
        ({"shorter_side": 10, "longer_side": 90}, (10, 25)),
    ],
)
def test_resizing_can_keep_the_aspect_ratio(sides, expected):
    assert apply(ops.Resize(**sides), np.zeros((20, 50), np.uint8)).shape == expected
    assert apply(ops.Resize(**sides), np.zeros((50, 20), np.uint8)).shape == expected[::-1]


def test_crops_flips_and_padding_agree_with_pillow(texture):
    pixels = texture(20, 30)
    image = Image.fromarray(pixels)
    for op, expected in [
        (ops.CenterCrop((10, 16)), image.crop((7, 5, 23, 15))),
        (ops.RandomFlip(1), ImageOps.mirror(image)),
        (ops.RandomFlip(1, vertical=True), ImageOps.flip(image)),
        (ops.RandomFlip(0), image),
        (ops.Pad((24, 36), fill=(1, 2, 3), centered=True), ImageOps.expand(image, (3, 2), (1, 2, 3))),
        (ops.Pad(25, fill=114), ImageOps.expand(image, (0, 0, 0, 5), (114, 114, 114))),
    ]:
        assert distance(apply(op, pixels), expected) == 0, op


def test_random_crops_reach_every_place_and_flips_keep_their_odds():
    grid = np.arange(12).reshape(3, 4)
    assert {apply(ops.RandomCrop(2), grid, seed)[0, 0] for seed in range(80)} == {0, 1, 2, 4, 5, 6}
    assert 50 < sum(apply(ops.RandomFlip(0.25), grid, seed)[0, 0] == 3 for seed in range(300)) < 100


def test_resized_crops_span_their_scale_and_ratio():
    crop, image = ops.RandomResizedCrop(50, scale=(0.2, 0.4), ratio=(0.5, 2)), np.zeros((200, 200), np.uint8)
    # The middle pixel's box grows by the inverse of the window's size.
    fields = {"boxes": [[99.5, 99.5, 1, 1]], "box_format": "xywh"}
    boxes = np.concatenate([apply(crop, image, seed, **fields)["boxes"] for seed in range(300)])
    width, height = 50 / np.float64(boxes[(boxes[:, :2] > 0).all(1) & (boxes[:, :2] < 49).all(1), 2:].T)
    area, ratio = width * height / 200**2, width / height
    assert [area.min(), area.max()] == pytest.approx([0.2, 0.4], abs=0.015)
    assert [ratio.min(), np.median(ratio), ratio.max()] == pytest.approx([0.5, 1, 2], rel=0.1)


def test_a_resized_crop_of_a_sliver_takes_its_middle():
    sliver = np.arange(200, dtype=np.uint8)[None].repeat(3, axis=0)
    assert apply(ops.RandomResizedCrop((3, 4), scale=(0.9, 1)), sliver)[0].tolist() == [98, 99, 100, 101]


@pytest.mark.parametrize("factor", [0, 0.6, 1.7])
@pytest.mark.parametrize(
    ("name", "enhancer"),
    [("brightness", ImageEnhance.Brightness), ("contrast", ImageEnhance.Contrast), ("saturation", ImageEnhance.Color)],
)
def test_jitter_agrees_with_pillow(texture, name, enhancer, factor):
    expected = enhancer(Image.fromarray(texture(20, 30))).enhance(factor)
    assert distance(apply(ops.ColorJitter(**{name: (factor, factor)}), texture(20, 30)), expected) <= 2


@pytest.mark.parametrize("turn", [-0.5, -0.1, 0.3])
def test_hue_agrees_with_colorsys(texture, turn):
    pixels = texture(10, 12, grain=2)
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in pixels.reshape(-1, 3).tolist()]
    expected = np.reshape([colorsys.hsv_to_rgb((hue + turn) % 1, *rest) for hue, *rest in hsv], pixels.shape)
    assert distance(apply(ops.ColorJitter(hue=(turn, turn)), pixels), expected) <= 1


def test_a_jitter_strength_spans_both_sides_of_no_change():
    grey = np.full((2, 2, 3), 100, np.uint8)
    levels = [apply(ops.ColorJitter(brightness=0.4), grey, seed)[0, 0, 0] for seed in range(200)]
    assert [min(levels), max(levels)] == pytest.approx([60, 140], abs=2)
    assert np.array_equal(apply(ops.ColorJitter(), grey), grey)


def test_results_do_not_depend_on_the_threads(photos):
    steps = [ops.Decode(), ops.RandomResizedCrop(24), ops.ColorJitter(0.4, 0.4, 0.4, 0.1), ops.Normalize(0.5, 0.2)]
    pipeline = Pipeline(readers.file(photos), steps, batch_size=12, shuffle=True)
    first, *others = (list(pipeline.replace(num_threads=count).iterator("numpy")) for count in (0, 1, 3, None))
    assert all(np.array_equal(first[0]["image"], other[0]["image"]) for other in others)


def test_a_subclass_of_an_op_is_called_with_arrays():
    class Inverted(ops.RandomFlip):
        def __call__(self, sample, rng):
            return super().__call__({"image": 255 - sample["image"]}, rng)

    assert row_of({"image": np.uint8([[1, 2]])}, [ops.RandomFlip(1), Inverted(0)])["image"].tolist() == [[253, 254]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ops.Resize(), "either"),
        (lambda: ops.Resize((2, 2), shorter_side=2), "either"),
        (lambda: ops.Resize(longer_side=0), "longer_side=0"),
        (lambda: ops.CenterCrop((1, 2, 3)), r"\(height, width\)"),
        (lambda: ops.RandomCrop(2.5), "size=2.5"),
        (lambda: ops.RandomResizedCrop(8, scale=(0.5, 2)), r"scale\[1\]=2 .* from 0 to 1"),
        (lambda: ops.RandomResizedCrop(8, ratio=(2, 1)), "wrong order"),
        (lambda: ops.RandomFlip(50), "p=50"),
        (lambda: ops.ColorJitter(hue=0.6), "hue=0.6"),
        (lambda: ops.ColorJitter(brightness=-1), "brightness=-1"),
        (lambda: ops.Pad(8, fill="black"), "fill='black'"),
        (lambda: ops.Decode(cache_bytes="4GB"), "cache_bytes='4GB'"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize(
    ("steps", "fields", "message"),
    [
        ([ops.RandomCrop(9)], {}, r"\(8, 8\), are too small.*ops.Pad"),
        ([ops.Pad(9, fill=300)], {}, "does not suit a uint8 image"),
        ([ops.Pad(9, fill=(1, 2))], {}, "one per channel"),
        ([ops.Normalize(0, 1), ops.ColorJitter()], {}, "Normalize after every other"),
        ([ops.RandomFlip(1)], {"boxes": [[0, 0, 1, 1]]}, "field 'box_format'"),
        ([ops.RandomFlip(1)], {"boxes": [], "box_format": "cxcywh"}, "box_format='cxcywh'"),
        ([ops.RandomFlip(1)], {"masks": np.zeros((1, 4, 4))}, "must move its masks too"),
        ([ops.CenterCrop(4)], {"boxes": [], "box_format": "xyxy", "labels": [1]}, "0 boxes, and 'labels' has"),
    ],
)
def test_a_sample_that_does_not_suit_an_op_gets_advice(steps, fields, message):
    with pytest.raises(RuntimeError, match=message):
        row_of({"image": np.zeros((8, 8, 3), np.uint8), **fields}, steps)
