"""The running state of torchmetrics, which `state_dict` leaves out by default."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torchmetrics import Metric, MetricCollection

from restrike._callbacks import callbacks_of
from restrike._lightning import move_data_to_device, pl

_COUNTERS = ("_update_count", "_num_vals_seen")  # the second is the Running wrapper's


def capture_metrics(trainer: pl.Trainer) -> dict[str, Any]:
    modules = dict(_modules(trainer))
    for collection in modules.values():
        if isinstance(collection, MetricCollection):
            collection.values(copy_state=False)  # brings the members of a compute group up to date
    return {name: _state_of(metric) for name, metric in modules.items() if isinstance(metric, Metric)}


def restore_metrics(trainer: pl.Trainer, states: dict[str, Any]) -> None:
    for name, metric in _modules(trainer):
        if isinstance(metric, Metric) and name in states:
            for attribute, value in states[name].items():
                setattr(metric, attribute, move_data_to_device(copy.deepcopy(value), metric.device))
            metric._computed = None


def _state_of(metric: Metric) -> dict[str, Any]:
    loose = [name for name, value in vars(metric).items() if isinstance(value, torch.Tensor) and name[0] != "_"]
    names = [*metric._defaults, *loose, *(name for name in _COUNTERS if hasattr(metric, name))]
    state = {name: getattr(metric, name) for name in names}
    return apply_to_collection(state, torch.Tensor, lambda tensor: tensor.detach().clone())  # type: ignore[no-any-return]


def _modules(trainer: pl.Trainer) -> Iterator[tuple[str, torch.nn.Module]]:
    yield from trainer.lightning_module.named_modules(prefix="module")
    for number, callback in enumerate(callbacks_of(trainer)):
        twins = sum(other.state_key == callback.state_key for other in callbacks_of(trainer)[:number])
        for name, value in vars(callback).items():
            if isinstance(value, Metric | MetricCollection):
                yield from value.named_modules(prefix=f"{callback.state_key}#{twins}.{name}")
