import logging
import os

import pytest

from support import sweeps
from support.startup import sitecustomize  # which acts on this process too

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run side by side
# Tests reach loopback only, so the libraries' telemetry, update checks and cloud probes are off.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    LIGHTLY_DID_VERSION_CHECK="True",
    LITDATA_DISABLE_VERSION_CHECK="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    NO_ALBUMENTATIONS_UPDATE="1",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
)
os.environ["PYTHONPATH"] = os.path.dirname(sitecustomize.__file__)


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the slow tests too, and every case of each sweep")


def pytest_configure(config):
    os.environ[sweeps.ALL] = str(int(config.getoption("--all")))


def pytest_collection_modifyitems(config, items):
    """Leave out the slow tests, unless --all or -m says what to run."""
    if not config.getoption("--all") and not config.getoption("-m"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(autouse=True, scope="session")
def indices_outside_the_home_folder(tmp_path_factory):
    os.environ["RESTRIKE_INDEX_DIR"] = str(tmp_path_factory.mktemp("indices"))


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
