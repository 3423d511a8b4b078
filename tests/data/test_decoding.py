"""The short cuts of decoding inside a pipeline: fewer rows, a smaller scale and the cache."""

import io
import os
import pickle
import struct
import tracemalloc
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from restrike.data import Pipeline, ops, readers

quick = settings(derandomize=True, deadline=None, max_examples=60, database=None)
jpeg_options = st.fixed_dictionaries(
    {"subsampling": st.integers(0, 2), "progressive": st.booleans(), "restart_marker_rows": st.sampled_from([0, 0, 1])}
)


def encode(pixels, kind="JPEG", mode="RGB", orientation=None, **options):
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    file = io.BytesIO()
    Image.fromarray(pixels).convert(mode).save(file, kind, **options)
    return file.getvalue()


def pillow(file):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(file) if isinstance(file, bytes) else file)).convert("RGB")


def through(steps, encoded, seed=0):
    pipeline = Pipeline([{"image": encoded}], steps, batch_size=1, num_threads=0, seed=seed)
    return next(pipeline.iterator("numpy"))["image"][0]


def errors(actual, expected):
    assert actual.shape == np.shape(expected)
    return np.abs(actual - np.asarray(expected, float))


def unfused(sample, rng):
    return sample


def epochs(reader, decode, count=3):
    steps = [decode, ops.RandomResizedCrop(16), ops.RandomFlip(), ops.Normalize(0.5, 0.25)]
    with Pipeline(reader, steps, batch_size=5, shuffle=True, num_threads=2).iterator("numpy") as iterator:
        return np.concatenate([batch["image"] for _ in range(count) for batch in iterator])


@quick
@given(st.integers(9, 150), st.integers(9, 60), jpeg_options, st.sampled_from(["RGB", "L", "CMYK"]), st.integers(0, 99))
def test_a_crop_has_the_pixels_of_the_whole_image(texture, height, width, options, mode, seed):
    encoded = encode(texture(height, width, grain=2), mode=mode, **options)
    crop = ops.RandomCrop((7, 9))
    expected = through([ops.Decode(), unfused, crop], encoded, seed)
    assert np.array_equal(through([ops.Decode(), crop], encoded, seed), expected)


@quick
@given(
    st.integers(30, 300), st.integers(30, 300), jpeg_options, st.integers(1, 8), st.integers(2, 24), st.integers(0, 99)
)
def test_the_cache_changes_no_pixel_at_any_scale(texture, height, width, options, orientation, side, seed):
    encoded = encode(texture(height, width, grain=3), orientation=orientation if seed % 2 else 1, **options)
    crop, cached = ops.RandomResizedCrop(side), ops.Decode(cache_bytes=2**20)
    expected = through([ops.Decode(), crop], encoded, seed)
    for _ in ("cold", "warm"):
        assert np.array_equal(through([cached, crop], encoded, seed), expected)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("side", [100, 50, 25])
@pytest.mark.parametrize("stray_bytes", [0, 3])
def test_a_reduced_scale_keeps_the_crop_in_place(texture, orientation, side, stray_bytes):
    encoded = encode(texture(233, 281, grain=900 // side), orientation=orientation, quality=95, subsampling=0)
    encoded = encoded[:20] + bytes(stray_bytes) + encoded[20:]
    image = pillow(encoded)
    left, top = (image.width - 211) // 2, (image.height - 211) // 2
    expected = image.crop((left, top, left + 211, top + 211)).resize((side, side), Image.Resampling.BILINEAR)
    actual = through([ops.Decode(), ops.CenterCrop(211), ops.Resize((side, side))], encoded)
    assert errors(actual, expected).mean() < 2


def test_a_large_jpeg_is_never_held_at_full_scale(texture):
    encoded = encode(texture(1600, 1600, grain=100))
    steps = [ops.Decode(), ops.Resize((100, 100))]
    tracemalloc.start()
    try:
        through(steps, encoded)
        assert tracemalloc.get_traced_memory()[1] < 1600 * 1600 * 3 / 8
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("steps", [[ops.CenterCrop(8)], [ops.Resize((8, 8))], [ops.CenterCrop(8), unfused]])
def test_a_cut_file_is_blamed_on_decode_however_little_is_wanted(texture, steps):
    with pytest.raises(RuntimeError, match=r"ops\[0\] \(Decode\) failed.*cut short.*skip_broken=True"):
        through([ops.Decode(), *steps], encode(texture(200, 64))[:-100])


@quick
@given(
    st.sampled_from(["JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM"]), st.integers(0, 700), st.binary(max_size=3)
)
def test_a_damaged_file_gives_steady_pixels_or_a_clear_error(texture, kind, place, junk):
    whole = encode(texture(40, 24), kind)
    damaged = whole[:place] + (junk + whole[place + len(junk) :] if junk else b"")
    steps = [ops.Decode(max_pixels=10**6), ops.RandomResizedCrop(8)]
    try:
        first = through(steps, damaged)
    except RuntimeError as error:
        assert "BrokenImageError" in str(error)
    else:
        assert np.array_equal(first, through(steps, damaged))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "PPM")),
        pytest.param("GIF", {}, marks=pytest.mark.skipif(not cv2.haveImageWriter(".gif"), reason="OpenCV lacks GIF")),
        ("JPEG", {"progressive": True}),
        ("WEBP", {"lossless": True}),
        ("WEBP", {"orientation": 1}),
        ("TIFF", {"big_tiff": True}),
    ],
)
def test_the_pixel_limit_is_exact_in_every_format(texture, kind, options):
    encoded = encode(texture(30, 50), kind, **options)
    assert errors(through([ops.Decode(max_pixels=1500)], encoded), pillow(encoded)).max() <= 1
    with pytest.raises(RuntimeError, match=r"50 x 30 pixels, more than the limit of 1,499.*max_pixels"):
        through([ops.Decode(max_pixels=1499)], encoded)


