"""Mask files as data sets have them, and the reader that pairs them with images."""

import io
import warnings
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from restrike.data import Pipeline, ops, readers
from support.tars import write_tar

CLASSES = np.uint8([[0, 0, 1], [2, 1, 1]]).repeat(8, 0).repeat(8, 1)
COLOURS = np.uint8([[0, 0, 0], [128, 64, 128], [220, 20, 60]])
BY_COLOUR = {(0, 0, 0): 0, "#804080": 1, "#DC143C": 2}


def encoded(pixels, format="PNG", orientation=None, **options):
    image, file = Image.fromarray(pixels) if isinstance(pixels, np.ndarray) else pixels, io.BytesIO()
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    image.save(file, format, **options)
    return file.getvalue()


def palette():
    image = Image.fromarray(CLASSES)
    image.putpalette(COLOURS.tobytes())
    return image


IMAGE = encoded(COLOURS[CLASSES], "JPEG")


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)


def masks_of(reader, steps):
    return [batch["mask"][0] for batch in Pipeline(reader, steps, batch_size=1, num_threads=0).iterator("numpy")]


def load(mask, image=IMAGE, exif_rotation=True, **options):
    write({"images/a.jpg": image, "masks/a.png": mask})
    return masks_of(readers.segmentation("images", "masks", **options), [ops.Decode(exif_rotation=exif_rotation)])[0]


