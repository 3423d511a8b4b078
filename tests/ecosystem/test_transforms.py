"""`ops.Transform` and `collate` with the real torchvision, albumentations, timm and kornia."""

import runpy
import warnings
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from torch.optim.optimizer import register_optimizer_step_post_hook

from restrike.data import Pipeline, ops, readers
from restrike.data.errors import ResumeWarning
from support.batches import by_index, global_states, shapes_from_config
from support.runs import scramble
from support.tars import write_tar

T = pytest.importorskip("torchvision.transforms")
v2 = pytest.importorskip("torchvision.transforms.v2")
tv_tensors = pytest.importorskip("torchvision.tv_tensors")
A = pytest.importorskip("albumentations")
K = pytest.importorskip("kornia.augmentation")
timm = pytest.importorskip("timm.data")

RNG = np.random.default_rng
PIXELS = RNG(0).integers(0, 256, (6, 20, 24, 3), np.uint8)
MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.3, 0.4)
NORMALIZED = (PIXELS[0, :, ::-1] / 255 - MEAN) / STD
AS_FLOATS = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]


def apply(transform, sample, seed=0, **options):
    return ops.Transform(transform, **options)(sample, RNG(seed))


def in_function(transform):
    return lambda image: transform(image=image)["image"]


RANDOM = {
    "v1": lambda: T.Compose([T.RandomResizedCrop(16), T.RandAugment(), T.ToTensor(), T.RandomErasing()]),
    "v2": lambda: v2.Compose([v2.RandomCrop(16), v2.RandomRotation(30), v2.GaussianBlur(3), v2.TrivialAugmentWide()]),
    "timm": lambda: timm.create_transform(16, is_training=True, auto_augment="rand-m9-mstd0.5", re_prob=0.5),
    "albumentations": lambda: A.Compose([A.RandomCrop(16, 16), A.OneOf([A.GaussNoise(), A.Rotate()], p=1)]),
    "albumentations with a seed": lambda: A.Compose([A.RandomCrop(16, 16), A.GaussNoise(p=1)], seed=3),
    "albumentations in a function": lambda: in_function(A.Compose([A.RandomCrop(16, 16), A.GaussNoise(p=1)])),
    "kornia": lambda: K.AugmentationSequential(K.RandomCrop((16, 16)), K.RandomRotation(30, p=1)),
}


@pytest.mark.parametrize("library", RANDOM)
def test_each_library_gives_the_same_samples_on_any_layout(library):
    def pipeline(**settings):
        reader = readers.arrays(image=PIXELS[[0] * 6])
        return Pipeline(reader, [ops.Transform(RANDOM[library]())], **{"batch_size": 3, **settings})

    expected = by_index(pipeline(num_threads=0), "image", epochs=2)
    assert np.shape(expected[0, 0]) == (16, 16, 3) and len(set(map(str, expected.values()))) >= 11
    scramble()
    other = pipeline(batch_size=1, num_threads=2, shuffle=True)
    before = global_states()
    assert by_index(other, "image", epochs=2, shards=2) == expected
    assert global_states() == before


def test_workers_give_what_the_callers_thread_gives():
    views = ops.Views([[ops.Transform(make()), ops.Normalize(0, 1)] for make in RANDOM.values()])
    pipeline = Pipeline(readers.arrays(image=PIXELS), [views], batch_size=2, num_workers=0)
    expected = by_index(pipeline, "image", epochs=2)
    with pipeline.replace(num_workers=1).iterator("numpy") as batches:
        for epoch in range(2):
            for batch in batches:
                assert batches.worker_pids
                assert batch["image"].tolist() == [expected[epoch, index] for index in batch["index"]]


@pytest.mark.parametrize(
    "transform",
    [
        T.RandomHorizontalFlip(1),
        T.Compose([T.ToPILImage(), T.RandomHorizontalFlip(1)]),
        T.Compose([T.RandomHorizontalFlip(1), T.PILToTensor()]),
        v2.RandomHorizontalFlip(1),
        v2.Compose([v2.RandomHorizontalFlip(1), v2.ToPILImage()]),
        T.functional.hflip,
        lambda image: v2.RandomHorizontalFlip(1)(image),
        torch.nn.Sequential(T.RandomHorizontalFlip(1)),
        A.HorizontalFlip(p=1),
        A.Compose([A.HorizontalFlip(p=1), A.pytorch.ToTensorV2()]),
    ],
)
@pytest.mark.parametrize("image", [PIXELS[0], PIXELS[0, ..., 0], PIXELS[0, ..., :1]], ids=["rgb", "grey", "channel"])
def test_bytes_stay_bytes_in_the_same_layout(transform, image):
    np.testing.assert_array_equal(apply(transform, {"image": image})["image"], image[:, ::-1], strict=True)


