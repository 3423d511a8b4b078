"""The running state of torchmetrics, which `state_dict` leaves out by default."""

import copy
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities.data import dim_zero_cat

from restrike.compat.callbacks import callbacks_of
from restrike.compat.lightning import move_data_to_device, pl
from restrike.data.sources import ResumeWarning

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


def unknown_metrics(trainer: pl.Trainer, states: dict[str, Any]) -> list[str]:
    """Those that were made during the saved run, as MetricTracker makes one each epoch."""
    present = dict(_modules(trainer))
    return [name for name in states if name.startswith("module.") and name not in present]


def merge_metrics(trainer: pl.Trainer, states: list[dict[str, Any]]) -> dict[str, Any]:
    """Several ranks' states as one, reduced as each metric would reduce them at the end of the epoch."""
    merged = {}
    for name, metric in _modules(trainer):
        parts = [state[name] for state in states if name in state]
        if isinstance(metric, Metric) and parts:
            merged[name] = parts[0] if len(parts) == 1 else _merged(name, metric, parts)
    return merged


def _merged(name: str, metric: Metric, parts: list[dict[str, Any]]) -> dict[str, Any]:
    state = dict(parts[0])
    for key, reduce in metric._reductions.items():
        values = [part[key] for part in parts]
        if isinstance(values[0], list):
            state[key] = [item for value in values for item in value]
        elif callable(reduce):
            state[key] = reduce(values if reduce is dim_zero_cat else torch.stack(values))
        else:
            message = f"{name} ({type(metric).__name__}) cannot be merged for fewer ranks. This epoch's value of it"
            warnings.warn(f"{message} leaves out what the ranks that are gone had seen.", ResumeWarning, stacklevel=2)
            return parts[0]
    return state


def describe_collected(trainer: pl.Trainer) -> dict[tuple[str, str], tuple[torch.dtype, torch.Size]]:
    """The type and row shape in each list state that holds something."""
    return {
        (name, key): (values[0].dtype, values[0].shape[1:])
        for name, metric in _modules(trainer)
        for key in (metric._defaults if isinstance(metric, Metric) else ())
        if isinstance(values := getattr(metric, key), list) and values and isinstance(values[0], torch.Tensor)
    }


def match_collected(trainer: pl.Trainer, every_ranks: list[dict[tuple[str, str], Any]]) -> None:
    """A rank that had no batch must still gather tensors of the others' type and shape."""
    metrics: dict[str, Any] = dict(_modules(trainer))
    for (name, key), (dtype, shape) in (item for described in every_ranks for item in described.items()):
        if name in metrics and metrics[name]._reductions[key] is dim_zero_cat and not getattr(metrics[name], key):
            getattr(metrics[name], key).append(torch.empty((0, *shape), dtype=dtype, device=metrics[name].device))


def _state_of(metric: Metric) -> dict[str, Any]:
    loose = [name for name, value in vars(metric).items() if isinstance(value, torch.Tensor) and name[0] != "_"]
    names = [*metric._defaults, *loose, *(name for name in _COUNTERS if hasattr(metric, name))]
    state = {name: getattr(metric, name) for name in names}
    return apply_to_collection(state, torch.Tensor, lambda tensor: tensor.detach().clone())


def _modules(trainer: pl.Trainer) -> Iterator[tuple[str, torch.nn.Module]]:
    yield from trainer.lightning_module.named_modules(prefix="module")
    for number, callback in enumerate(callbacks_of(trainer)):
        twins = sum(other.state_key == callback.state_key for other in callbacks_of(trainer)[:number])
        for name, value in vars(callback).items():
            if isinstance(value, Metric | MetricCollection):
                yield from value.named_modules(prefix=f"{callback.state_key}#{twins}.{name}")
