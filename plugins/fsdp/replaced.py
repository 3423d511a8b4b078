"""Sharding replaces each parameter by a new object. This hands on what the user's code has tied to the old one."""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import NoReturn

import torch
from torch import nn

from restrike.compat.fsdp import gradient_hooks, own_tensors
from restrike.compat.lightning import MisconfigurationException
from restrike.plugins.tensors import is_sharded, laid_out_as

_SUCCESSOR = "restrike_shard"


def before_sharding(module: nn.Module) -> Callable[[], None]:
    """Returns what to call afterwards. It keeps no whole parameter alive."""
    notes = [
        (layer, name, weakref.ref(one), vars(one), gradient_hooks(one))
        for layer in module.modules()
        for name, one in layer.named_parameters(recurse=False)
        if not is_sharded(one)
    ]

    def hand_on() -> None:
        while notes:
            layer, name, reference, attributes, hooks = notes.pop()
            new = own_tensors(layer)[0].get(name)
            if not is_sharded(new) or _SUCCESSOR in attributes:  # a tied one is met twice
                continue
            vars(new).update({**attributes, **vars(new)})
            for kind, functions in hooks.items():
                setattr(new, kind, functions)
            attributes[_SUCCESSOR] = new
            if (old := reference()) is not None and old.requires_grad:
                for kind in hooks:  # or the next one would join those that the shard now has
                    setattr(old, kind, OrderedDict())
                old.register_hook(partial(_refuse, f"{type(layer).__name__}.{name}"))

    return hand_on


def point_at_shards(optimizer: torch.optim.Optimizer) -> None:
    """For one that was made before the sharding, as LightningCLI's is. It would update nothing that the model uses."""
    for group in optimizer.param_groups:
        for number, old in enumerate(group["params"]):
            if (new := vars(old).get(_SUCCESSOR)) is not None:
                group["params"][number] = new
                for name, value in optimizer.state.pop(old, {}).items():
                    optimizer.state[new][name] = _fitted(value, new)


def take_whole_tensors(layer: nn.Module, state: dict[str, object], prefix: str, *_: object) -> None:
    """A hook that lets `load_state_dict` take ordinary weights."""
    for name, parameter in own_tensors(layer)[0].items():
        if is_sharded(parameter) and prefix + name in state:
            state[prefix + name] = _fitted(state[prefix + name], parameter)


def _fitted(value: object, parameter: torch.Tensor) -> object:
    return laid_out_as(value, parameter) if torch.is_tensor(value) and value.shape == parameter.shape else value


def _refuse(name: str, gradient: torch.Tensor) -> NoReturn:
    raise MisconfigurationException(
        f"The loss uses a reference to {name} from before the module was sharded, which is no longer trained. Read "
        "the parameter from its layer in each step."
    )
