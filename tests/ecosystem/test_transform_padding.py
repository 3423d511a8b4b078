"""What the real torchvision, albumentations and kornia do to masks and keypoints where they pad."""

import pickle
import warnings

import cv2
import numpy as np
import pytest
import torch

from restrike.data import ops

v2 = pytest.importorskip("torchvision.transforms.v2")
tv_tensors = pytest.importorskip("torchvision.tv_tensors")
A = pytest.importorskip("albumentations")
K = pytest.importorskip("kornia.augmentation")

pytestmark = pytest.mark.filterwarnings("error:A (transform filled|step of yours)")
RNG = np.random.default_rng
CLASSES = RNG(0).integers(0, 3, (4, 4), np.uint8).repeat(6, 0).repeat(8, 1)


def scene(ignore=255, **more):
    sample = {"image": np.full((24, 32, 3), 200, np.uint8), "mask": CLASSES, **more}
    return ops.DeclareMask(ignore=ignore)(sample, None)


def apply(transform, sample, seed=0):
    return ops.Transform(transform)(sample, RNG(seed))


def framed(value):
    return np.pad(CLASSES.astype(int), 2, constant_values=value)


class Both(torch.nn.Module):
    """A container of the user's."""

    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = first, second

    def forward(self, *inputs):
        return self.second(*self.first(*inputs))


class OwnPad(v2.Transform):
    def transform(self, value, params):
        return v2.functional.pad(value, [2])


@pytest.mark.parametrize(
    "transform",
    [
        v2.Pad(2),
        v2.Pad(2, fill={tv_tensors.Image: 114, "others": 0}),
        v2.CenterCrop((28, 36)),
        v2.RandomCrop((28, 36), padding=2),
        v2.Compose([v2.ToImage(), v2.RandomApply([v2.Pad(1), v2.RandomChoice([v2.Pad(1)])], 1), v2.ToPureTensor()]),
        v2.Compose([Both(*[v2.Pad(1)] * 2)]),
        OwnPad(),
        A.Pad(2),
        A.Compose([A.OneOf([A.PadIfNeeded(28, 36, fill=114)], p=1), A.pytorch.ToTensorV2()]),
        A.CenterCrop(28, 36, pad_if_needed=True),
        K.RandomCrop((28, 36), padding=2),
        K.RandomCrop((28, 36), padding=2, fill=0.5),
        K.AugmentationSequential(K.RandomCrop((28, 36), padding=2, fill=1.0)),
    ],
)
@pytest.mark.parametrize("ignore", [255, -100])
def test_padding_gets_each_masks_ignore_value_and_no_object(transform, ignore):
    sample = scene(ignore, parts=np.stack([CLASSES] * 2), masks=CLASSES[None] == 1)
    sample = ops.DeclareMask("parts", ignore=9)(sample, None)
    expected, moved = ops.Pad((28, 36), centered=True)(sample, None), apply(transform, sample)
    np.testing.assert_array_equal(moved["mask"], framed(ignore))
    assert moved.keys() == expected.keys()
    for field in ("mask", "parts", "masks"):
        np.testing.assert_array_equal(moved[field], expected[field], strict=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda fill: v2.RandomRotation((20, 70), expand=True, fill={tv_tensors.Mask: fill} if fill else 0),
        lambda fill: v2.RandomPerspective(p=1, fill={tv_tensors.Mask: fill} if fill else 0),
        lambda fill: v2.RandomZoomOut({tv_tensors.Mask: fill} if fill else 0, (1.5, 2), p=1),
        lambda fill: v2.ElasticTransform(90.0, 2.0, fill={tv_tensors.Mask: fill} if fill else 0),
        lambda fill: A.Compose([A.Rotate((20, 70), fill_mask=fill, p=1), A.Resize(40, 40)]),
        lambda fill: A.Affine(scale=(0.5, 0.7), fill_mask=fill, p=1),
        lambda fill: A.GridDistortion(distort_limit=(0.4, 0.6), normalized=False, fill_mask=fill, p=1),
        lambda fill: K.RandomAffine((20, 70), p=1, **({"padding_mode": "fill", "fill_value": fill} if fill else {})),
    ],
)
def test_a_warp_gives_what_it_would_with_the_ignore_value_as_its_fill(make):
    expected = apply(make(255), scene())["mask"]
    assert set(np.unique(expected)) == {0, 1, 2, 255}
    np.testing.assert_array_equal(apply(make(0), scene())["mask"], expected, strict=True)


