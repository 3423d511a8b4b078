import sys
from pathlib import Path

import pytest

from support.ipu import poptorch_double

sys.path.append(str(Path(__file__).parent))  # for `ipu_runs`


@pytest.fixture
def poptorch():
    with poptorch_double() as double:
        yield double


@pytest.fixture(params=["host", "poptorch"])
def executor(request):
    if request.param == "poptorch":
        request.getfixturevalue("poptorch")
    return request.param
