"""A step's Python runs only once, while poptorch compiles it. What it logs becomes outputs, replayed on the host."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torchmetrics import Metric, MetricCollection

from restrike.compat.lightning import pl, rank_zero_warn, results_of
from restrike.plugins.ipu.batches import is_plain, mapped
from restrike.plugins.ipu.steps import Step


@dataclass(frozen=True)
class _Slot:
    """Stands for one output of the compiled model."""

    number: int
    dtype: torch.dtype  # the IPU narrows 64-bit types


class _NoValueYet:
    def __repr__(self) -> str:
        return "<on an IPU, a metric is updated only after the step: pass the metric itself to self.log>"


class Trace:
    """One step's output, and what it gives to `self.log`, torchmetrics and lists, with slots for tensors."""

    def __init__(self, step: Step, batch: Any) -> None:
        self._step = step
        self._containers = mapped(lambda _: None, batch)
        self._output: Any = None
        self._functions: list[Callable[..., Any]] = []
        self._arguments: list[tuple[Any, Any]] = []
        self._logged: list[Any] = []

    @contextmanager
    def diverting(self) -> Iterator[None]:
        """While the model compiles, note what the step asks of the host, and do none of it."""
        module = self._step.module
        results = results_of(module.trainer)
        metrics = [one for one in module.modules() if isinstance(one, Metric | MetricCollection)]
        attributes = [dict(vars(metric)) for metric in metrics]
        for metric in metrics:
            # Without `_apply`, poptorch would move the metric's state to the IPU, and never back.
            noted = {name: partial(self._note, getattr(metric, name)) for name in ("forward", "update")}
            vars(metric).update(noted, _apply=partial(_stay, metric))
        if results is not None:
            results.diverted = self._logged
        try:
            yield
        finally:
            if results is not None:
                results.diverted = None
            for metric, before in zip(metrics, attributes, strict=True):
                vars(metric).clear()
                vars(metric).update(before)

    def record(self, flat_batch: tuple[Any, ...], batch_idx: torch.Tensor) -> tuple[torch.Tensor, ...]:
        import poptorch

        self._functions, self._arguments = [], []
        members = iter(flat_batch)
        micro_batch = mapped(lambda _: next(members), self._containers)
        precision = self._step.module.trainer.precision_plugin
        with self._noting_appends(), self._watching_host_draws(), precision.forward_context():
            output = self._step(micro_batch, batch_idx.reshape(()))
        if self._step.is_training:
            output["loss"] = poptorch.identity_loss(output["loss"], reduction="mean")
        self._note_logged()
        tensors: list[torch.Tensor] = []

        def to_slot(leaf: Any) -> Any:
            if not (isinstance(leaf, torch.Tensor | Metric) or is_plain(leaf)):
                shown = repr(leaf) if isinstance(leaf, _NoValueYet) else f"a {type(leaf).__name__}"
                raise TypeError(
                    f"`{self._step.name}` hands on {shown}, which cannot come back from an IPU. Use tensors, nested "
                    "in tuples, lists or dicts."
                )
            if not isinstance(leaf, torch.Tensor) or leaf.device != batch_idx.device:
                return leaf
            tensors.append(leaf.unsqueeze(0))  # poptorch joins the micro-batches' outputs along this dimension
            return _Slot(len(tensors) - 1, leaf.dtype)

        self._output, self._arguments = mapped(to_slot, (output, self._arguments))
        for _, named in self._arguments:
            if "reduce_fx" in named and isinstance(named["value"], torch.Tensor):
                rank_zero_warn(
                    f"`self.log({named['name']!r}, ...)` in `{self._step.name}` is given a value from the host, which "
                    "an IPU fixes when it compiles the step. If it changes, log it from the batch-end hook."
                )
        return tuple(tensors)

    def replay(self, tensors: tuple[torch.Tensor, ...], micro_batches: list[Any]) -> list[Any]:
        outputs = []
        for number, micro_batch in enumerate(micro_batches):
            output, arguments = mapped(partial(_filled, tensors, number), (self._output, self._arguments))
            with self._step.logging_for(micro_batch):
                for function, (positional, named) in zip(self._functions, arguments, strict=True):
                    function(*positional, **named)
            outputs.append(output)
        return outputs

    def flattened(self, batch: Any) -> tuple[Any, ...]:
        """poptorch finds no tensors in containers that it does not know, such as a tokenizer's `UserDict`."""
        found: list[Any] = []

        def add(expected: None, leaf: Any) -> None:
            if expected is not None:
                raise TypeError(
                    f"The batches for `{self._step.name}` have changed their keys or nesting since an IPU compiled it. "
                    "Make the loader give batches of one form."
                )
            found.append(leaf)

        mapped(add, self._containers, batch)
        return tuple(found)

    @contextmanager
    def _noting_appends(self) -> Iterator[None]:
        """Steps keep their outputs for the end of the epoch in lists on the module."""
        module = self._step.module
        lists = [(name, value, len(value)) for name, value in vars(module).items() if type(value) is list]
        yield
        for name, value, length in lists:
            for item in value[length:]:
                self._note(partial(_append, module, name), item=item)
            del value[length:]

    @contextmanager
    def _watching_host_draws(self) -> Iterator[None]:
        before = torch.get_rng_state().tolist()
        yield
        if torch.get_rng_state().tolist() != before:
            rank_zero_warn(
                f"`{self._step.name}` draws random numbers on the host, so an IPU uses the same ones for every batch. "
                "Draw them on the batch's device, as `torch.randn_like` does: `self.device` is the CPU."
            )

    def _note(self, function: Callable[..., Any], /, *positional: Any, **named: Any) -> _NoValueYet:
        self._note_logged()
        self._functions.append(function)
        self._arguments.append((positional, named))
        return _NoValueYet()

    def _note_logged(self) -> None:
        for meta, value, batch_size in self._logged:
            same = ("name", "prog_bar", "on_step", "on_epoch", "add_dataloader_idx", "metric_attribute")
            named = {name: getattr(meta, name) for name in same}
            named.update(value=value, reduce_fx=meta.reduction, batch_size=batch_size)
            # Lightning's own `log`, since an override of it has had its say already.
            self._functions.append(
                partial(pl.LightningModule.log, self._step.module, logger=None if meta.logger else False)
            )
            self._arguments.append(((), named))
        self._logged.clear()


class Traceable(torch.nn.Module):
    """What poptorch wraps. One serves all stages, as poptorch's keeping of weights in step relies on that."""

    def __init__(self, module: pl.LightningModule) -> None:
        super().__init__()
        self.module = module
        self.compiling: list[Trace] = []  # a list, so that poptorch's shallow copies of this object share it

    def forward(self, flat_batch: tuple[Any, ...], batch_idx: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.compiling[0].record(flat_batch, batch_idx)


def _filled(tensors: tuple[torch.Tensor, ...], micro_batch: int, leaf: Any) -> Any:
    return tensors[leaf.number][micro_batch].to(leaf.dtype) if isinstance(leaf, _Slot) else leaf


def _append(module: torch.nn.Module, name: str, item: Any) -> None:
    getattr(module, name).append(item)  # looked up each time, since a hook may have put a new list there


def _stay(metric: torch.nn.Module, *_: Any, **__: Any) -> torch.nn.Module:
    return metric
