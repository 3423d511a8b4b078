"""The `poptorch.optim` twin of the module's optimizer: only such a one lets its state be read from the IPUs.

The module's own optimizer stays with the Trainer, where schedulers and callbacks change it. The twin follows.
"""

import copy
from typing import Any

import torch
from torch.optim import Optimizer

from restrike.compat.lightning import MisconfigurationException

NO_DEVICE_STATE = {"ipu_state": None, "ipu_param": None}  # poptorch.optim loads no state without these keys

_ADAM = ("lr", "betas", "eps", "weight_decay")
_SETTINGS: dict[type, tuple[str, ...]] = {
    torch.optim.SGD: ("lr", "momentum", "dampening", "weight_decay", "nesterov"),
    torch.optim.Adam: _ADAM,
    torch.optim.AdamW: _ADAM,
    torch.optim.RMSprop: ("lr", "alpha", "eps", "weight_decay", "momentum", "centered"),
}
# A setting that is passed may change later, and the IPU keeps memory for that.
_PASSED_ONLY_IF_USED = ("momentum", "dampening", "nesterov", "centered")


def twin_of(optimizer: Optimizer, max_grad_norm: float | None) -> Any:
    import poptorch

    kind, groups = type(optimizer), [dict(group) for group in optimizer.param_groups]
    _check_settings(optimizer, max_grad_norm)
    if isinstance(optimizer, poptorch.optim.Optimizer):
        twin = copy.copy(optimizer)
        twin.param_groups = groups
        return twin
    if kind not in _SETTINGS:
        raise MisconfigurationException(
            f"`configure_optimizers` returned a {kind.__name__}, whose `step` cannot run on an IPU. Use torch's own "
            'SGD, Adam, AdamW or RMSprop, one from poptorch.optim, or executor="host".'
        )
    used = [name for name in _SETTINGS[kind] if name not in _PASSED_ONLY_IF_USED or any(one[name] for one in groups)]
    settings = {name: optimizer.defaults[name] for name in used}
    if max_grad_norm:
        settings["max_grad_norm"] = max_grad_norm
    return getattr(poptorch.optim, kind.__name__)(groups, **settings)


def settings_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [{name: value for name, value in group.items() if name != "params"} for group in optimizer.param_groups]


def apply_settings(optimizer: Optimizer, settings: list[dict[str, Any]]) -> None:
    for group, values in zip(optimizer.param_groups, settings, strict=True):
        group.update(values)


def _check_settings(optimizer: Optimizer, max_grad_norm: float | None) -> None:
    kind = type(optimizer)
    for name in ("amsgrad", "maximize"):
        if any(group.get(name) for group in optimizer.param_groups):
            raise MisconfigurationException(f"An IPU has no {kind.__name__}({name}=True). Leave `{name}` out.")
    if max_grad_norm and kind not in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW):
        raise MisconfigurationException(
            f"On an IPU, gradient_clip_val={max_grad_norm} works with torch's SGD, Adam and AdamW, not with "
            f"{kind.__module__}.{kind.__name__}. Drop it; a poptorch.optim optimizer may take `max_grad_norm` instead."
        )
