"""Notices what hooks do to the module between host batches, which a compiled model knows nothing of."""

import torch

from restrike.compat.lightning import MisconfigurationException
from restrike.compat.plugins import disable_tensor_subclasses, tensor_versions


class ChangeDetector:
    """Reads tensors' attributes past poptorch's subclasses, which would copy all weights from the IPUs first."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._modules, self._parameters = dict(module.named_modules()), dict(module.named_parameters())
        self._tensors = [*self._parameters.values(), *module.buffers()]
        self._flags, self._versions = self._read_flags(), tensor_versions(self._tensors)

    def weights_were_edited(self) -> bool:
        """Whether a parameter or buffer was changed in place since the last call."""
        before, self._versions = self._versions, tensor_versions(self._tensors)
        return before != self._versions

    def check_flags_unchanged(self) -> None:
        for name, value in self._read_flags().items():
            if value != self._flags[name]:
                raise MisconfigurationException(
                    f"`{name}` became {value} during training, but an IPU compiles `training_step` once. Freeze and "
                    'unfreeze between calls to `fit`, or use IPUPlugin(executor="host").'
                )

    def _read_flags(self) -> dict[str, bool]:
        with disable_tensor_subclasses():
            flags = {
                f"{name}.requires_grad": object.__getattribute__(parameter, "requires_grad")
                for name, parameter in self._parameters.items()
            }
        return flags | {f"{name or 'self'}.training": module.training for name, module in self._modules.items()}