@pytest.mark.parametrize(
    "transform",
    [
        T.Compose([T.RandomHorizontalFlip(1), T.ToTensor(), T.Normalize(MEAN, STD)]),
        T.Compose([T.RandomHorizontalFlip(1), T.Normalize(MEAN, STD)]),
        v2.Compose([v2.RandomHorizontalFlip(1), *AS_FLOATS]),
        v2.Compose([v2.RandomHorizontalFlip(1), *AS_FLOATS[1:]]),
        timm.create_transform(
            (20, 24), True, scale=(1, 1), ratio=(1.2, 1.2), hflip=1, color_jitter=None, mean=MEAN, std=STD
        ),
        A.Compose([A.HorizontalFlip(p=1), A.Normalize(MEAN, STD), A.pytorch.ToTensorV2()]),
        torch.nn.Sequential(K.RandomHorizontalFlip(p=1), K.Normalize(MEAN, STD)),
    ],
)
def test_one_that_normalizes_keeps_the_layout_unless_asked(transform):
    np.testing.assert_allclose(apply(transform, {"image": PIXELS[0]})["image"], NORMALIZED, atol=1e-5)
    planes = apply(transform, {"image": PIXELS[0]}, channels_first=True)["image"]
    np.testing.assert_allclose(planes, NORMALIZED.transpose(2, 0, 1), atol=1e-5)


def test_erasing_follows_normalize_and_five_crop_gives_views():
    steps = [ops.Normalize(MEAN, STD), ops.Transform(T.RandomErasing(1, value=9))]
    images = next(Pipeline(readers.arrays(image=PIXELS), steps, batch_size=6).iterator())["image"]
    assert images.shape == (6, 3, 20, 24) and (images == 9).all(1).flatten(1).any(1).all()
    np.testing.assert_array_equal(apply(T.FiveCrop(8), {"image": PIXELS[0]})["image"][0], PIXELS[0, :8, :8])


def scene():
    """Three objects. Each is a rectangle whose value in the red channel is 60 times its label."""
    boxes, labels = np.float32([[4, 6, 12, 10], [40, 8, 16, 14], [20, 28, 14, 12]]), np.array([1, 2, 3])
    masks = np.zeros((3, 48, 64), bool)
    for mask, (x, y, width, height) in zip(masks, boxes.astype(int), strict=True):
        mask[y : y + height, x : x + width] = True
    classes = (masks * labels[:, None, None]).sum(0)
    points = np.float32([[[x + 3, y + 4, 2], [x + w - 4, y + 4, 1], [0, 0, 0]] for x, y, w, _ in boxes])
    sample = {"image": np.dstack([classes * 60] * 3).astype(np.uint8), "boxes": boxes, "box_format": "xywh"}
    sample |= {"labels": labels, "iscrowd": labels % 2, "masks": masks, "keypoints": points}
    sample |= {"mask": classes, "parts": np.stack([classes, classes * 2]).astype(np.uint8)}
    for op in (ops.DeclareMask(), ops.DeclareMask("parts"), ops.DeclareKeypoints(flip_pairs=[(0, 1)])):
        sample = op(sample, RNG(0))
    return sample


TARGETS = ("image", "boxes", "labels", "iscrowd", "masks", "keypoints", "mask", "parts")


