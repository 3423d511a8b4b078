import importlib
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
sys.path.append(str(HERE))  # for `ipu_runs`


def _poptorch_modules():
    return [name for name in sys.modules if name.partition(".")[0] == "poptorch"]


@pytest.fixture
def poptorch(monkeypatch):
    """A fresh test double, in place of poptorch whether that is installed or not."""
    for name in _poptorch_modules():
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.syspath_prepend(HERE / "double")
    yield importlib.import_module("poptorch")
    for name in _poptorch_modules():
        del sys.modules[name]


@pytest.fixture(params=["host", "poptorch"])
def executor(request):
    if request.param == "poptorch":
        request.getfixturevalue("poptorch")
    return request.param