def test_a_harmless_fault_and_an_appended_video_do_not_pass_for_a_cut_file(texture):
    whole = encode(texture(64, 64))
    odd = whole[:20] + bytes(3) + whole[20:]
    assert errors(through([ops.Decode()], odd + b"video\xff\xda"), pillow(whole)).max() <= 1
    with pytest.raises(RuntimeError, match="cut short"):
        through([ops.Decode()], odd[:-100])


@pytest.mark.parametrize("channels", [5, 13])
def test_many_channels_shrink_as_each_does_alone(channels):
    pixels = np.random.default_rng(0).integers(0, 256, (61, 83, channels), np.uint8)
    shrink = [ops.Resize((7, 9))]
    expected = np.dstack([through(shrink, pixels[..., channel]) for channel in range(channels)])
    assert errors(through(shrink, pixels), expected).max() <= 1


def test_files_that_other_header_readers_refuse_are_decoded(texture):
    pixels = texture(8, 12)
    png, text = encode(pixels, "PNG"), b"zTXtnote\0\0" + zlib.compress(bytes(2**21))
    long_text = png[:33] + struct.pack(">I", len(text) - 4) + text + struct.pack(">I", zlib.crc32(text)) + png[33:]
    os2_header = b"BM" + struct.pack("<4I4H", 26 + pixels.size, 0, 26, 12, 12, 8, 1, 24)
    for encoded in (long_text, os2_header + pixels[::-1, :, ::-1].tobytes()):
        assert np.array_equal(through([ops.Decode()], encoded), pixels)


def test_a_huge_image_is_refused_from_its_header_alone(texture):
    header = encode(texture(8, 8), "PNG")[:16] + struct.pack(">II", 30_000, 20_000)
    with pytest.raises(RuntimeError, match="30000 x 20000 pixels, more than the limit of 134,217,728"):
        through([ops.Decode()], header)


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_exif_rotation_can_be_turned_off(texture, kind):
    encoded = encode(texture(30, 50), kind, orientation=6)
    assert errors(through([ops.Decode()], encoded), pillow(encoded)).max() <= 1
    assert errors(through([ops.Decode(exif_rotation=False)], encoded), Image.open(io.BytesIO(encoded))).max() <= 1


@pytest.mark.parametrize("extension", [".png", ".tiff"])
def test_sixteen_bit_colour_is_scaled(texture, extension):
    pixels = texture(12, 20)
    encoded = cv2.imencode(extension, pixels[..., ::-1].astype(np.uint16) * 257)[1].tobytes()
    assert np.array_equal(through([ops.Decode()], encoded), pixels)


@pytest.mark.parametrize("cache_bytes", [1, 60_000, 2**24])
def test_a_cache_of_any_size_changes_no_batch(photos, cache_bytes):
    reader = readers.file(photos)
    assert np.array_equal(epochs(reader, ops.Decode(cache_bytes=cache_bytes)), epochs(reader, ops.Decode()))


