"""Tells whether training has turned a checkpoint's weights into NaN or infinity."""

from collections.abc import Mapping

import torch

from restrike.checkpoints.store import StoredTensor
from restrike.plugins.tensors import local

_RUNNING_STATISTICS = ("running_mean", "running_var")
_CHECKED_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128)


class FiniteCheck:
    """Make it before the module is trained or loaded: an infinity that it has by then, as in a mask, is meant."""

    def __init__(self, module: torch.nn.Module) -> None:
        parameters = dict(module.named_parameters(remove_duplicate=False))
        buffers = {name for name, _ in module.named_buffers(remove_duplicate=False)}
        statistics = {name for name in buffers if name.endswith(_RUNNING_STATISTICS)}
        odd = {name for name, one in parameters.items() if _is_bad(one, True)}
        self._weights = statistics | (parameters.keys() - odd)
        self._ignored = (buffers - statistics) | {name for name in odd if not parameters[name].requires_grad}

    def first_bad(self, state_dict: object) -> str | None:
        """The name of a tensor that is not finite. In what is no weight, such as a metric's state, only NaN counts.

        Of a sharded tensor it sees this rank's part.
        """
        for name, value in state_dict.items() if isinstance(state_dict, Mapping) else ():
            if isinstance(value, StoredTensor) and value.dtype in _CHECKED_TYPES and name not in self._ignored:
                value = value.read()
            if name not in self._ignored and _is_bad(value, name in self._weights):
                return str(name)
        return None


def _is_bad(value: object, counts_infinity: bool) -> bool:
    value = local(value)
    # A subclass may be lazy or quantized.
    if not isinstance(value, torch.Tensor) or type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    if value.dtype not in _CHECKED_TYPES or value.layout != torch.strided or value.is_meta:
        return False
    if value.detach().sum().isfinite():  # much quicker than a look at each element
        return False
    return bool(value.isnan().any() or (counts_infinity and value.isinf().any()))
