import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from restrike.data import Pipeline, ops, readers

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def picture(mode="RGB", height=40, width=56):
    """Smooth, and different in every corner and channel."""
    y, x = np.meshgrid(np.linspace(0, 1, height), np.linspace(0, 1, width), indexing="ij")
    channels = (np.dstack([x, y, (1 - x) * y, 0.2 + x * y / 2]) * 255).astype(np.uint8)
    if mode in ("RGBA", "CMYK"):
        return Image.frombytes(mode, (width, height), channels.tobytes())
    return Image.fromarray(channels[..., :3]).convert(mode)


def encode(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def apply(op, image):
    return op({"image": image}, np.random.default_rng(0))["image"]


def distance(actual, expected):
    expected = np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    return np.abs(actual.astype(float) - expected).max()


def distance_from_pillow(encoded):
    return distance(
        apply(ops.Decode(), encoded), ImageOps.exif_transpose(Image.open(io.BytesIO(encoded))).convert("RGB")
    )


JPEG = encode(picture(), "JPEG", quality=95)
MODES = {"JPEG": "RGB L CMYK", "PNG": "RGB 1 L LA P RGBA", "WEBP": "RGB RGBA", "BMP": "RGB P", "TIFF": "RGB L CMYK"}


@pytest.mark.parametrize(("kind", "mode"), [(kind, mode) for kind, modes in MODES.items() for mode in modes.split()])
def test_decoding_agrees_with_pillow(kind, mode):
    assert distance_from_pillow(encode(picture(mode), kind)) <= (2 if mode == "CMYK" else 1)


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("endian", "<>")
def test_exif_orientation_is_applied(orientation, endian):
    exif = Image.Exif()
    exif.endian = endian
    exif.update({0x010F: "maker", 0x0112: orientation})
    assert distance_from_pillow(encode(picture(), "JPEG", exif=exif)) <= 1


def test_damaged_exif_is_passed_over():
    encoded = encode(picture(), "JPEG", quality=95, exif=b"Exif\0\0II*\0\xff\xff\0\0")
    assert distance(apply(ops.Decode(), encoded), apply(ops.Decode(), JPEG)) == 0


@pytest.mark.parametrize(
    "encoded",
    [
        pytest.param(encode(picture(), "JPEG", progressive=True), id="progressive"),
        pytest.param(JPEG + b"trailer", id="trailer"),
        pytest.param(JPEG[:-2] + bytes(20) + JPEG[-2:], id="stray bytes at the end"),
        pytest.param(JPEG[:20] + bytes(3) + JPEG[20:], id="stray bytes in the header"),
    ],
)
def test_odd_but_whole_jpegs_decode(encoded):
    assert distance_from_pillow(encoded) <= 1


def test_sixteen_bits_are_scaled_not_clipped():
    grey = np.linspace(0, 65535, 48).astype(np.uint16).reshape(6, 8)
    expected = np.dstack([grey >> 8] * 3).astype(np.uint8)
    assert distance(apply(ops.Decode(), encode(Image.fromarray(grey), "PNG")), expected) == 0


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(b"", id="empty"),
        pytest.param(b"<html>Not found</html>", id="text"),
        pytest.param(JPEG[:-200], id="cut jpeg"),
        pytest.param(JPEG[:-200] + JPEG[-2:], id="jpeg with a hole"),
        pytest.param(JPEG[:20] + bytes(3) + JPEG[20:-200], id="cut jpeg with stray bytes"),
        pytest.param(encode(picture(), "PNG")[:200], id="cut png"),
    ],
)
def test_a_broken_image_is_named(tmp_path, content):
    (tmp_path / "cat").mkdir()
    (tmp_path / "cat/broken.jpg").write_bytes(content)
    with pytest.raises(RuntimeError, match=r"\(Decode\) failed on sample 0 \(.*broken\.jpg\).*cannot be decoded"):
        next(Pipeline(readers.file(tmp_path), [ops.Decode()], batch_size=1).iterator())