@pytest.mark.parametrize("fill", [0, 1, 7])
def test_a_fill_for_masks_is_kept(fill):
    for_masks = {K.container.augment.DataKey.MASK: {"fill": float(fill)}}
    transforms = [
        v2.Pad(2, fill={tv_tensors.Mask: fill, "others": 0}),
        K.AugmentationSequential(K.RandomCrop((28, 36), padding=2), extra_args=for_masks),
    ]
    for transform in transforms + [A.Pad(2, fill_mask=fill)] * bool(fill):
        moved = apply(transform, scene(masks=CLASSES[None] == 1))
        np.testing.assert_array_equal(moved["mask"], framed(fill))
        np.testing.assert_array_equal(moved["masks"][0], framed(0) == 1)


def test_each_step_has_its_own_fill():
    expected = np.pad(np.pad(CLASSES, 1, constant_values=255), 1, constant_values=7)
    for transform in (
        v2.Compose([v2.Pad(1), v2.Pad(1, fill={tv_tensors.Mask: 7, "others": 0})]),
        A.Compose([A.Pad(1), A.Pad(1, fill_mask=7)]),
    ):
        np.testing.assert_array_equal(apply(transform, scene())["mask"], expected)


@pytest.mark.parametrize(
    "transform",
    [
        v2.Pad(2, padding_mode="reflect"),
        A.Pad(2, border_mode=cv2.BORDER_REFLECT_101),
        K.RandomCrop((28, 36), padding=2, padding_mode="reflect"),
    ],
)
def test_a_reflection_keeps_its_classes(transform):
    np.testing.assert_array_equal(apply(transform, scene())["mask"], np.pad(CLASSES, 2, "reflect"))


@pytest.mark.parametrize(
    "erase", [A.CoarseDropout(fill_mask=0, p=1), A.MaskDropout(p=1), A.PixelDropout(0.5, mask_drop_value=0, p=1)]
)
def test_what_albumentations_erases_on_purpose_is_background(erase):
    moved = apply(A.Compose([A.RandomCrop(24, 32), erase]), scene(mask=CLASSES + 1))["mask"]
    assert moved.min() == 0 and moved.max() <= 3


