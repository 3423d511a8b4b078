import json
import os
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

from restrike.data import Pipeline, ops, readers
from restrike.data.readers import coco_tables

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")  # inside pycocotools
quick = settings(
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


def compressed(top, left, rows, columns):
    mask = np.zeros((20, 30), np.uint8, order="F")
    mask[top : top + rows, left : left + columns] = 1
    return {"size": [20, 30], "counts": coco_mask.encode(mask)["counts"].decode()}


@pytest.fixture
def document():
    objects = [
        (7, 90, [1, 2, 10, 8], [[1, 2, 11, 2, 6, 10]], 0),
        (3, 5, [4.5, 1.25, 1.5, 12], [[4.5, 1.25, 6, 1.25, 6, 6], [5, 9, 6, 9, 6, 13.25, 4.5, 13]], 0),
        (7, 18, [3, 0, 2, 20], {"size": [20, 30], "counts": [60, 40, 500]}, 1),
        (7, 5, [20, 10, 6, 4], compressed(10, 20, 4, 6), 0),
        (12, 18, [0, 0, 9, 9], compressed(0, 0, 9, 9), 1),
    ]
    keys = ("image_id", "category_id", "bbox", "segmentation", "iscrowd")
    return {
        "images": [
            {"id": number, "file_name": f"{number}.jpg", "height": 20, "width": 30} for number in (7, 40, 3, 12)
        ],
        "annotations": [{"id": 9 - place, **dict(zip(keys, row, strict=True))} for place, row in enumerate(objects)],
        "categories": [{"id": 90, "name": "brush"}, {"id": 5, "name": "plane"}, {"id": 18, "name": "dog"}],
    }


@pytest.fixture
def root(tmp_path, texture):
    (tmp_path / "images").mkdir()
    for number in (7, 40, 3, 12):
        Image.fromarray(texture(20, 30, seed=number)).save(tmp_path / f"images/{number}.jpg")
    return tmp_path / "images"


@pytest.fixture
def read(root, document):
    """Saves `document` as it is by then, and opens it."""

    def read(encoding="utf-8", **options):
        (root.parent / "instances.json").write_text(json.dumps(document, ensure_ascii=False), encoding)
        return readers.coco(root, root.parent / "instances.json", **options)

    return read


def column(reader, field):
    return [np.asarray(reader[index][field]).tolist() for index in range(len(reader))]


def batches(reader, steps=(), batch_size=4):
    return list(Pipeline(reader, [ops.Decode(), *steps], batch_size=batch_size).iterator("numpy"))


def assert_equals_pycocotools(root, annotations):
    reference, reader = COCO(annotations), readers.coco(root, annotations, masks=True)
    assert len(reader) == len(reference.imgs)
    for index, image in enumerate(reference.dataset["images"]):
        sample, objects = reader[index], reference.imgToAnns[image["id"]]
        assert (sample["image_id"], sample["image"]) == (image["id"], (root / image["file_name"]).read_bytes())
        assert sample["labels"].tolist() == [each["category_id"] for each in objects]
        assert sample["iscrowd"].tolist() == [bool(each.get("iscrowd")) for each in objects]
        assert sample["boxes"].tolist() == np.float32([each["bbox"] for each in objects]).tolist()
        assert sample["masks"].dtype == np.uint8
        for mask, each in zip(sample["masks"], objects, strict=True):
            assert mask.max() == 1
            assert np.array_equal(mask, reference.annToMask(each))


def test_boxes_labels_and_masks_equal_pycocotools(read, root):
    read()
    assert_equals_pycocotools(root, root.parent / "instances.json")


@pytest.mark.parametrize("name", ["coco-small", "coco-masks"])
def test_real_files_equal_pycocotools(shared_data, name):
    assert_equals_pycocotools(shared_data / name / "images", shared_data / name / "instances.json")


def test_labels_are_the_files_own_unless_renumbering_is_asked_for(read):
    own, renumbered = read(), read(contiguous_labels=True)
    assert column(own, "labels") == [[90, 18, 5], [], [5], [18]]
    assert own.classes == {5: "plane", 18: "dog", 90: "brush"}
    assert column(renumbered, "labels") == [[2, 1, 0], [], [0], [1]]
    assert renumbered.classes == {0: "plane", 1: "dog", 2: "brush"}
    assert renumbered.label_to_category == {0: 5, 1: 18, 2: 90}
    assert renumbered.category_to_label == {5: 0, 18: 1, 90: 2}


@pytest.mark.parametrize(("options", "kept"), [({"drop_crowds": True}, [0, 2]), ({"min_box_size": 4}, [0, 2])])
def test_a_filter_applies_alike_to_boxes_labels_and_masks(read, options, kept):
    whole, filtered = read(masks=True)[0], read(masks=True, **options)[0]
    for field in ("boxes", "labels", "masks", "iscrowd"):
        assert np.array_equal(filtered[field], whole[field][kept])


def test_empty_images_are_skipped_after_filtering(read):
    assert column(read(skip_empty=True), "image_id") == [7, 3, 12]
    assert column(read(skip_empty=True, drop_crowds=True), "image_id") == [7, 3]
    with pytest.raises(ValueError, match="None of the 4 images"):
        read(skip_empty=True, min_box_size=99)


@pytest.mark.parametrize(
    ("box_format", "bbox", "expected"),
    [
        ("xyxy", [3, 2, 12, 8], [3, 2, 15, 10]),
        ("normalized_xywh", [3, 2, 12, 8], [0.1, 0.1, 0.4, 0.4]),
        ("normalized_xyxy", [3, 2, 12, 8], [0.1, 0.1, 0.5, 0.5]),
        ("xywh", [-2, 15, 10, 10], [0, 15, 8, 5]),
        ("xywh", [40, 1, 5, 5], [30, 1, 0, 5]),
        ("xywh", [10, 10, -4, -3], [6, 7, 4, 3]),
        ("xywh", ["3", "2.5", "12", "8"], [3, 2.5, 12, 8]),
        ("xywh", [], [1, 2, 10, 7]),
    ],
)
def test_boxes_are_clipped_and_converted(read, document, box_format, bbox, expected):
    document["annotations"][0].update(bbox=bbox, segmentation=compressed(2, 1, 7, 10))
    assert read(box_format=box_format)[0]["boxes"][0] == pytest.approx(expected)


def test_batches_are_padded_even_with_no_boxes(read):
    reader = read(masks=True)
    (batch,) = batches(reader)
    assert {field: (values.shape, values.dtype.name) for field, values in batch.items()} == {
        "image": ((4, 20, 30, 3), "uint8"),
        "image_id": ((4,), "int64"),
        "image_size": ((4, 2), "int64"),
        "boxes": ((4, 3, 4), "float32"),
        "labels": ((4, 3), "int64"),
        "iscrowd": ((4, 3), "bool"),
        "masks": ((4, 3, 20, 30), "uint8"),
        "num_boxes": ((4,), "int64"),
        "index": ((4,), "int64"),
    }
    assert batch["num_boxes"].tolist() == [3, 0, 1, 1]
    assert batch["labels"].tolist() == [[90, 18, 5], [-1, -1, -1], [5, -1, -1], [18, -1, -1]]
    for field in ("boxes", "masks", "iscrowd"):
        assert not batch[field][batch["labels"] == -1].any()
        assert np.array_equal(batch[field][0], reader[0][field])
    assert [batch["labels"].tolist() for batch in batches(reader, batch_size=1)][1] == [[-1]]


def test_max_boxes_fixes_the_shapes_and_never_cuts(read):
    def double(sample, rng):
        return {field: np.concatenate([sample[field]] * 2) for field in ("boxes", "labels")}

    assert {batch["boxes"].shape for batch in batches(read(max_boxes=5), batch_size=1)} == {(1, 5, 4)}
    with pytest.raises(ValueError, match=r"max_boxes=2 is too few: .*7\.jpg has 3"):
        read(max_boxes=2)
    with pytest.raises(ValueError, match=r"left 6 boxes in sample 0 \(.*7\.jpg\).*Raise max_boxes"):
        batches(read(max_boxes=5), [double])


def test_an_op_that_drops_boxes_but_not_labels_is_caught(read):
    with pytest.raises(ValueError, match=r"7\.jpg.*1 boxes, and 'labels' has shape \(3,\)"):
        batches(read(), [lambda sample, rng: {**sample, "boxes": sample["boxes"][:1]}])


def test_a_file_as_a_labelling_tool_exports_it_works(read, root, document):
    expected = column(read(), "boxes")
    (root / "día 1").mkdir()
    (root / "7.jpg").rename(root / "día 1/7.jpg")
    document["images"][0].update(file_name="día 1\\7.jpg", height=20.0, width="30")
    document["images"][1].update(file_name="./40.jpg", height=None, width=0)
    document["images"][2] = {"id": 3, "file_name": str(root / "3.jpg")}
    for annotation, segmentation in zip(document["annotations"], [None, [], [[]], "", {}], strict=True):
        annotation["segmentation"] = segmentation
        del annotation["iscrowd"], annotation["id"]
    del document["annotations"][0]["segmentation"]
    document["annotations"][1]["iscrowd"], document["annotations"][2]["iscrowd"] = None, False
    reader = read("utf-8-sig", masks=True, drop_crowds=True)
    assert column(reader, "boxes") == expected
    (batch,) = batches(reader)
    assert batch["image_size"].tolist() == [[20, 30]] * 4
    assert not batch["masks"].any()


def test_string_ids_become_positions_that_the_reader_maps_back(read, document):
    assert read().original_image_id(np.int64(40)) == 40
    for entry in document["images"] + document["categories"]:
        entry["id"] = f"{entry['id']:03}"
    for annotation in document["annotations"]:
        annotation.update({key: f"{annotation[key]:03}" for key in ("image_id", "category_id")})
    reader = read(skip_empty=True)
    (batch,) = batches(reader)
    assert batch["image_id"].tolist() == [0, 2, 3]
    assert [reader.original_image_id(image_id) for image_id in batch["image_id"]] == ["007", "003", "012"]
    assert [reader.label_to_category[label] for label in batch["labels"][0]] == ["090", "018", "005"]


@pytest.mark.parametrize("missing", [["annotations"], ["annotations", "categories"], ["categories"]])
def test_annotations_and_categories_may_be_absent(read, document, missing):
    for key in missing:
        del document[key]
    (batch,) = batches(read(masks=True), [ops.RandomResizedCrop((20, 30), (1, 1), (1.5, 1.5)), ops.RandomFlip(1)])
    assert batch["num_boxes"].tolist() == ([0] * 4 if "annotations" in missing else [3, 0, 1, 1])


@pytest.mark.parametrize(
    ("table", "change", "message"),
    [
        ("annotations", {"image_id": 8}, r"annotations\[1\] has image_id 8, and no image"),
        ("annotations", {"image_id": -1}, "image_id -1"),
        ("annotations", {"image_id": 10**30}, r"annotations\[1\]"),
        ("annotations", {"image_id": "7"}, "image_id '7'.*has the id 7. Write ids alike"),
        ("annotations", {"category_id": 91}, "category_id 91, and no category"),
        ("annotations", {"category_id": None}, r"annotations\[1\].category_id"),
        ("annotations", {"bbox": [1, 2, 3]}, r"annotations\[1\] has the bbox \[1.0, 2.0, 3.0\]"),
        ("annotations", {"bbox": [1, 2, 3, "nan"]}, "finite"),
        ("annotations", {"bbox": None, "segmentation": []}, "neither a bbox nor a segmentation"),
        ("images", {"id": 7}, "more than one image has the id 7"),
        ("images", {"file_name": "gone.jpg"}, r"1 of the 4 images .* gone\.jpg.*skip_broken"),
        ("images", {"file_name": ""}, "1 of the 4 images"),
        ("images", {"file_name": "../instances.json"}, "leads outside the root"),
        ("images", {"file_name": "a\\..\\..\\instances.json"}, "leads outside the root"),
        ("images", {"file_name": "/photos/40.jpg"}, "leads outside the root"),
        ("images", {"file_name": "C:\\photos\\40.jpg"}, "leads outside the root"),
        ("categories", {"id": 90}, "'brush' and 'plane' share the id 90"),
    ],
)
def test_a_faulty_entry_is_named_on_opening(read, document, table, change, message):
    document[table][1].update(change)
    with pytest.raises((ValueError, FileNotFoundError), match=message) as caught:
        read()
    assert "instances.json" in str(caught.value)


@pytest.mark.parametrize(
    "change",
    [
        {"category_id": None},
        {"category_id": None, "bbox": [], "segmentation": []},
        {"category_id": 91},
        {"category_id": [5]},
        {"image_id": None},
        {"image_id": "7"},
        {"bbox": "20,10,6,4"},
        {"iscrowd": "no"},
    ],
)
@pytest.mark.parametrize("options", [{"masks": True}, {"keypoints": True}, {"exclude": ["7.jpg"]}])
def test_any_faulty_annotation_is_named_by_id_or_skipped(read, poses, change, options):
    faulty = poses["annotations"].pop(3)
    expected = read(**options)
    poses["annotations"].insert(3, {**faulty, **change})
    with pytest.raises(ValueError, match=r"annotations\[3\] .*id 6.*skip_faulty=True"):
        read(**options)
    with pytest.warns(UserWarning, match="1 in all: id 6"):
        reader = read(skip_faulty=True, **options)
    assert (list(reader.skipped_annotations), reader.fingerprint()) == ([3], expected.fingerprint())
    assert column(reader, "labels")[-1] == [18]


@pytest.mark.parametrize("categories", [[], [{"id": None, "name": "none"}]])
def test_a_null_category_is_no_class(read, document, categories):
    document["categories"] = categories
    document["annotations"][0]["category_id"] = None
    del document["annotations"][1]["category_id"]
    document["annotations"].append(None)
    with pytest.warns(UserWarning, match=r"3 in all: id 9, id 8, \[5\]"):
        reader = read(skip_faulty=True, contiguous_labels=True)
    assert (reader.classes, column(reader, "labels")) == ({0: "5", 1: "18"}, [[1, 0], [], [], [1]])


def test_a_file_of_captions_is_refused_even_with_skip_faulty(read, document):
    document["annotations"] = [{"id": 1, "image_id": 7, "caption": "A brush."}]
    with pytest.raises(ValueError, match=r"`category_id`.*pass an instances file"):
        read(skip_faulty=True)


def test_a_run_goes_on_once_a_faulty_segmentation_is_emptied(read, document):
    document["annotations"][4]["segmentation"] = [[1, 1, 5, 5]]
    state = training(read(masks=True)).iterator().state_dict()
    with pytest.raises(ValueError, match=r"make that segmentation \[\]"):
        read(masks=True)[3]
    document["annotations"][4]["segmentation"] = []
    training(reader := read(masks=True)).iterator().load_state_dict(state)
    assert np.array_equal(reader[3]["masks"], np.zeros((1, 20, 30)))


def test_a_category_id_that_cannot_be_a_label_is_named(read, document):
    document["categories"].append({"id": -1})
    with pytest.raises(ValueError, match=r"instances\.json, the category id -1 .*contiguous_labels=True"):
        read()


@pytest.mark.parametrize("content", [b"", b'{"images": [', b"[]", b"{}", b'{"images": []}', "{}".encode("utf-16")])
def test_a_file_that_is_not_coco_is_named(root, content):
    (root / "other.json").write_bytes(content)
    with pytest.raises(ValueError, match=r"other\.json (cannot be read|is not in COCO's format|lists no images)"):
        readers.coco(root, root / "other.json")


@pytest.mark.parametrize(
    "options", [{"box_format": "voc"}, {"masks": "yes"}, {"max_boxes": 0}, {"min_box_size": -1}, {"exclude": "7.jpg"}]
)
def test_bad_options_are_named(read, options):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(options))}="):
        read(**options)


