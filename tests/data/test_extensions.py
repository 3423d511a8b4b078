"""The optional C extensions are used where they can be built, and change no result."""

import io
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import cv2
import numpy as np
import pytest
import simplejpeg
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from restrike.data import Pipeline, extensions_in_use, ops, readers
from support import sweeps

quick = settings(derandomize=True, deadline=None, max_examples=sweeps.examples(600), database=None)
needs_window = pytest.mark.skipif(not extensions_in_use()["jpeg_window"], reason="needs a compiler and libjpeg-turbo")
SAMPLINGS = ["411", "420", "422", "440", "444"]
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def jpeg(pixels, sampling, quality=90):
    factor = getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{sampling}")
    options = [cv2.IMWRITE_JPEG_QUALITY, quality, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, factor]
    return cv2.imencode(".jpg", pixels, options)[1].tobytes()


def images(reader, *steps):
    return next(Pipeline(reader, steps, batch_size=len(reader), num_threads=0).iterator("numpy"))["image"]


def in_use_after(code):
    script = f"{code}\nfrom restrike.data import extensions_in_use\nprint(*extensions_in_use().values())"
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()


@pytest.mark.parametrize("name", ["jpeg_window", "planes"])
def test_an_extension_is_in_use_if_this_machine_can_build_it(name):
    """A failed build does not fail the installation, so nothing else would show it."""
    compiler = shlex.split(sysconfig.get_config_var("CC") or "cc")
    source = Path(__file__).parents[2] / "data" / "images" / f"{name}.c"
    preprocess = [*compiler, "-E", f"-I{sysconfig.get_path('include')}", source]
    if not shutil.which(compiler[0]) or subprocess.run(preprocess, capture_output=True).returncode:
        pytest.skip("needs a compiler, and the headers of Python and libjpeg-turbo")
    assert extensions_in_use()[name]


def test_the_environment_turns_them_off(monkeypatch):
    monkeypatch.setenv("RESTRIKE_NO_EXTENSIONS", "1")
    assert in_use_after("") == ["False", "False"]


@needs_window
def test_a_libjpeg_that_disagrees_with_simplejpeg_is_not_used():
    inexact = "import functools, simplejpeg as s; s.decode_jpeg = functools.partial(s.decode_jpeg, fastdct=True)"
    assert in_use_after(inexact) == ["False", "True"]


@needs_window
@pytest.mark.parametrize("channels, sampling", [(3, "444"), (3, "422"), (3, "420"), (1, "444")])
@pytest.mark.parametrize("trailer", [b"", b"\xff\xd8 a video"])
def test_usual_files_need_no_other_decoder(channels, sampling, trailer, monkeypatch):
    reader = [{"image": jpeg(noise(70, 90, channels), sampling) + trailer}] * 20
    monkeypatch.delattr(simplejpeg, "decode_jpeg")
    monkeypatch.delattr(cv2, "imdecode")
    assert images(reader, ops.Decode(), ops.RandomCrop(30)).shape == (20, 30, 30, 3)
    assert images(reader, ops.Decode()).shape == (20, 70, 90, 3)


@quick
@given(st.data(), st.integers(1, 80), st.integers(1, 80), st.sampled_from(SAMPLINGS), st.sampled_from([3, 3, 1]))
def test_any_crop_has_the_pixels_that_pillow_decodes(without_extensions, data, height, width, sampling, channels):
    file = jpeg(noise(height, width, channels), sampling, data.draw(st.integers(1, 100)))
    crop = ops.RandomCrop((data.draw(st.integers(1, height)), data.draw(st.integers(1, width))))
    expected = images([{"image": np.array(Image.open(io.BytesIO(file)).convert("RGB"))}] * 16, crop)
    assert np.array_equal(images([{"image": file}] * 16, ops.Decode(), crop), expected)
    with without_extensions():
        assert np.array_equal(images([{"image": file}] * 16, ops.Decode(), crop), expected)


@pytest.mark.parametrize("folder", ["photos", "odd-images"])
def test_real_files_give_the_same_batches_without_them(shared_data, without_extensions, folder):
    steps = ops.Decode(), ops.RandomResizedCrop(160), ops.RandomFlip(), ops.Normalize(MEAN, STD)
    with without_extensions():
        expected = images(readers.file(shared_data / folder), *steps)
    assert images(readers.file(shared_data / folder), *steps).tobytes() == expected.tobytes()


@pytest.mark.parametrize("side", [1, 17, 120])
@pytest.mark.parametrize("mean, std", [(MEAN, STD), (0.5, 0.3), (MEAN, 0.3)])
def test_normalised_values_are_those_of_numpy(without_extensions, side, mean, std):
    pixels, steps = noise(3, side + 2, side + 2, 3), (ops.CenterCrop(side), ops.Normalize(mean, std))
    expected = (pixels[:, 1:-1, 1:-1] - np.float32(mean) * np.float32(255)) / (np.float32(std) * np.float32(255))
    assert images(readers.arrays(image=pixels), *steps).tobytes() == expected.transpose(0, 3, 1, 2).tobytes()
    with without_extensions():
        assert images(readers.arrays(image=pixels), *steps).tobytes() == expected.transpose(0, 3, 1, 2).tobytes()
