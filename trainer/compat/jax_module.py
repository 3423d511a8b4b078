"""The private names of Lightning and torch that `JaxModule` and its plugin need."""

from typing import Any

import torch

from restrike.compat.lightning import pl, results_of
from restrike.compat.results import Results


class ModuleWithExtraTensors(pl.LightningModule):
    """Its `state_dict` also holds tensors that are neither parameters nor buffers, even as another module's child."""

    def restrike_save_tensors(self, prefix: str) -> dict[str, torch.Tensor]:
        raise NotImplementedError

    def restrike_load_tensors(self, state: dict[str, torch.Tensor], prefix: str, errors: list[str]) -> list[str]:
        """Load the extra tensors that `state` has, or add to `errors`. Return the names of all extra tensors."""
        raise NotImplementedError

    def _save_to_state_dict(self, destination: dict[str, torch.Tensor], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update(self.restrike_save_tensors(prefix))

    def _load_from_state_dict(self, state_dict: dict[str, torch.Tensor], prefix: str, *args: Any) -> None:
        _metadata, _strict, missing_keys, _unexpected_keys, errors = args
        names = self.restrike_load_tensors(state_dict, prefix, errors)
        missing_keys.extend(name for name in names if name not in state_dict)
        rest = {name: value for name, value in state_dict.items() if name not in names}
        super()._load_from_state_dict(rest, prefix, *args)


def module_results(module: pl.LightningModule) -> Results | None:
    """What `module.log` writes to. None without a trainer, where `module.trainer` would raise."""
    return None if module._trainer is None else results_of(module._trainer)