@pytest.mark.parametrize(
    "segmentation",
    [
        {"size": [30, 20], "counts": [600]},
        {"size": [20, 30], "counts": [5, 5]},
        {"counts": "0"},
        3,
        [[1, 2], [11, 2], [6, 10]],
        [[1, 2, 11, 2, 6, 10], 3],
        [[1, 1, 5, 5]],
        [[1, 2], [11, 2]],
        [[1, 2, 11, 2, 6, 10, 7]],
        [[1, 2, 11, 2, 6, float("nan")]],
        [[1, 2, 11, 2, 6, 1e12]],
        [[1, 2, 11, 2, 6, None]],
        [[[1, 2], [11, 2], [6, 10]]],
        [[0.1, 0.1, 0.4, 0.1, 0.2, 0.4]],
        [[100, 100, 120, 100, 110, 120]],
        [[1, 1, 1, 5, 1, 9]],
        {"size": [20, 30], "counts": []},
        {"size": [20, 30], "counts": None},
        {"size": [20, 30], "counts": [2**70]},
        {"counts": 0},
        {"points": [1, 2]},
        "[[1, 2, 11, 2, 6, 10]]",
        False,
    ],
)
def test_a_faulty_segmentation_is_named(read, document, segmentation):
    document["annotations"][3]["segmentation"] = segmentation
    with pytest.raises(RuntimeError, match=r"7\.jpg.*segmentation of annotations\[3\] is faulty.*id 6"):
        batches(read(masks=True))
    with pytest.warns(UserWarning, match="1 in all: id 6"):
        assert column(read(masks=True, skip_faulty=True), "labels") == [[90, 18], [], [5], [18]]


