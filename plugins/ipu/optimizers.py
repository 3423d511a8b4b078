"""Mirrors the module's optimizer in one of `poptorch.optim`, the only kind whose state can be read from the IPUs.

The module's own optimizer stays with the Trainer, where schedulers change it. Its settings are copied before each step.
"""

import copy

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
# poptorch treats each setting that is passed as variable, and reserves IPU memory for it.
_PASSED_ONLY_IF_USED = ("momentum", "dampening", "nesterov", "centered")


def to_poptorch(optimizer: Optimizer, max_grad_norm: float | None) -> Optimizer:
    import poptorch

    kind, groups = type(optimizer), [dict(group) for group in optimizer.param_groups]
    for name in ("amsgrad", "maximize"):
        if any(group.get(name) for group in groups):
            raise MisconfigurationException(f"An IPU has no {kind.__name__}({name}=True). Leave `{name}` out.")
    if max_grad_norm and kind not in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW):
        raise MisconfigurationException(
            f"On an IPU, gradient_clip_val={max_grad_norm} works with torch's SGD, Adam and AdamW, not with "
            f"{kind.__module__}.{kind.__name__}. Drop it; a poptorch.optim optimizer may take `max_grad_norm` instead."
        )
    if isinstance(optimizer, poptorch.optim.Optimizer):
        mirror = copy.copy(optimizer)
        mirror.param_groups = groups
        return mirror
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


def settings_of(optimizer: Optimizer) -> list[dict[str, object]]:
    return [{name: value for name, value in group.items() if name != "params"} for group in optimizer.param_groups]


def apply_settings(optimizer: Optimizer, settings: list[dict[str, object]]) -> None:
    for group, values in zip(optimizer.param_groups, settings, strict=True):
        group.update(values)
