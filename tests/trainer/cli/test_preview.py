import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import yaml

from support.tars import write_tar

GAP = 6  # around each tile
SOURCES = """
import numpy as np
import torch
from restrike import LightningDataModule


class Boxed:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return {"image": np.full((160, 200), 100, np.uint8), "boxes": np.float32([[40, 60, 120, 140]])}


class Pairs(LightningDataModule):
    def train_dataloader(self):
        image = torch.full((1, 160, 160), -3.0)
        image[:, 80:] = 5
        return torch.utils.data.DataLoader([(image, 0)] * 70, batch_size=70)


class Targets(LightningDataModule):
    def train_dataloader(self):
        row = Boxed()[0]
        return torch.utils.data.DataLoader([(row["image"], {"boxes": row["boxes"], "index": "a.png"})])
"""


def op(name, **arguments):
    return {"class_path": f"restrike.data.ops.{name}", "init_args": arguments}


def reader(name, **arguments):
    return {"class_path": f"restrike.data.readers.{name}", "init_args": arguments}


def config(source, *ops):
    data = {"class_path": "PipelineDataModule", "init_args": {"train": {"reader": source, "ops": ops, "batch_size": 1}}}
    Path("run.yaml").write_text(yaml.safe_dump({"model": {"class_path": "never.Built"}, "data": data}))
    return "run.yaml"


def tile(height=160, width=200):
    return cv2.imread("preview.png")[GAP : GAP + height, GAP : GAP + width, ::-1]


def assert_box_is_drawn(left, top, right, bottom):
    marked = (tile() != 100).any(axis=2)
    rows, columns = np.nonzero(marked[top:])  # its name is above it
    assert (columns.min(), rows.max() + top, columns.max()) == (left, bottom - 1, right - 1)
    assert marked[top, left:right].all() and not marked[top - 1, right - 1]


@pytest.fixture
def photos():
    pixels = np.random.default_rng(0).integers(0, 256, (160, 200, 3), np.uint8)
    Path("photos/cat").mkdir(parents=True)
    cv2.imwrite("photos/cat/1.png", pixels[..., ::-1])
    return pixels


def test_normalize_is_undone_and_the_class_is_named(restrike, photos):
    config(reader("file", root="photos"), op("Decode"), op("Normalize", mean=[0.4, 0.5, 0.6], std=[0.2, 0.3, 0.1]))
    assert restrike("preview", "-c", "run.yaml").status == 0
    assert np.array_equal(tile(), photos)
    as_cat = tile(height=180)
    Path("photos/cat").rename("photos/dog")
    assert restrike("preview", "-c", "run.yaml").status == 0
    assert np.array_equal(tile(), photos) and not np.array_equal(tile(height=180), as_cat)


def test_a_mix_of_balanced_shards_is_written_in_yaml(restrike, photos):
    write_tar("a.tar", {"1.png": Path("photos/cat/1.png").read_bytes(), "1.cls": b"0"})
    shards = reader("tar", shards="*.tar", fields={"image": "png", "label": "cls"}, shards_at_once=2)
    sources = [
        reader("balanced", reader=shards),
        reader("weighted", reader=reader("tar", shards=["a.tar"]), weights=[2]),
    ]
    result = restrike("preview", config(reader("mix", readers=sources, weights=[3, 1]), op("Decode")))
    assert result.status == 0, result.err
    assert np.array_equal(tile(), photos)


def test_the_sheet_shows_the_batch_that_training_gets(restrike, photos):
    from restrike.data import Pipeline, ops, readers

    pipeline = Pipeline(readers.file("photos"), [ops.Decode(), ops.RandomResizedCrop(160)], batch_size=1, seed=4)
    with pipeline.iterator(output="numpy") as iterator:
        images = [batch["image"][0] for _ in range(3) for batch in iterator]
    config(reader("file", root="photos"), op("Decode"), op("RandomResizedCrop", size=160))
    assert restrike("preview", "run.yaml", "--data.train.seed", "4", "--epoch", "2").status == 0
    assert [np.array_equal(tile(width=160), image) for image in images] == [False, False, True]


@pytest.mark.parametrize("box_format", ["xywh", "xyxy", "normalized_xywh", "normalized_xyxy"])
def test_boxes_follow_the_image_and_padding_is_not_drawn(restrike, coco, box_format):
    source = reader("coco", root="coco/images", annotations="coco/instances.json", box_format=box_format, max_boxes=3)
    assert restrike("preview", config(source, op("Decode"), op("RandomFlip", p=1))).status == 0
    assert_box_is_drawn(80, 60, 160, 140)
    assert (tile()[:40] == 100).all()