@pytest.mark.parametrize(
    ("bbox", "polygon"), [([5, 5, 1, 0], [5, 5, 5, 5, 6, 5]), ([1, 5, 20, 3], [1.1, 5, 21, 5, 21, 5.1])]
)
def test_an_object_too_thin_to_cover_a_pixel_is_no_fault(read, document, bbox, polygon):
    document["annotations"][4].update(bbox=bbox, segmentation=[polygon])
    assert np.array_equal(read(masks=True)[3]["masks"], np.zeros((1, 20, 30)))


@pytest.mark.parametrize("number", [float("inf"), float("-inf"), float("nan"), None])
def test_a_box_that_is_not_finite_is_named_by_id_or_skipped(read, document, number):
    document["annotations"][2]["bbox"][1] = document["annotations"][0]["area"] = number
    document["categories"][0]["name"] = name = 'a \\" NaN, Infinity] \\'
    with pytest.raises(ValueError, match=r"annotations\[2\] has the bbox .*id 7.*skip_faulty=True"):
        read()
    with pytest.warns(UserWarning, match="1 in all: id 7"):
        reader = read(skip_faulty=True, masks=True)
    assert column(reader, "labels") == [[90, 5], [], [5], [18]]
    assert (list(reader.skipped_annotations), reader.classes[90]) == ([2], name)
    assert reader[0]["masks"][1].sum() == 24