@pytest.mark.parametrize(
    "transform",
    [
        v2.Compose([v2.RandomHorizontalFlip(1), v2.CenterCrop((40, 28))]),
        v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip(1), v2.CenterCrop((40, 28)), v2.SanitizeBoundingBoxes()]),
        v2.Compose([v2.RandomHorizontalFlip(1), v2.CenterCrop((40, 28)), v2.ConvertBoundingBoxFormat("CXCYWH")]),
        A.Compose([A.HorizontalFlip(p=1), A.CenterCrop(40, 28)]),
        A.Compose(
            [A.HorizontalFlip(p=1), A.CenterCrop(40, 28), A.pytorch.ToTensorV2()],
            A.BboxParams("yolo", label_fields=["classes"]),
            A.KeypointParams("xy"),
        ),
        K.AugmentationSequential(K.RandomHorizontalFlip(p=1), K.CenterCrop((40, 28)), data_keys=["input", "mask"]),
    ],
)
@pytest.mark.parametrize("objects", [3, 0])
def test_targets_move_as_under_the_built_in_ops(transform, objects):
    sample = scene()
    sample |= {field: sample[field][:objects] for field in ("boxes", "labels", "iscrowd", "masks", "keypoints")}
    expected = ops.CenterCrop((40, 28))(ops.RandomFlip(1)(sample, RNG(0)), RNG(0))
    moved = apply(transform, sample)
    assert len(expected["boxes"]) == min(objects, 2)
    moved["image"] = moved["image"] * (255 if moved["image"].dtype == np.float32 else 1)
    for field in TARGETS:
        np.testing.assert_allclose(moved[field] * 1.0, expected[field] * 1.0, atol=1e-3, err_msg=field)
        assert field == "image" or moved[field].dtype == expected[field].dtype


@pytest.mark.parametrize(
    "transform",
    [
        v2.Compose([v2.RandomRotation(180), v2.RandomVerticalFlip(), v2.Resize((96, 128))]),
        A.Compose([A.Rotate(180, p=1), A.VerticalFlip(), A.Resize(96, 128)]),
        torch.nn.Sequential(K.RandomRotation(180, p=1), K.RandomVerticalFlip(), K.Resize((96, 128))),
    ],
)
@pytest.mark.parametrize("seed", range(4))
def test_random_moves_keep_every_target_on_its_object(transform, seed):
    moved = apply(transform, scene(), seed)
    red = moved["image"][..., 0] * (255 if moved["image"].dtype == np.float32 else 1)
    added = moved["mask"] == 255
    assert (np.round(red / 60) == np.where(added, 0, moved["mask"])).mean() > 0.96 and added.any()
    assert (moved["parts"][1] == np.where(added, 255, 2 * moved["mask"])).all()
    assert len(moved["labels"]) >= 2
    for box, label, mask, points in zip(*(moved[f] for f in ("boxes", "labels", "masks", "keypoints")), strict=True):
        assert (mask == (moved["mask"] == label)).all()
        rows, columns = mask.nonzero()
        assert (np.c_[columns, rows] >= box[:2] - 3).all() and (np.c_[columns, rows] <= box[:2] + box[2:] + 3).all()
        assert all(mask[int(y), int(x)] for x, y, seen in points if seen) and not points[2].any()
        if points[:2, 2].all() and mask[1:-1, 1:-1].sum() == mask.sum():
            # The object's middle stays on the same side of the line from the first point to the second.
            (ax, ay), (bx, by) = points[1, :2] - points[0, :2], (columns.mean(), rows.mean()) - points[0, :2]
            assert label == 1 or ax * by - ay * bx > 0


@pytest.mark.parametrize(
    "transform",
    [
        v2.Compose([v2.CenterCrop((40, 28)), v2.Pad([18, 4], fill={tv_tensors.Mask: 255, "others": 0})]),
        v2.Compose(
            [v2.CenterCrop((40, 28)), v2.ClampKeyPoints(), v2.Pad([18, 4], {tv_tensors.Mask: 255, "others": 0})]
        ),
        A.Compose([A.CenterCrop(40, 28), A.PadIfNeeded(48, 64, fill_mask=255)]),
        K.AugmentationSequential(K.CenterCrop((40, 28)), K.RandomCrop((48, 64), padding=(18, 4))),
    ],
)
@pytest.mark.parametrize("on", [True, np.uint8(1), np.uint8(255)])
def test_padding_after_a_crop_holds_no_object_and_no_keypoint(transform, on):
    sample = scene()
    sample["masks"] = sample["masks"] * on
    expected = ops.Pad((48, 64), centered=True)(ops.CenterCrop((40, 28))(sample, RNG(0)), RNG(0))
    moved = apply(transform, sample)
    assert expected["keypoints"][..., 2].tolist() == [[2, 0, 0], [2, 1, 0]]
    np.testing.assert_array_equal(moved["masks"], expected["masks"], strict=True)
    for field in ("boxes", "keypoints"):
        np.testing.assert_allclose(moved[field], expected[field], atol=1e-3)