class Merge(v2.Transform):
    def transform(self, value, params):
        return tv_tensors.Mask(value // 2) if isinstance(value, tv_tensors.Mask) else value


def pad_by_name(image, target):
    return v2.functional.pad(image, [2]), {"mask": v2.functional.pad(target["mask"], [2], 7)}


@pytest.mark.filterwarnings("ignore:Using lambda")
def test_steps_of_the_users_that_renumber_or_move_masks_work_as_written():
    for transform, expected in [
        (A.Compose([A.Lambda(mask=lambda mask, **_: np.uint8([5, 0, 3])[mask]), A.Pad(2)]), np.uint8([5, 0, 3])),
        (v2.Compose([Merge(), v2.Pad(2)]), np.uint8([0, 0, 1])),
    ]:
        np.testing.assert_array_equal(
            apply(transform, scene())["mask"], np.pad(expected[CLASSES], 2, constant_values=255)
        )
    moved = apply(v2.Compose([pad_by_name, v2.RandomCrop((28, 36))]), scene())
    np.testing.assert_array_equal(moved["mask"], framed(7))


@pytest.mark.filterwarnings("ignore:Using lambda")
@pytest.mark.parametrize(
    ("make", "fill", "message"),
    [
        (lambda: v2.Pad(2, fill=114), 114, "'mask' with 114, .* ignore=255"),
        (lambda: A.Compose([A.Pad(2), A.CoarseDropout(fill_mask=0, p=1)]), 0, "'mask' with 0, .*fill_mask=255"),
        (lambda: A.Compose([A.Pad(2), A.Lambda(mask=lambda mask, **_: mask // 2)]), 0, "cannot be found"),
    ],
)
def test_a_fill_whose_purpose_is_not_known_stays_and_is_named_once(make, fill, message):
    op = ops.Transform(make())
    with pytest.warns(UserWarning, match=message) as caught:
        warnings.simplefilter("always")
        assert [op(scene(), RNG(seed))["mask"][0, 0] for seed in range(3)] == [fill] * 3
    assert sum(one.category is UserWarning for one in caught) == 1


@pytest.mark.parametrize("make", [lambda: A.Rotate(p=1), lambda: A.OneOf([A.Rotate(p=1)], p=1)])
def test_the_first_sample_with_targets_is_seeded_like_any_other(make):
    op = ops.Transform(make())
    first, second = (op(scene(), RNG(0))["mask"] for _ in range(2))
    np.testing.assert_array_equal(first, second)


def test_a_change_to_a_compose_takes_effect_with_targets():
    op = ops.Transform(transform := A.Compose([A.Pad(2)]))
    assert op(scene(), RNG(0))["mask"].shape == (28, 36)
    transform.p = 0
    np.testing.assert_array_equal(op(scene(), RNG(0))["mask"], CLASSES)


def k_pad(mode):
    return K.RandomCrop((24, 32), padding=8, padding_mode=mode)


@pytest.mark.parametrize(
    "transform",
    [
        v2.RandomApply([v2.CenterCrop((8, 16)), v2.Pad(8)], 1),
        v2.RandomApply(torch.nn.ModuleList([v2.CenterCrop((8, 16)), v2.Pad(8)]), 1),
        v2.RandomChoice([v2.Compose([v2.CenterCrop((8, 16)), v2.ClampKeyPoints(), v2.Pad(8)])]),
        v2.RandomOrder([v2.Compose([v2.CenterCrop((8, 16)), v2.Pad(8)])]),
        v2.Compose([Both(v2.CenterCrop((8, 16)), v2.Pad(8))]),
        A.OneOf([A.Sequential([A.CenterCrop(8, 16), A.Pad(8)], p=1)], p=1),
        A.SomeOf([A.CenterCrop(8, 16), A.Pad(8, fill_mask=1)], 2),
        A.Compose([A.Compose([A.CenterCrop(8, 16), A.Pad(8, border_mode=cv2.BORDER_REPLICATE)])]),
        K.AugmentationSequential(K.CenterCrop((8, 16)), k_pad("replicate")),
        K.AugmentationSequential(K.AugmentationSequential(K.CenterCrop((8, 16)), k_pad("constant"))),
    ],
)
def test_no_container_brings_back_a_keypoint_that_was_cut_off(transform):
    points = np.float32([[8, 8, 2], [23, 15, 2], [7, 10, 2], [24, 10, 2], [3, 3, 2]])
    sample = ops.DeclareKeypoints(flip_pairs=[])({"image": scene()["image"], "keypoints": points}, None)
    op = ops.Transform(transform)
    for each in (op, pickle.loads(pickle.dumps(op)), op):
        np.testing.assert_allclose(each(sample, RNG(0))["keypoints"], points * [[1], [1], [0], [0], [0]], atol=1e-3)
    pickle.dumps(op)  # Nothing that watched its steps is left on them.


def test_boxes_under_torchvisions_elastic_transform_are_its_own():
    """It moves only the corners, so a box can miss the bulges of its object."""
    masks, worst = np.zeros((1, 96, 96), bool), 0
    masks[:, 20:70, 24:80] = True
    sample = {"image": np.zeros((96, 96, 3), np.uint8), "masks": masks, "box_format": "xyxy"}
    sample |= {"boxes": np.float32([[24, 20, 80, 70]]), "labels": np.array([1])}
    states, transform = [], v2.ElasticTransform(100.0)
    transform.register_forward_pre_hook(lambda *_: states.append(torch.get_rng_state()))
    for seed in range(4):
        moved = apply(transform, sample, seed)
        torch.set_rng_state(states[-1])
        own = transform(tv_tensors.BoundingBoxes(sample["boxes"], format="XYXY", canvas_size=(96, 96)))
        np.testing.assert_array_equal(moved["boxes"], own)
        rows, columns = moved["masks"][0].nonzero()
        worst = max(
            worst, np.abs(moved["boxes"] - [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]).max()
        )
    assert worst > 3
