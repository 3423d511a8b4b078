"""The outermost unit, which has every parameter that no other unit has."""

from collections.abc import Callable
from typing import TypeVar, cast

import torch
from torch import nn

from restrike.compat.fsdp import is_fsdp_module, is_view, must_gather
from restrike.plugins.tensors import is_sharded

Output = TypeVar("Output")
_ATTRIBUTE = "restrike_fsdp_root"


class _Holder(nn.Module):
    """It is sharded in place of the LightningModule, which so keeps its class."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self) -> None:
        """`Root.run` stands in for it."""


class Root:
    """Its parameters are whole inside `run`, and elsewhere for the length of each call of a layer that has some."""

    __slots__ = ("_caller", "unit")  # no `__dict__`, so that a search of the module's attributes ends here

    def __init__(self, module: nn.Module, shard: Callable[[nn.Module], object]) -> None:
        self._caller: nn.Module | None = None
        unit = module if is_fsdp_module(module) else _Holder(module)
        if unit is not module:
            shard(unit)
        assert is_fsdp_module(unit)
        self.unit = unit
        inner = [one for one in module.modules() if is_fsdp_module(one) and one is not self.unit]
        own = {one for one in module.parameters() if is_sharded(one)}.difference(*(one.parameters() for one in inner))
        for layer in module.modules():
            if layer is not self.unit and not own.isdisjoint(layer.parameters()):
                layer.register_forward_pre_hook(self._enter, prepend=True)
                layer.register_forward_hook(self._leave, always_call=True)
        vars(module)[_ATTRIBUTE] = self

    @staticmethod
    def of(module: nn.Module) -> "Root | None":
        """The one from an earlier `fit` or evaluation. A module stays sharded."""
        return cast("Root | None", vars(module).get(_ATTRIBUTE))

    def run(self, function: Callable[..., Output], *args: object, **kwargs: object) -> Output:
        """Call `function` as the unit's forward pass. The parameters stay whole until `unit.reshard()` or backward."""
        attributes = vars(self.unit)
        earlier = {"forward": attributes["forward"]} if "forward" in attributes else {}

        def forward(*args: object, **kwargs: object) -> object:
            del attributes["forward"]  # a step may call its own module
            attributes.update(earlier)
            return without_views(function(*args, **kwargs))

        attributes["forward"] = forward
        return self.unit(*args, **kwargs)

    def start(self) -> None:
        """FSDP takes the first unit that runs for the outermost, so this one must run before any hook does."""
        self.run(lambda: None)
        self.unit.reshard()

    def _enter(self, layer: nn.Module, args: object) -> None:
        if must_gather(self.unit):
            self.run(lambda: None)
            self._caller = layer

    def _leave(self, layer: nn.Module, args: object, output: object) -> object:
        if self._caller is layer:
            self._caller = None
            output = self.run(lambda: output)  # so that a backward pass gathers the parameters again
            self.unit.reshard()
        return output


def without_views(output: object) -> object:
    """An operation in place on a view would remove the hook by which FSDP gathers a unit for the backward pass."""
    if type(output) is tuple:
        return tuple(map(without_views, output))
    return output.clone() if isinstance(output, torch.Tensor) and output.requires_grad and is_view(output) else output