@pytest.mark.parametrize("folders", [("val2017",) * 4, ("val2017", "train2017") * 2])
def test_images_named_only_by_url_as_in_lvis_are_found(read, root, document, folders):
    expected = column(read(), "image")
    for image, folder in zip(document["images"], folders, strict=True):
        image["coco_url"] = f"http://images.example/{folder}/{image.pop('file_name')}"
    assert column(read(), "image") == expected
    for image, folder in zip(document["images"], folders, strict=True):
        (root / folder).mkdir(exist_ok=True)
        (root / f"{image['id']}.jpg").rename(root / folder / f"{image['id']}.jpg")
    assert column(read(), "image") == expected


@pytest.fixture
def poses(document):
    document["categories"][0]["keypoints"] = ["nose", "left_eye", "right_eye"]
    document["categories"][1]["keypoints"] = ["RWing", "nose", "LWing"]
    document["annotations"][0]["keypoints"] = [5, 6, 2, 3, 4, 1, 0, 0, 0]
    document["annotations"][3]["keypoints"] = [21, 11, 2, 22, 12, 2, float("nan"), None, 0]
    return document


def test_keypoints_of_different_skeletons_are_flipped_by_their_names(read, poses):
    reader = read(keypoints=True, drop_crowds=True)
    assert reader.keypoint_names == ["nose", "left_eye", "right_eye", "RWing", "LWing"]
    (batch,) = batches(reader, [ops.RandomFlip(1)])
    expected = np.zeros((4, 2, 5, 3))
    expected[0, 0, [0, 2]] = [[24, 6, 2], [26, 4, 1]]
    expected[0, 1, [0, 4]] = [[7, 12, 2], [8, 11, 2]]
    assert batch["keypoints"].dtype == np.float32 and np.array_equal(batch["keypoints"], expected)


