"""Separates bad input, which gets a one-line message, from a fault in code, which gets its traceback."""

import pickle
import sys
import traceback

BAD_INPUT = 2  # the exit status
_INPUT_ERRORS = (ImportError, OSError, RuntimeError, TypeError, ValueError, pickle.UnpicklingError)
_LIBRARIES = sys.stdlib_module_names | {
    *("restrike", "pytorch_lightning", "lightning", "lightning_fabric", "lightning_utilities"),
    *("fsspec", "jsonargparse", "msgspec", "numpy", "simplejpeg", "torch", "yaml"),
    *("albumentations", "pydantic", "torchmetrics", "torchvision"),  # a config may name their classes
}


class InputError(ValueError):
    """Something is wrong with the arguments, or with a file that they name."""


def is_input_error(error: BaseException) -> bool:
    if isinstance(error, InputError):
        return True
    lightning = sys.modules.get("restrike.compat.lightning")
    kinds = (*_INPUT_ERRORS, lightning.MisconfigurationException) if lightning else _INPUT_ERRORS
    return isinstance(error, kinds) and not passed_through_users_code(error)


def passed_through_users_code(error: BaseException | None) -> bool:
    while error is not None:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
        if any(module.partition(".")[0] not in _LIBRARIES for module in modules):
            return True
        error = error.__cause__
    return False
