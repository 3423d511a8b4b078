"""The epoch's running metrics: the values of `self.log`, and the states of torchmetrics."""

import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities.data import dim_zero_cat

from restrike.compat import ranks
from restrike.compat.callbacks import all_callbacks
from restrike.compat.lightning import pl
from restrike.compat.logger_connector import LoggedState
from restrike.compat.metrics import clear_cached_result, reductions, state_names
from restrike.compat.placement import host_names, placed
from restrike.compat.results import EntryState
from restrike.data.errors import warn_resume
from restrike.state.component import Component

MetricState = dict[str, Any]  # by attribute: a tensor, a list of them, or a counter
MetricStates = dict[str, MetricState]  # by the metric's path in the module or a callback
_ON_HOST = "on host"  # beside a metric's attributes, if `host_names` gives any


class LoggedValues(Component[LoggedState]):
    def state_dict(self) -> LoggedState:
        return self.fit.facade.logs.state_dict()

    def load_state_dict(self, state: LoggedState) -> None:
        self.fit.facade.logs.load_state_dict(state)

    def reshard(self, states: list[LoggedState]) -> LoggedState:
        """Each partial sum goes to exactly one rank."""
        own, parts = super().reshard(states), [state["results"] for state in self.inherited(states)]
        results = {
            stage: {key: _summed(entry, [part[stage].get(key) for part in parts]) for key, entry in entries.items()}
            for stage, entries in own["results"].items()
        }
        return {**own, "results": results}


class TorchMetrics(Component[MetricStates]):
    _before_filler: MetricStates | None = None

    def begin_step(self, *, is_filler: bool) -> None:
        """A filler batch must not count, so what it adds to the metrics is undone at the next call."""
        if self._before_filler is not None:
            self.load_state_dict(self._before_filler)
        self._before_filler = self._capture() if is_filler else None

    def state_dict(self) -> MetricStates:
        return self._before_filler or self._capture()

    def load_state_dict(self, state: MetricStates) -> None:
        for name, metric in _metrics(self.trainer).items():
            if name in state:
                values = copy.deepcopy(state[name])
                on_host = values.pop(_ON_HOST, [])
                if metric.compute_on_cpu:  # the saved run may have been on the CPU, and noted nothing
                    on_host += [key for key, value in values.items() if isinstance(value, list)]
                for attribute, value in placed(values, on_host, metric.device).items():
                    setattr(metric, attribute, value)
                clear_cached_result(metric)

    def reshard(self, states: list[MetricStates]) -> MetricStates:
        """Several ranks' states become one, reduced as each metric would reduce them at the end of the epoch."""
        merged = {}
        for name, metric in _metrics(self.trainer).items():
            if parts := [state[name] for state in self.inherited(states) if name in state]:
                merged[name] = parts[0] if len(parts) == 1 else _merged(name, metric, parts)
        return merged

    def warn_if_inexact(self, state: MetricStates) -> None:
        present = dict(_modules(self.trainer))
        # MetricTracker, for one, makes a new metric in each epoch.
        if lost := [name for name in state if name.startswith("module.") and name not in present]:
            warn_resume(f"The saved run had made metrics that this one has not, so their values are lost: {lost}.")

    def _capture(self) -> MetricStates:
        for _, collection in _modules(self.trainer):
            if isinstance(collection, MetricCollection):
                collection.values(copy_state=False)  # brings the members of a compute group up to date
        states: MetricStates = {}
        for name, metric in _metrics(self.trainer).items():
            states[name] = {attribute: getattr(metric, attribute) for attribute in state_names(metric)}
            if on_host := host_names(states[name], metric.device):
                states[name][_ON_HOST] = on_host
        return apply_to_collection(states, torch.Tensor, lambda tensor: tensor.detach().clone())


def align_list_states(trainer: pl.Trainer) -> None:
    """A rank that had no batch must still gather tensors of the others' type and shape. Every rank must call this."""
    metrics = _metrics(trainer)
    shapes = {
        (name, key): (values[0].dtype, values[0].shape[1:])
        for name, metric in metrics.items()
        for key in reductions(metric)
        if isinstance(values := getattr(metric, key), list) and values and isinstance(values[0], torch.Tensor)
    }
    for (name, key), (dtype, shape) in (item for each in ranks.gather(trainer, shapes) for item in each.items()):
        if name in metrics and reductions(metrics[name])[key] is dim_zero_cat and not getattr(metrics[name], key):
            getattr(metrics[name], key).append(torch.empty((0, *shape), dtype=dtype, device=metrics[name].device))


def _summed(entry: EntryState, parts: list[EntryState | None]) -> EntryState:
    sums = [(part["total"], part["weight"]) for part in parts if part is not None and part["total"] is not None]
    combine = {"max": torch.maximum, "min": torch.minimum}.get(entry["meta"]["reduction"], torch.add)
    total = functools.reduce(combine, [total for total, _ in sums]) if sums else None
    return {**entry, "total": total, "weight": sum(weight for _, weight in sums)}


def _merged(name: str, metric: Metric, parts: list[MetricState]) -> MetricState:
    state = {**parts[0], _ON_HOST: [key for part in parts for key in part.get(_ON_HOST, [])]}
    for key, reduce in reductions(metric).items():
        values = [part[key] for part in parts]
        if isinstance(values[0], list):
            state[key] = [item for value in values for item in value]
        elif callable(reduce):
            state[key] = reduce(values if reduce is dim_zero_cat else torch.stack(values))
        else:
            message = f"{name} ({type(metric).__name__}) cannot be merged for fewer ranks. This epoch's value of it"
            warn_resume(f"{message} leaves out what the ranks that are gone had seen.")
            return parts[0]
    return state


def _metrics(trainer: pl.Trainer) -> dict[str, Metric]:
    return {name: module for name, module in _modules(trainer) if isinstance(module, Metric)}


def _modules(trainer: pl.Trainer) -> Iterator[tuple[str, torch.nn.Module]]:
    yield from trainer.lightning_module.named_modules(prefix="module")
    for number, callback in enumerate(all_callbacks(trainer)):
        same_key = sum(other.state_key == callback.state_key for other in all_callbacks(trainer)[:number])
        for name, value in vars(callback).items():
            if isinstance(value, Metric | MetricCollection):
                yield from value.named_modules(prefix=f"{callback.state_key}#{same_key}.{name}")