READABLE = {
    "palette": (encoded(palette()), {}, CLASSES),
    "palette with transparency": (encoded(palette(), transparency=0), {}, CLASSES),
    **{f"palette {name}": (encoded(palette(), name), {}, CLASSES) for name in ("GIF", "TIFF", "BMP")},
    "grey": (encoded(CLASSES), {}, CLASSES),
    "grey as RGBA": (encoded(Image.fromarray(CLASSES).convert("RGBA")), {}, CLASSES),
    "lossless WebP": (encoded(CLASSES, "WEBP", lossless=True), {}, CLASSES),
    "16 bits": (encoded(CLASSES * np.uint16(300)), {}, CLASSES.astype(np.int32) * 300),
    "1 bit": (encoded(CLASSES == 1), {}, np.uint8(CLASSES == 1)),
    "white": (encoded(np.uint8(CLASSES == 1) * 255), {"mapping": {0: 0, 255: 1}}, np.uint8(CLASSES == 1)),
    "JPEG": (encoded(np.uint8(CLASSES == 1) * 255, "JPEG"), {"threshold": 127}, np.uint8(CLASSES == 1)),
    "colours": (encoded(COLOURS[CLASSES]), {"mapping": BY_COLOUR}, CLASSES),
    "a palette's colours": (encoded(palette()), {"mapping": BY_COLOUR}, CLASSES),
    "ids": (encoded(CLASSES + 7), {"mapping": {8: 0, "9": 1}, "others": 255}, CLASSES - np.uint8(1)),
    "negative ignore": (encoded(CLASSES), {"ignore": -1}, CLASSES.astype(np.int32)),
    "half the size": (encoded(CLASSES[::2, ::2]), {"resize": True}, CLASSES),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", READABLE)
def test_a_mask_file_gives_its_classes(name):
    file, options, expected = READABLE[name]
    mask = load(file, **options)
    assert mask.dtype == expected.dtype and np.array_equal(mask, expected)


REFUSED = {
    "#804080, #dc143c.*mapping=": (encoded(COLOURS[CLASSES]), {}),
    "the values 2, which mapping= does not list.*others=": (encoded(CLASSES), {"mapping": {0: 0, 1: 1}}),
    "threshold=127": (encoded(CLASSES, "JPEG"), {}),
    "lossy WebP": (encoded(CLASSES, "WEBP"), {}),
    "resize=True": (encoded(CLASSES[::2, ::2]), {}),
    "belongs to this image": (encoded(CLASSES[:8]), {"resize": True}),
    "alpha channel only": (encoded(np.dstack([0 * CLASSES, CLASSES])), {}),
    "channels of 16 bits": (cv2.imencode(".png", np.dstack([CLASSES.astype(np.uint16)] * 3))[1].tobytes(), {}),
    "2 pages": (encoded(CLASSES, "TIFF", save_all=True, append_images=[palette()]), {}),
    "cannot be decoded: .*truncated": (encoded(CLASSES)[:50], {}),
    "cannot be decoded: it starts with b''": (b"", {}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_mask_that_would_be_misread_is_named(message):
    with pytest.raises(RuntimeError, match=rf"masks/a\.png.*{message}"):
        load(REFUSED[message][0], **REFUSED[message][1])


def test_a_white_object_is_not_silently_ignored():
    with pytest.warns(UserWarning, match=r"mapping=\{0: 0, 255: 1\}"):
        load(encoded(np.uint8(CLASSES == 1) * 255))


def test_exif_turns_a_mask_only_with_its_image():
    turned, upright = encoded(COLOURS[CLASSES], "JPEG", orientation=6), np.rot90(CLASSES, -1)
    assert np.array_equal(load(encoded(upright), turned), upright)
    assert np.array_equal(load(encoded(CLASSES, orientation=6), turned), upright)
    assert np.array_equal(load(encoded(CLASSES, orientation=6), turned, exif_rotation=False), CLASSES)
    with pytest.raises(RuntimeError, match="exif_rotation=False"):
        load(encoded(CLASSES), turned, resize=True)
    with pytest.warns(UserWarning, match="exif_rotation=False"):
        load(encoded(CLASSES), encoded(COLOURS[CLASSES], "JPEG", orientation=3))


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("ending", ["png", "npy"])
def test_a_mask_in_a_tar_shard_is_declared_before_or_after_decoding(order, ending):
    np.save("mask.npy", CLASSES)
    mask = encoded(palette()) if ending == "png" else Path("mask.npy").read_bytes()
    shard = write_tar("0.tar", {"a.jpg": IMAGE, f"a.seg.{ending}": mask})
    steps = [ops.Decode(), ops.DeclareMask(mapping={0: 1, 1: 2, 2: 3})][::order]
    reader = readers.tar(shard, {"image": "jpg", "mask": f"seg.{ending}"})
    assert np.array_equal(masks_of(reader, [*steps, ops.RandomFlip(1)]), [CLASSES[:, ::-1] + 1])


def classes_in(reader):
    return [int(mask.max()) for mask in masks_of(reader, [ops.Decode()])]


def plain(value):
    return encoded(np.full_like(CLASSES, value))


def test_names_as_in_cityscapes_are_paired_by_their_suffixes():
    for value, city in enumerate(["aachen", "bonn"]):
        write({f"left/{city}/1_leftImg8bit.png": IMAGE, f"fine/{city}/1_gtFine_labelIds.png": plain(value)})
        write({f"fine/{city}/1_gtFine_color.png": IMAGE, f"fine/{city}/._1_gtFine_labelIds.png": b""})
    with pytest.raises(FileNotFoundError, match=r"2 of the 2 .* like aachen/1_gtFine_color\.png.*mask_suffix="):
        readers.segmentation("left", "fine")
    with pytest.raises(FileNotFoundError, match="none with mask_suffix='_labels'"):
        readers.segmentation("left", "fine", mask_suffix="_labels")
    reader = readers.segmentation("left", "fine", image_suffix="_leftImg8bit", mask_suffix="_gtFine_labelIds.png")
    assert classes_in(reader) == [0, 1]


@pytest.mark.parametrize("suffix", ["_mask.png", ".png"])
def test_one_folder_may_hold_both(suffix):
    write({"all/a.jpg": IMAGE, f"all/a{suffix}": plain(4)})
    assert classes_in(readers.segmentation("all", "all", mask_suffix=suffix)) == [4]
    with pytest.raises(ValueError, match="mask_suffix="):
        readers.segmentation("all", "all")


def test_a_split_as_in_voc_is_chosen_by_a_list():
    write({f"images/{name}.JPG": IMAGE for name in "abc"} | {"masks/a.png": plain(1), "masks/c.png": plain(3)})
    Path("train.txt").write_text("c\r\n\r\na.JPG \r\n", "utf-8-sig")
    assert classes_in(readers.segmentation("images", "masks", "train.txt")) == [3, 1]
    with pytest.raises(FileNotFoundError, match=r"1 of the 3 images .*b\.JPG.*skip_unpaired"):
        readers.segmentation("images", "masks")
    with pytest.raises(FileNotFoundError, match=r"have no image .*'d'"):
        readers.segmentation("images", "masks", ["a", "d"])
    write({"masks/a.png": b"broken"})
    with warnings.catch_warnings(record=True):
        reader = readers.segmentation("images", "masks", skip_unpaired=True, skip_broken=True)
    assert (classes_in(reader), sorted(reader.skipped)) == ([3], ["a.JPG", "b.JPG"])
    moved = readers.segmentation("images", Path("masks").rename("moved"), exclude=reader.skipped)
    assert moved.fingerprint() == reader.fingerprint() != readers.segmentation("images", "moved", ["a"]).fingerprint()
    write({"moved/c.tif": plain(3)})
    with pytest.raises(ValueError, match=r"c\.png, c\.tif have one name"):
        readers.segmentation("images", "moved", ["c"])


def test_workers_give_the_same_masks_after_a_resume():
    for number in range(6):
        write({f"images/{number}.jpg": IMAGE, f"masks/{number}.png": encoded(CLASSES + number)})
    reader = readers.segmentation("images", "masks", mapping={value: 9 - value for value in range(8)})
    pipeline = Pipeline(reader, [ops.Decode(), ops.RandomResizedCrop(8), ops.RandomFlip()], batch_size=2, shuffle=True)
    with pipeline.iterator("numpy") as here, pipeline.replace(num_workers=2).iterator("numpy") as there:
        next(here)
        there.load_state_dict(here.state_dict())
        np.testing.assert_equal(list(there), list(here))
        assert len(there.worker_pids) == 2