@pytest.mark.parametrize("names", [None, ["a", "b", "c"], ["nose", "left_eye", "rigth_eye"]])
def test_a_flip_needs_pairs_if_the_names_do_not_tell(read, poses, names):
    poses["categories"][0]["keypoints"] = poses["categories"][1]["keypoints"] = names
    with pytest.raises(RuntimeError, match="flip_pairs="):
        batches(read(keypoints=True), [ops.RandomFlip(1)])
    (batch,) = batches(read(keypoints=True), [ops.DeclareKeypoints(flip_pairs=[(1, 2)]), ops.RandomFlip(1)])
    assert batch["keypoints"][0, 0].tolist() == [[24, 6, 2], [0, 0, 0], [26, 4, 1]]


@pytest.mark.parametrize("values", [[5, 6, 2], [float("nan"), 6, 2] * 3])
def test_faulty_keypoints_are_named(read, poses, values):
    poses["annotations"][0]["keypoints"] = values
    with pytest.raises(ValueError, match=r"annotations\[0\] has .*keypoint.*id 9"):
        read(keypoints=True)


def test_keypoints_from_a_file_without_any_are_refused(read):
    with pytest.raises(ValueError, match="has no keypoints"):
        read(keypoints=True)


def test_a_second_opening_parses_nothing_and_gives_the_same(read, root, poses, monkeypatch):
    options = {"masks": True, "keypoints": True, "drop_crowds": True}
    parsed = read(**options)
    readers.coco(root, "instances.json", masks=True, keypoints=True, index_dir="kept")
    monkeypatch.setattr(coco_tables, "parse", None)
    saved = pickle.loads(pickle.dumps(readers.coco(root, "instances.json", **options, index_dir="kept")))
    assert (saved.fingerprint(), saved.classes) == (parsed.fingerprint(), parsed.classes)
    np.testing.assert_equal(batches(saved), batches(parsed))
    (root / "3.jpg").unlink()
    with pytest.raises(FileNotFoundError, match=r"3\.jpg"):
        readers.coco(root, "instances.json", **options, index_dir="kept")