def test_cached_images_are_not_read_again_and_cannot_be_edited(photos):
    def blacken(sample, rng):
        total = int(sample["image"].sum())
        sample["image"][:] = 0
        return {"total": total}

    reader, decode = readers.file(photos), ops.Decode(cache_bytes=2**24)
    with Pipeline(reader, [decode, blacken], batch_size=12, num_threads=0).iterator("numpy") as iterator:
        (first,) = iterator
        photos.rename(photos.with_name("gone"))
        (second,) = iterator
    assert first["total"].all()
    assert np.array_equal(first["total"], second["total"])
    assert len(pickle.dumps(decode)) < 1000


def cache_files():
    """The bytes of memory that each of this process's shared caches takes, by its inode."""
    links = [link for link in Path("/proc/self/fd").iterdir() if "restrike-cache" in os.path.realpath(link)]
    return {link.stat().st_ino: link.stat().st_blocks * 512 for link in links}


@pytest.mark.parametrize("shared", [True, False])
def test_the_cache_keeps_to_its_bound(photos, monkeypatch, shared):
    if not shared:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    reader = readers.file(photos)
    epochs(reader, ops.Decode())
    others = cache_files()

    def in_use():
        files = sum(size for inode, size in cache_files().items() if inode not in others)
        return files if shared else tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        decode = ops.Decode(cache_bytes=98_304)
        epochs(reader, decode)
        with_cache = in_use()
        del decode
        assert 50_000 < with_cache - in_use() <= 98_304
    finally:
        tracemalloc.stop()


def test_a_cache_tells_apart_the_bytes_that_one_index_gives(texture):
    decode = ops.Decode(cache_bytes=2**20)
    for seed in range(2):
        assert np.array_equal(through([decode], encode(texture(9, 9, seed=seed), "PNG")), texture(9, 9, seed=seed))


def test_real_odd_images_agree_with_pillow(shared_data):
    reader = readers.file(shared_data / "odd-images")
    assert len(reader) == 14
    for index in range(len(reader)):
        encoded = reader[index]["image"]
        assert errors(through([ops.Decode()], encoded), pillow(encoded)).max() <= 1, reader.sample_name(index)


def test_real_photos_agree_with_pillow(shared_data):
    reader = readers.file(shared_data / "photos")
    means = []
    for index in range(0, len(reader), 4):
        encoded = reader[index]["image"]
        image = pillow(encoded)
        assert errors(through([ops.Decode()], encoded), image).max() <= 1
        expected = image.resize((224, 224), Image.Resampling.BILINEAR)
        means.append(errors(through([ops.Decode(), ops.Resize((224, 224))], encoded), expected).mean())
    assert np.mean(means) < 1
    assert np.max(means) < 3


def lossless_jpeg(pixels):
    """As ITU T.81 annex H has it, with the left neighbour as predictor and a code of 4 bits for each size."""

    def segment(marker, body):
        return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body

    values = pixels.astype(int)
    differences = np.diff(values, axis=1, prepend=0)
    differences[:, 0] = np.diff(values[:, 0], axis=0, prepend=128)
    bits = ""
    for difference in differences.ravel().tolist():
        size = abs(difference).bit_length()
        bits += f"{size:04b}" + f"{(difference - (difference < 0)) % 512:09b}"[9 - size :]
    bits += "1" * (-len(bits) % 8)
    return b"".join(
        [
            b"\xff\xd8",
            segment(0xC3, struct.pack(">BHHB", 8, *pixels.shape) + b"R\x11\0G\x11\0B\x11\0"),
            segment(0xC4, bytes([0, 0, 0, 0, 9, *[0] * 12, *range(9)])),
            segment(0xDA, b"\3R\0G\0B\0\1\0\0"),
            int(bits, 2).to_bytes(len(bits) // 8, "big").replace(b"\xff", b"\xff\0"),
            b"\xff\xd9",
        ]
    )


@pytest.mark.parametrize("cache_bytes", [0, 10**6])
def test_a_lossless_jpeg_is_not_decoded_at_a_reduced_scale(texture, tmp_path, cache_bytes):
    """libjpeg ignores the scale for these, and would write past the end of the smaller array."""
    pixels, resize = texture(64, 72), ops.Resize((16, 16))
    (tmp_path / "a.jpg").write_bytes(encoded := lossless_jpeg(pixels))
    decode = ops.Decode(cache_bytes=cache_bytes)
    for _ in range(2):
        assert np.array_equal(through([decode, resize], encoded), resize({"image": pixels}, None)["image"])
    assert np.array_equal(through([decode], encoded), pixels)
    assert len(readers.file(tmp_path, [("a.jpg", 0)], skip_broken=True)) == 1
