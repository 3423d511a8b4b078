import contextlib
from pathlib import Path

import cv2
import numpy as np
import pytest

from restrike.data.images import extensions

SHARED_DATA = Path(__file__).resolve().parents[3] / "shared" / "data"


@pytest.fixture
def shared_data():
    """Real files, which are kept beside the repository and not in it."""
    if not SHARED_DATA.is_dir():
        pytest.skip("needs the real data sets in ../shared/data")
    return SHARED_DATA


@pytest.fixture(scope="session")
def texture():
    """Makes RGB pixels with features about `grain` pixels wide, so that a shift or a flip shows."""

    def make(height, width, grain=8, seed=0):
        coarse = np.random.default_rng(seed).integers(0, 256, (height // grain + 2, width // grain + 2, 3), np.uint8)
        return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)

    return make


@pytest.fixture(scope="session")
def without_extensions():
    """A context in which this process runs as if the C extensions were not built."""

    @contextlib.contextmanager
    def context():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(extensions, "_load", lambda name: None)
            patch.setattr(extensions, "_window_decoder", lambda: None)
            yield

    return context


@pytest.fixture
def photos(tmp_path, texture):
    """Twelve JPEGs and PNGs of several sizes, in three class folders."""
    for number in range(12):
        path = tmp_path / "photos" / "abc"[number % 3] / f"{number:02}.{'jpg' if number % 4 else 'png'}"
        path.parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(path), texture(40 + 17 * number, 210 - 9 * number, seed=number))
    return tmp_path / "photos"