def test_an_index_is_never_stale(read, root, document):
    for left in range(5):
        document["annotations"][0]["bbox"][0] = left
        read()
        os.utime("instances.json", (0, 0))  # The size and the date stay the same.
        assert readers.coco(root, "instances.json", index_dir="kept")[0]["boxes"][0, 0] == left


def test_only_a_large_file_is_indexed_unasked(read, document, tmp_path):
    os.environ["RESTRIKE_INDEX_DIR"] = str(tmp_path / "kept")
    read()
    assert not (tmp_path / "kept").exists()
    document["info"] = " " * 2**23
    read()
    assert len(list(tmp_path.glob("kept/*.index"))) == 1


@pytest.mark.parametrize("counts", ["55", "0", "hb05", "hb0P", "[5, 5, 590]", "é"])
def test_compressed_runs_that_miss_the_image_are_refused_whatever_memory_held(read, document, monkeypatch, counts):
    whole = coco_mask.decode({"size": [10, 1], "counts": "55"})
    # What pycocotools gives for "55" when the memory after the last run happens to be clean.
    monkeypatch.setattr(coco_mask, "decode", lambda runs: np.pad(whole, ((0, 10), (0, 29))))
    document["annotations"][4]["segmentation"]["counts"] = counts
    with pytest.raises(ValueError, match=r"annotations\[4\] is faulty: its run lengths do not cover"):
        read(masks=True)[3]


@quick
@given(st.lists(st.integers(0, 600), max_size=40))
def test_any_compressed_runs_that_cover_the_image_are_taken(read, document, edges):
    runs = np.diff([0, *sorted(edges), 600]).tolist()
    counts = coco_mask.frPyObjects({"size": [20, 30], "counts": runs}, 20, 30)["counts"]
    document["annotations"][4]["segmentation"]["counts"] = counts.decode()
    assert np.array_equal(read(masks=True)[3]["masks"][0].T.ravel(), np.repeat(np.arange(len(runs)) % 2, runs))


@pytest.mark.parametrize("segmentation", [{"size": [], "counts": []}, {"size": [0, 0], "counts": ""}, {"counts": None}])
def test_empty_run_lengths_give_an_empty_mask_whatever_size_they_state(read, document, segmentation):
    document["annotations"][4]["segmentation"] = segmentation
    assert np.array_equal(read(masks=True)[3]["masks"], np.zeros((1, 20, 30)))


