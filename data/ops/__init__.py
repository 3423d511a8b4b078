"""Ops: callables `op(sample, rng) -> sample` that a pipeline applies in turn. These ones work on `sample["image"]`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from restrike.data.ops.decode import Decode
    from restrike.data.ops.normalize import Normalize
    from restrike.data.ops.resize import Resize

__all__ = ["Decode", "Normalize", "Resize"]

_MODULES = {"Decode": "decode", "Normalize": "normalize", "Resize": "resize"}


def __getattr__(name: str) -> Any:
    # OpenCV is slow to import, and a pipeline without images never needs it.
    if name not in _MODULES:
        raise AttributeError(f"restrike.data.ops has no op {name!r}. It has {', '.join(__all__)}.")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
