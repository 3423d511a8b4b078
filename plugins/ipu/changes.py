"""Notices what hooks do to the module between host batches, which a compiled model knows nothing of."""

from typing import Any

import torch

from restrike.compat.lightning import MisconfigurationException


class Changes:
    def __init__(self, module: torch.nn.Module) -> None:
        self._modules, self._parameters = dict(module.named_modules()), dict(module.named_parameters())
        self._tensors = [*self._parameters.values(), *module.buffers()]
        self._switches, self._versions = self._present_switches(), _peek(self._tensors, "_version")

    def weights_were_edited(self) -> bool:
        """In place, and since this was last asked."""
        before, self._versions = self._versions, _peek(self._tensors, "_version")
        return before != self._versions

    def refuse_switches(self) -> None:
        for name, value in self._present_switches().items():
            if value != self._switches[name]:
                raise MisconfigurationException(
                    f"`{name}` became {value} during training, but an IPU compiles `training_step` once. Freeze and "
                    'unfreeze between calls to `fit`, or use IPUPlugin(executor="host").'
                )

    def _present_switches(self) -> dict[str, bool]:
        names = [f"{name}.requires_grad" for name in self._parameters]
        modes = {f"{name or 'self'}.training": module.training for name, module in self._modules.items()}
        return {**dict(zip(names, _peek(list(self._parameters.values()), "requires_grad"), strict=True)), **modes}


def _peek(tensors: list[torch.Tensor], name: str) -> list[Any]:
    """Reading an attribute in the ordinary way makes poptorch copy all weights from the IPUs."""
    with torch._C.DisableTorchFunctionSubclass():
        return [object.__getattribute__(tensor, name) for tensor in tensors]