def test_boxes_drawn_without_exif_rotation_are_not_silently_misplaced(read, root, texture):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(texture(20, 30)).save(root / "3.jpg", exif=exif)
    with pytest.raises(RuntimeError, match=r"3\.jpg.*20 x 30 pixels and was annotated as 30 x 20.*exif_rotation=False"):
        batches(read())
    (batch,) = Pipeline(read(), [ops.Decode(exif_rotation=False)], batch_size=4).iterator()
    assert batch["image"].shape == (4, 20, 30, 3)


def test_broken_and_missing_images_are_skipped_with_their_objects(read, root):
    (root / "7.jpg").write_bytes((root / "7.jpg").read_bytes()[:-30])
    (root / "40.jpg").unlink()
    with pytest.warns(UserWarning, match=r"Skipping 2 of 4 images.*7\.jpg, 40\.jpg"):
        reader = read(skip_broken=True)
    assert (column(reader, "image_id"), column(reader, "labels")) == ([3, 12], [[5], [18]])
    assert read(exclude=reader.skipped).fingerprint() == reader.fingerprint()


def training(reader, **options):
    steps = [ops.Decode(), ops.RandomResizedCrop(8), ops.RandomFlip(), ops.Normalize(0.5, 0.25)]
    return Pipeline(reader, steps, **{"batch_size": 1, "shuffle": True, "num_threads": 2, **options})


def rows(batch):
    return [{field: values[row].tolist() for field, values in batch.items()} for row in range(len(batch["index"]))]


@quick
@given(stop=st.integers(0, 3), num_shards=st.integers(1, 3), batch_size=st.integers(1, 3), seed=st.integers(0, 9))
def test_an_epoch_resumes_exactly_under_any_sharding(read, stop, num_shards, batch_size, seed):
    reader = read(masks=True, max_boxes=3)
    with training(reader, seed=seed).iterator("numpy") as iterator:
        for _ in range(stop):
            next(iterator)
        state = iterator.state_dict()
        expected = [row for batch in iterator for row in rows(batch)]
    resumed = []
    for shard_id in range(num_shards):
        pipeline = training(pickle.loads(pickle.dumps(reader)), seed=seed, batch_size=batch_size)
        with pipeline.iterator("numpy", shard_id, num_shards) as iterator:
            iterator.load_state_dict(state)
            resumed += [row for _ in range(iterator.remaining) for row in rows(next(iterator))]
    assert sorted(resumed, key=lambda row: row["index"]) == sorted(expected, key=lambda row: row["index"])


def test_moved_data_resumes_and_changed_annotations_are_refused(read, root, document):
    state = training(read()).iterator().state_dict()
    with pytest.raises(ValueError, match="had 5 annotated objects and now has 3"):
        training(read(drop_crowds=True)).iterator().load_state_dict(state)
    document["annotations"][0]["bbox"][0] += 1
    with pytest.raises(ValueError, match="boxes or their labels are different"):
        training(read()).iterator().load_state_dict(state)
    document["annotations"][0]["bbox"][0] -= 1
    read()
    moved = readers.coco(root.rename(root.with_name("moved")), root.parent / "instances.json")
    assert training(moved).iterator().state_dict() == state


def test_memory_stays_flat_over_epochs(read):
    held = []
    tracemalloc.start()
    try:
        with training(read(masks=True), batch_size=4, num_threads=0).iterator("numpy") as iterator:
            for _ in range(40):
                assert len(list(iterator)) == 1
                held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert held[-1] - held[19] < 30_000  # A sample kept from each of these epochs would be more.


def test_a_reader_pickled_by_0_1_1_still_reads(read, root):
    old, new = pickle.loads(Path(__file__).with_name("coco_reader_0.1.1.pickle").read_bytes()), read(masks=True)
    old._root = root
    assert old.fingerprint() == new.fingerprint()
    np.testing.assert_equal(batches(old), batches(new))


@pytest.mark.parametrize("server", ["/data/upload/1/", "../../label-studio/media/upload/12/", "C:\\media\\upload\\"])
def test_label_studios_paths_on_its_server_lead_to_the_exported_images(read, document, root, server):
    expected = column(read(), "image")
    for image in document["images"]:
        image["file_name"] = server + image["file_name"]
    assert column(read(), "image") == expected
    assert column(readers.coco(root.parent, root.parent / "instances.json"), "image") == expected