@pytest.mark.parametrize("size", [(40, 56), (20, 28), (17, 31), (64, 80), (16, 80), (64, 20)])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_resizing_agrees_with_pillow(size, mode):
    expected = picture(mode).resize(size[::-1], Image.Resampling.BILINEAR)
    assert distance(apply(ops.Resize(size), np.array(picture(mode))), expected) <= 3


@pytest.mark.parametrize("size", [(10, 10), (200, 10)])
def test_shrinking_does_not_alias_even_if_the_other_side_grows(size):
    stripes = np.tile(np.uint8([0, 255]), (90, 45))[..., None]
    resized = apply(ops.Resize(size), stripes)
    assert resized.shape == (*size, 1)
    assert np.abs(resized - 127.5).max() < 16


@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257), 1 / 255])
def test_normalizing_follows_torchvisions_formula(scale):
    pixels = np.array(picture())
    tensor = torch.from_numpy(pixels).permute(2, 0, 1) / 255
    expected = (tensor - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]
    image = pixels.astype(np.asarray(scale).dtype) * scale
    assert distance(apply(ops.Normalize(MEAN, STD), image), expected) < 1e-5


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        (ops.Resize, [224], r"size=224 .*\(height, width\)"),
        (ops.Resize, [(0, 4)], "height=0"),
        (ops.Resize, [(4, 0.5)], "width=0.5"),
        (ops.Normalize, [(124, 116, 104), (58, 57, 57)], "Divide mean and std by 255"),
        (ops.Normalize, [0.5, 0], "std=0"),
        (ops.Normalize, [float("nan"), 1], "mean=nan"),
        (ops.Normalize, ["imagenet", 1], "mean='imagenet'"),
        (ops.Normalize, [MEAN, (1, 1)], "mean has 3 values and std has 2"),
    ],
)
def test_bad_settings_are_refused(make, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(*arguments)


@pytest.mark.parametrize(
    ("op", "sample", "message"),
    [
        (ops.Decode(), {"x": JPEG}, r"no field 'image', only \['x'\]"),
        (ops.Decode(), {"image": "cat.jpg"}, "is a str"),
        (ops.Decode(), {"image": np.zeros((8, 8, 3), np.uint8)}, "already an array"),
        (ops.Resize((4, 4)), {"image": JPEG}, r"Put ops.Decode\(\) before"),
        (ops.Resize((4, 4)), {"image": np.zeros((3, 8, 8))}, "Put the channels last"),
        (ops.Resize((4, 4)), {"image": np.zeros((8, 8), np.int64)}, "is int64"),
        (ops.Normalize(MEAN, STD), {"image": np.zeros((8, 8))}, "for 3 channels, and 'image' has 1"),
        (ops.Normalize(0, 1), {"image": np.zeros((8, 8), np.int64)}, "scale is unknown"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_image_that_is_not_ready_gets_advice(op, sample, message):
    with pytest.raises((TypeError, ValueError), match=message):
        op(sample, np.random.default_rng(0))


def test_a_folder_of_misnamed_images_becomes_a_networks_input(tmp_path):
    images = {"cat/png.jpg": ("PNG", picture()), "dog/jpeg.png": ("JPEG", picture("L", 64, 48))}
    for name, (kind, image) in images.items():
        (tmp_path / name).parent.mkdir()
        image.save(tmp_path / name, kind)
    steps = [ops.Decode(), ops.Resize((20, 24)), ops.Normalize(0, 1)]
    (batch,) = Pipeline(readers.file(tmp_path), steps, batch_size=2).iterator()
    assert batch["label"].tolist() == [0, 1]
    for row, name in zip(batch["image"].numpy(), images, strict=True):
        expected = Image.open(tmp_path / name).convert("RGB").resize((24, 20), Image.Resampling.BILINEAR)
        assert distance(row * 255, np.float32(expected).transpose(2, 0, 1)) < 3.01
    with pytest.raises(ValueError, match=r"field 'image'.*png\.jpg.*jpeg\.png.*ops\.Resize"):
        next(Pipeline(readers.file(tmp_path), steps[:1], batch_size=2).iterator())