@pytest.mark.filterwarnings("ignore:Some keypoints are not in any tile")
@pytest.mark.parametrize("flip", [0, 1])
@pytest.mark.parametrize("step", [A.ElasticTransform(p=1), A.GridDistortion(3, 0.1, p=1), A.RandomGridShuffle(p=1)])
def test_distortions_hide_the_keypoints_that_they_drop_and_are_no_mirror(step, flip):
    for seed in range(4):
        moved = apply(A.Compose([A.HorizontalFlip(p=flip), A.CenterCrop(42, 30), step]), scene(), seed)
        points = moved["keypoints"][moved["labels"].tolist().index(3)]
        assert points[:, 2].tolist() == ([1, 2, 0] if flip else [2, 1, 0])
        assert all(moved["mask"][round(y), round(x)] == 3 for x, y, _ in points[:2])


def test_the_end_of_torchvisions_detection_recipe_is_taken():
    steps = [v2.ToImage(), v2.RandomHorizontalFlip(1), v2.ConvertBoundingBoxFormat("XYXY"), v2.SanitizeBoundingBoxes()]
    moved = apply(v2.Compose([*steps, v2.ToPureTensor()]), scene())
    np.testing.assert_allclose(moved["boxes"], ops.RandomFlip(1)(scene(), RNG(0))["boxes"])
    with pytest.raises(ValueError, match="hides its boxes' format"):
        apply(v2.Compose([v2.ConvertBoundingBoxFormat("CXCYWH"), v2.ToPureTensor()]), scene())


def test_a_function_that_puts_the_channels_first_keeps_them_there():
    moved = apply(in_function(A.pytorch.ToTensorV2()), {"image": PIXELS[0]}, channels_first=True)
    np.testing.assert_array_equal(moved["image"], PIXELS[0].transpose(2, 0, 1))


def test_one_that_is_listed_as_an_op_is_told_the_cure():
    with pytest.raises(RuntimeError, match=r"Wrap it in ops\.Transform"):
        next(Pipeline(readers.arrays(image=PIXELS), [v2.RandomCrop(8)], batch_size=2).iterator())


def test_albumentations_keeps_its_rules_and_its_other_targets_and_stays_usable():
    rules = A.BboxParams("coco", label_fields=["classes"], min_area=150)
    transform = A.Compose([A.HorizontalFlip(p=1)], rules, additional_targets={"second": "image"})
    sample = scene()
    moved = apply(transform, {**sample, "second": sample["image"]})
    assert moved["labels"].tolist() == [2, 3] and (moved["second"] == moved["image"]).all()
    directly = transform(image=sample["image"], bboxes=[[40, 8, 16, 14]], classes=[7])
    np.testing.assert_allclose(directly["bboxes"], [[8, 8, 16, 14]], atol=1e-4)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (T.RandomHorizontalFlip(), "would leave"),
        (timm.create_transform(16, is_training=True), "would leave"),
        (v2.RandAugment(), "not supported by RandAugment"),
        (v2.Lambda(lambda image: image[..., 1:], tv_tensors.Image), "Use a transform that moves both"),
        (K.AugmentationSequential(pytest.importorskip("kornia.geometry").Hflip()), "Hflip takes only the image"),
        (A.PadIfNeeded(99, 99, border_mode=cv2.BORDER_REFLECT_101), "pad with a constant"),
    ],
)
def test_one_that_cannot_move_the_targets_refuses_them(transform, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        apply(transform, scene())


def test_one_that_moves_no_pixel_takes_a_sample_with_targets():
    sample = scene()
    moved = apply(T.Compose([T.ColorJitter(0.5), T.ToTensor()]), sample)
    assert all(moved[field] is sample[field] for field in TARGETS[1:])


@pytest.mark.parametrize("library", ["v1", "albumentations in a function"])
def test_a_data_set_with_its_own_transform_is_named_and_can_be_seeded(library, tmp_path):
    from torchvision.datasets import ImageFolder

    (tmp_path / "a").mkdir()
    for number, pixels in enumerate(PIXELS):
        Image.fromarray(pixels).save(tmp_path / "a" / f"{number}.png")

    def rows(seeded, **settings):
        data = ImageFolder(tmp_path, RANDOM[library](), **({} if library == "v1" else {"loader": cv2.imread}))
        return by_index(Pipeline(readers.dataset(data, seeded=seeded), batch_size=3, **settings), "image")

    with pytest.warns(ResumeWarning, match=r"The reader \(DatasetReader\) draws.*seeded=True"):
        rows(False)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ResumeWarning)
        assert rows(True) == rows(True, shuffle=True, num_threads=2)


