"""The private parts of torchmetrics: a metric's running state, and how it is reduced over ranks."""

from collections.abc import Callable

import torch
from torchmetrics import Metric

_COUNTERS = ("_update_count", "_num_vals_seen")  # the second is the Running wrapper's


def state_names(metric: Metric) -> list[str]:
    """The attributes that `update` changes: the declared states, public tensors beside them, and the counters."""
    loose = [name for name, value in vars(metric).items() if isinstance(value, torch.Tensor) and name[0] != "_"]
    return [*metric._defaults, *loose, *(name for name in _COUNTERS if hasattr(metric, name))]


def reductions(metric: Metric) -> dict[str, str | Callable[..., object] | None]:
    """Each declared state's `dist_reduce_fx`."""
    return metric._reductions


def clear_cached_result(metric: Metric) -> None:
    metric._computed = None