def test_masks_are_tinted(restrike, coco):
    pytest.importorskip("pycocotools")
    source = reader("coco", root="coco/images", annotations="coco/instances.json", masks=True)
    assert restrike("preview", config(source, op("Decode"))).status == 0
    tinted = (tile() != 100).any(axis=2)
    assert tinted[62:138, 42:78].all() and not tinted[62:138, 82:118].any()


def test_boxes_of_no_stated_format_are_not_guessed_at(restrike):
    Path("sources.py").write_text(SOURCES)
    assert "Pass --box-format" in restrike("preview", config("sources.Boxed")).err
    assert restrike("preview", "run.yaml", "--box-format=xyxy").status == 0
    assert_box_is_drawn(40, 60, 120, 140)


def test_a_data_loader_of_images_and_targets(restrike):
    Path("sources.py").write_text(SOURCES)
    assert restrike("preview", "--data=sources.Targets", "--box-format=xyxy").status == 0
    assert_box_is_drawn(40, 60, 120, 140)


def test_a_data_loader_of_grey_pairs_on_an_unknown_scale(restrike):
    Path("sources.py").write_text(SOURCES)
    said = restrike("preview", "--data", "sources.Pairs").out
    assert "Drew 64 of the batch's 70 images" in said and "not on a known scale" in said
    assert (tile(width=160)[:80] == 0).all() and (tile(width=160)[80:] == 255).all()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["photos", "-o", "photos/cat/1.png"], "photos/cat/1.png exists, and is not an earlier preview"),
        (["photos", "-o", "sheet.jpg"], "ends in .png"),
        (["photos", "--batch", "1"], "Pass 0 to 0"),
        (["photos", "--split=val"], "--split does not go with a folder"),
        (["photos", "--masks"], "--annotations"),
        (["photos/cat"], "a folder per class"),
        (["absent"], "absent is not a folder"),
        ([], "Name a folder of images"),
        (["run.yaml"], "Add ops.Decode"),
        (["run.yaml", "--split=val"], "has no val data"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(restrike, photos, flags, message):
    config(reader("file", root="photos"))
    outcome = restrike("preview", *flags)
    assert outcome.status == 2 and message in outcome.err
    assert np.array_equal(cv2.imread("photos/cat/1.png")[..., ::-1], photos) and not Path("preview.png").exists()


@pytest.fixture
def grey():
    for folder in ("images", "masks"):
        Path(folder).mkdir()
    cv2.imwrite("images/1.png", np.full((160, 200), 100, np.uint8))
    cv2.imwrite("masks/1.png", np.pad(np.full((40, 50), 7, np.uint8), ((0, 120), (0, 150))))
    person = {"image_id": 1, "category_id": 1, "bbox": [5, 90, 9, 9], "keypoints": [20, 30, 2, 60, 30, 1, 90, 9, 0]}
    document = {"images": [{"id": 1, "file_name": "1.png"}], "annotations": [person]}
    document["categories"] = [{"id": 1, "keypoints": ["left_eye", "right_eye", "nose"]}]
    Path("poses.json").write_text(json.dumps(document))


@pytest.mark.parametrize("mapping", [{0: 0, 7: 1}, {"#000000": 0, "#070707": 1}])
def test_a_semantic_mask_declared_in_yaml_is_drawn_where_it_moved(restrike, grey, mapping):
    source = reader("segmentation", images="images", masks="masks")
    config(source, op("DeclareMask", mapping=mapping), op("Decode"), op("RandomFlip", p=1), op("Pad", size=[170, 200]))
    assert restrike("preview", "-c", "run.yaml").status == 0
    assert np.array_equal((tile() != 100).any(axis=2), np.pad(np.ones((40, 50)), ((0, 120), (150, 0))))
    assert (tile(170)[160:] == int(0.45 * 255)).all()


def test_keypoints_are_drawn_in_the_colour_of_their_side(restrike, grey):
    source = reader("coco", root="images", annotations="poses.json", keypoints=True)
    config(source, op("Decode"), op("DeclareKeypoints", flip_pairs=[[0, 1]]), op("RandomFlip", p=1))
    assert restrike("preview", "-c", "run.yaml").status == 0
    assert tile()[[30, 30, 9], [139, 179, 109]].tolist() == [[0, 255, 0], [255, 0, 0], [100, 100, 100]]


def test_a_folder_is_drawn_with_its_keypoints_or_mask_files(restrike, grey):
    assert restrike("preview", "images", "--annotations", "poses.json", "--keypoints").status == 0
    assert (tile(384, 384) == (0, 255, 0)).all(axis=2).sum() > 20
    assert restrike("preview", "images", "--mask-folder", "masks").status == 0
    assert (np.ptp(tile(384, 384), axis=2) > 0).sum() == pytest.approx(40 * 50 * 1.92**2, rel=0.03)