@pytest.mark.parametrize(
    "mix",
    [
        v2.MixUp(num_classes=6),
        v2.CutMix(num_classes=6),
        v2.RandomChoice([v2.MixUp(num_classes=6), v2.CutMix(num_classes=6)]),
        timm.Mixup(cutmix_alpha=1, label_smoothing=0, num_classes=6),
    ],
)
@pytest.mark.parametrize("steps", [[], [ops.Normalize(0, 1)]], ids=["HWC", "CHW"])
def test_mixed_labels_describe_the_mixed_images(mix, steps):
    shades = np.arange(6, dtype=np.float32)
    reader = readers.arrays(image=shades[:, None, None, None] + np.zeros((20, 24, 3), np.float32), label=np.arange(6))
    pipeline = Pipeline(reader, steps, batch_size=4, last_batch="fill", collate=mix)
    batch = next(pipeline.iterator("numpy"))
    np.testing.assert_allclose(batch["image"].mean((1, 2, 3)), batch["label"] @ shades, atol=1e-4)
    assert batch["image"].shape == ((4, 3, 20, 24) if steps else (4, 20, 24, 3))
    labels = by_index(pipeline, "label", epochs=3)
    scramble()
    assert by_index(pipeline.replace(num_threads=0), "label", epochs=3) == labels
    assert any(max(row) < 1 for row in labels.values())


def test_mixing_refuses_targets():
    pipeline = Pipeline([scene()] * 2, [ops.Normalize(0, 1)], batch_size=2, collate=v2.CutMix(num_classes=4))
    with pytest.raises(RuntimeError, match=r"leave \['boxes', .* behind"):
        next(pipeline.iterator())


def test_the_tar_classifier_resumes_exactly_with_or_without_workers(tmp_path):
    for shard in range(2):
        members = {}
        for number in range(5):
            members[f"{shard}{number}.jpg"] = cv2.imencode(".jpg", PIXELS[number] + shard)[1].tobytes()
            members[f"{shard}{number}.cls"] = str(int(number == 0)).encode()
        write_tar(tmp_path / f"{shard}.tar", members)
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "tar_classifier.py"))["main"]

    def train(out, *more):
        steps, settings = [], ["--classes=2", "--size=16", "--batch-size=3", "--epochs=3", "--save-every=2"]
        scramble()
        with register_optimizer_step_post_hook(lambda *arguments: steps.append(1)):
            model = main([str(tmp_path / "*.tar"), *settings, f"--out={tmp_path / out}", *more])
        return len(steps), model.state_dict()

    deterministic = torch.are_deterministic_algorithms_enabled()
    try:
        unbroken, stopped, resumed = train("whole"), train("broken", "--max-steps=7"), train("broken", "--workers=1")
    finally:
        torch.use_deterministic_algorithms(deterministic)
    assert (unbroken[0], stopped[0], resumed[0]) == (12, 7, 6)
    assert not torch.equal(stopped[1]["network.0.weight"], unbroken[1]["network.0.weight"])
    torch.testing.assert_close(resumed[1], unbroken[1], rtol=0, atol=0)


def test_the_config_in_the_manual_trains(tmp_path):
    (tmp_path / "photos" / "a").mkdir(parents=True)
    for number, pixels in enumerate(PIXELS):
        Image.fromarray(pixels).save(tmp_path / "photos" / "a" / f"{number}.png")
    manual = (Path(__file__).parents[2] / "docs" / "transforms.md").read_text(encoding="utf-8")
    train = yaml.safe_load(manual.partition("```yaml")[2].partition("```")[0])
    train["reader"] = {"class_path": "restrike.data.readers.file", "init_args": {"root": str(tmp_path / "photos")}}
    assert shapes_from_config({**train, "batch_size": 6}, tmp_path) == {
        "image": (6, 3, 20, 24),
        "label": (6, 10),
        "index": (6,),
    }
