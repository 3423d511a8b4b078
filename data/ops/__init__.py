"""Ops: callables `op(sample, rng) -> sample` that a pipeline applies in turn. These ones work on `sample["image"]`."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from restrike.data.ops.color_jitter import ColorJitter
    from restrike.data.ops.crops import CenterCrop, RandomCrop, RandomResizedCrop
    from restrike.data.ops.declare import DeclareKeypoints, DeclareMask
    from restrike.data.ops.decode import Decode
    from restrike.data.ops.flip import RandomFlip
    from restrike.data.ops.normalize import Normalize
    from restrike.data.ops.pad import Pad
    from restrike.data.ops.resize import Resize
    from restrike.data.ops.transform import Transform
    from restrike.data.ops.views import Views

__all__ = [
    "CenterCrop",
    "ColorJitter",
    "DeclareKeypoints",
    "DeclareMask",
    "Decode",
    "Normalize",
    "Pad",
    "RandomCrop",
    "RandomFlip",
    "RandomResizedCrop",
    "Resize",
    "Transform",
    "Views",
]

_MODULES = ("color_jitter", "crops", "declare", "decode", "flip", "normalize", "pad", "resize", "transform", "views")


def __getattr__(name: str) -> object:
    # OpenCV is slow to import, and a pipeline without images never needs it.
    if name not in __all__:
        raise AttributeError(f"restrike.data.ops has no op {name!r}. It has {', '.join(__all__)}.")
    modules = (importlib.import_module(f"{__name__}.{module}") for module in _MODULES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))


def __dir__() -> list[str]:
    return __all__
