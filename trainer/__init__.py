"""A trainer for Lightning modules: stop anywhere, resume, and get the same run, bit for bit."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytorch_lightning import Callback, LightningDataModule, LightningModule, seed_everything

    from restrike.data.sources import ResumeError, ResumeWarning
    from restrike.installation import install, uninstall
    from restrike.jax_module import JaxModule as JaxModule
    from restrike.trainer import Trainer

__version__ = "0.2.1"
__all__ = [
    "Callback",
    "LightningDataModule",
    "LightningModule",
    "ResumeError",
    "ResumeWarning",
    "Trainer",
    "install",
    "seed_everything",
    "uninstall",
]

# JaxModule is not in `__all__`, so that `from restrike import *` needs no JAX.
_OWN_NAMES = {
    "Trainer": "trainer",
    "JaxModule": "jax_module",
    "ResumeError": "data.sources",
    "ResumeWarning": "data.sources",
    "install": "installation",
    "uninstall": "installation",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that `import restrike.data` brings in neither torch nor Lightning.
    if name in _OWN_NAMES:
        return getattr(importlib.import_module(f"restrike.{_OWN_NAMES[name]}"), name)
    if name in __all__:
        return getattr(importlib.import_module("restrike.compat.lightning").pl, name)
    raise AttributeError(f"module 'restrike' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
