import contextlib
import importlib
import sys
from pathlib import Path

import pytest

DOUBLE = Path(__file__).parents[1] / "plugins" / "ipu" / "double"


def _poptorch_modules():
    return [name for name in sys.modules if name.partition(".")[0] == "poptorch"]


@contextlib.contextmanager
def poptorch_double():
    """A fresh test double, in place of poptorch whether that is installed or not."""
    with pytest.MonkeyPatch.context() as patch:
        for name in _poptorch_modules():
            patch.delitem(sys.modules, name)
        patch.syspath_prepend(DOUBLE)
        try:
            yield importlib.import_module("poptorch")
        finally:
            for name in _poptorch_modules():
                del sys.modules[name]
