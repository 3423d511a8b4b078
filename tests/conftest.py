import logging
import os

import pytest

from support.startup import sitecustomize  # which acts on this process too

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run side by side
os.environ["PYTHONPATH"] = os.path.dirname(sitecustomize.__file__)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Trainers write to the working directory, and Lightning keeps seeds and ranks in the environment."""
    monkeypatch.chdir(tmp_path)
    environment = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture(autouse=True)
def quiet_lightning(caplog):
    caplog.set_level(logging.WARNING, logger="pytorch_lightning")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")
