"""DDP averages only the gradients of parameters that the module had when it was wrapped."""

import warnings

from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer


class LateParameters:
    def __init__(self, wrapper: DistributedDataParallel) -> None:
        self._known = {id(one): one for one in wrapper.module.parameters()}
        self._sizes: list[tuple[int, int]] = []

    def warn(self, wrapper: DistributedDataParallel, optimizers: list[Optimizer]) -> None:
        """They are not averaged for the user, who may mean each rank to have its own."""
        groups = [group["params"] for optimizer in optimizers for group in optimizer.param_groups]
        if (sizes := [(id(group), len(group)) for group in groups]) == self._sizes:
            return
        self._sizes, late = sizes, {id(one) for group in groups for one in group} - self._known.keys()
        ignored = {name.removeprefix(".") for name in wrapper.parameters_to_ignore}
        if names := [
            name for name, one in wrapper.module.named_parameters() if id(one) in late and name not in ignored
        ]:
            warnings.warn(
                f"{len(names)} trained parameter(s), such as {names[0]}, were made after DDP had wrapped the module. "
                "Their gradients are not averaged, so the ranks' weights drift apart. Make them in `__init__`, `setup` "
                "or `configure_model`, frozen until they are needed.",
                stacklevel=1,
            )
