"""A JPEG is decoded only as far down as a crop needs. However it is damaged, every pixel given out is a decoded one."""

import io

import cv2
import numpy as np
import pytest
import simplejpeg
from PIL import Image

from restrike.data import Pipeline, ops, readers
from support import sweeps

HEIGHT, WIDTH, SIDE = 96, 24, 16
TOP, LEFT = (HEIGHT - SIDE) // 2, (WIDTH - SIDE) // 2
DAMAGES = {
    "cut": lambda whole, place: whole[:place],
    "cut and ended": lambda whole, place: whole[:place] + b"\xff\xd9",
    "end marker": lambda whole, place: whole[:place] + b"\xff\xd9" + whole[place:],
    "junk and end marker": lambda whole, place: whole[:place] + b"junk\xff\xd9" + whole[place:],
    "restart marker": lambda whole, place: whole[:place] + b"\xff\xd0" + whole[place + 2 :],
    "bit": lambda whole, place: whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :],
    "gap": lambda whole, place: whole[:place] + whole[place + 9 :],
}


def jpeg(pixels, mode="RGB", **options):
    file = io.BytesIO()
    Image.fromarray(pixels).convert(mode).save(file, "JPEG", quality=30, optimize=True, **options)
    return file.getvalue()


def loaded(encoded, *steps):
    """None if the pipeline refuses the file."""
    pipeline = Pipeline([{"image": encoded}], [ops.Decode(max_pixels=10**5), *steps], batch_size=1, num_threads=0)
    try:
        return next(pipeline.iterator("numpy"))["image"][0]
    except RuntimeError as error:
        assert "BrokenImageError" in str(error) or "too small" in str(error)
        return None


@pytest.fixture
def fill_new_arrays(monkeypatch):
    """Sets what the memory of a new array holds, so that a pixel that nothing wrote shows."""

    def fill(value):
        monkeypatch.setattr(np, "empty", lambda shape, dtype=float: np.full(shape, value, dtype))

    return fill


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("options", [{"subsampling": 0}, {"subsampling": 2}, {"mode": "L"}], ids=str)
def test_damage_at_any_byte_gives_an_error_or_the_pixels_that_opencv_decodes(
    texture, fill_new_arrays, without_extensions, options, damage
):
    whole, accepted = jpeg(texture(HEIGHT, WIDTH), **options), 0
    for place in sweeps.sample(range(2, len(whole)), 60):
        damaged = DAMAGES[damage](whole, place)
        fill_new_arrays(place % 256)
        with without_extensions():
            crop = loaded(damaged, ops.CenterCrop(SIDE))
        assert np.array_equal(loaded(damaged, ops.CenterCrop(SIDE)), crop), place
        if crop is None:
            continue
        accepted += 1
        expected = cv2.imdecode(np.frombuffer(damaged, np.uint8), cv2.IMREAD_COLOR)
        if expected is None:  # What lies below the crop is so damaged that OpenCV gives up.
            expected = cv2.imdecode(np.frombuffer(whole, np.uint8), cv2.IMREAD_COLOR)
        assert np.array_equal(crop, ops.CenterCrop(SIDE)({"image": expected[..., ::-1]}, None)["image"]), place
    assert accepted == 0 if damage == "cut" else accepted > 0


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("subsampling", [0, 2])
def test_a_long_file_has_the_same_outcome_with_and_without_extensions(texture, without_extensions, subsampling, damage):
    """libjpeg has other, less strict code for the part of a file that is over 3 KB from its end."""
    whole = jpeg(texture(300, 200, grain=2), subsampling=subsampling)
    assert len(whole) > 12_000
    for place in sweeps.sample(range(2, len(whole), 13), 20):
        damaged = DAMAGES[damage](whole, place)
        with without_extensions():
            expected = loaded(damaged, ops.CenterCrop(100))
        assert np.array_equal(loaded(damaged, ops.CenterCrop(100)), expected), place


@pytest.mark.parametrize("damage", DAMAGES)
def test_at_a_reduced_scale_the_result_does_not_depend_on_old_memory(texture, fill_new_arrays, damage):
    whole, steps = jpeg(texture(HEIGHT, WIDTH)), (ops.CenterCrop(SIDE), ops.Resize((4, 4)))
    for place in sweeps.sample(range(2, len(whole), 3), 30):
        results = []
        for value in (0, 255):
            fill_new_arrays(value)
            results.append(loaded(DAMAGES[damage](whole, place), *steps))
        assert np.array_equal(*results), place


@pytest.mark.parametrize("options", [{}, {"restart_marker_rows": 1}, {"mode": "CMYK"}, {"progressive": True}], ids=str)
@pytest.mark.parametrize("tail", [None, b"\xff\x02", b"\xff\xc4\x00\x03\x00", b"\xff\xc0\x00\x02"], ids=repr)
def test_missing_rows_are_noticed_whatever_follows_them(texture, tmp_path, options, tail):
    """With no tail of its own, it is a download that was cut off and then started again in append mode."""
    whole = jpeg(texture(HEIGHT, HEIGHT), **options)
    damaged = whole[: len(whole) * 2 // 3] + (whole if tail is None else tail + b"\xff\xd9")
    assert loaded(damaged) is None and loaded(damaged, ops.Resize((12, 12))) is None
    for name, content in {"damaged.jpg": damaged, "whole.jpg": whole}.items():
        (tmp_path / name).write_bytes(content)
    with pytest.warns(UserWarning, match="damaged.jpg"):
        assert len(readers.file(tmp_path, [("damaged.jpg", 0), ("whole.jpg", 0)], skip_broken=True)) == 1


def test_a_whole_image_is_read_whatever_follows_it(texture):
    whole = jpeg(texture(HEIGHT, WIDTH))
    assert np.array_equal(loaded(whole[:-2] + whole), np.array(Image.open(io.BytesIO(whole))))


def test_the_expected_message_is_not_trusted_if_the_last_row_was_not_written(
    texture, fill_new_arrays, without_extensions, monkeypatch
):
    def stops_early(encoded, colorspace, buffer, **options):
        buffer[:2] = 0
        raise ValueError("Corrupt JPEG data: 5 extraneous bytes before marker 0xd9")

    whole = jpeg(texture(HEIGHT, WIDTH))
    fill_new_arrays(77)
    monkeypatch.setattr(simplejpeg, "decode_jpeg", stops_early)
    expected = np.array(Image.open(io.BytesIO(whole)))[TOP : TOP + SIDE, LEFT : LEFT + SIDE]
    with without_extensions():
        assert np.array_equal(loaded(whole, ops.CenterCrop(SIDE)), expected)


def test_libjpeg_still_words_its_message_as_expected(texture, without_extensions, monkeypatch):
    """Otherwise every partly decoded image would be decoded again by OpenCV: correctly, and at half the speed."""
    monkeypatch.delattr(cv2, "imdecode")
    with without_extensions():
        assert loaded(jpeg(texture(HEIGHT, WIDTH)), ops.CenterCrop(SIDE)).shape == (SIDE, SIDE, 3)
