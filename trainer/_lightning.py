"""The one door to Lightning: picks its namespace, and names everything private that Restrike takes from it."""

import importlib
import os
import sys
from typing import TYPE_CHECKING

NAMESPACES = ("pytorch_lightning", "lightning.pytorch")


def _choose_namespace() -> str:
    chosen = os.environ.get("RESTRIKE_LIGHTNING")
    if not chosen:
        unified = "lightning.pytorch" in sys.modules and "pytorch_lightning" not in sys.modules
        return "lightning.pytorch" if unified else "pytorch_lightning"
    if chosen not in NAMESPACES:
        raise ValueError(f"RESTRIKE_LIGHTNING={chosen!r} is not a Lightning namespace. Set it to one of {NAMESPACES}.")
    return chosen


NAMESPACE = _choose_namespace()

if TYPE_CHECKING:
    import pytorch_lightning as pl
else:
    pl = importlib.import_module(NAMESPACE)
