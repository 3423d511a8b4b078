"""A step's Python runs only once, while poptorch compiles it. What it logs becomes outputs, replayed on the host."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torchmetrics import Metric, MetricCollection

from restrike.compat.lightning import pl, rank_zero_warn, results_of
from restrike.compat.plugins import ignore_moves
from restrike.compat.results import Options
from restrike.plugins.ipu.batches import CONSTANTS, is_value_list, tree_map
from restrike.plugins.ipu.steps import Step


@dataclass(frozen=True)
class _Placeholder:
    """Stands for one output of the compiled model."""

    number: int


class _NoValueYet:
    def __repr__(self) -> str:
        return "<on an IPU, a metric is updated only after the step: pass the metric itself to self.log>"


class Trace:
    """One step's output, and what it gives to `self.log`, torchmetrics and lists, with placeholders for tensors."""

    def __init__(self, step: Step, batch: object) -> None:
        self._step = step
        self._structure = tree_map(lambda _: None, batch)
        self._output: object = None
        self._functions: list[Callable[..., object]] = []
        self._arguments: list[tuple[tuple[object, ...], dict[str, object]]] = []

    @contextmanager
    def intercepting(self) -> Iterator[None]:
        """While the model compiles, record the step's calls to `self.log` and torchmetrics instead of making them."""
        module = self._step.module
        results = results_of(module.trainer)
        metrics = [one for one in module.modules() if isinstance(one, Metric | MetricCollection)]
        attributes = [dict(vars(metric)) for metric in metrics]
        for metric in metrics:
            ignore_moves(metric)  # or poptorch would move the metric's state to the IPU, and never back
            vars(metric).update({name: partial(self._defer, getattr(metric, name)) for name in ("forward", "update")})
        if results is not None:
            results.defer_log = self._defer_log
        try:
            yield
        finally:
            if results is not None:
                results.defer_log = None
            for metric, before in zip(metrics, attributes, strict=True):
                vars(metric).clear()
                vars(metric).update(before)

    def record(self, flat_batch: tuple[object, ...], batch_idx: torch.Tensor) -> tuple[torch.Tensor, ...]:
        import poptorch

        self._functions, self._arguments = [], []
        members = iter(flat_batch)
        micro_batch = tree_map(lambda _: next(members), self._structure)
        precision = self._step.module.trainer.precision_plugin
        with self._deferring_appends(), self._warning_of_host_randomness(), precision.forward_context():
            output = self._step(micro_batch, batch_idx.reshape(()))
        if self._step.is_training:
            output["loss"] = poptorch.identity_loss(output["loss"], reduction="mean")
        tensors: list[torch.Tensor] = []

        def to_placeholder(leaf: object) -> object:
            if not (isinstance(leaf, (torch.Tensor, Metric, *CONSTANTS)) or is_value_list(leaf)):
                shown = repr(leaf) if isinstance(leaf, _NoValueYet) else f"a {type(leaf).__name__}"
                raise TypeError(
                    f"`{self._step.name}` hands on {shown}, which cannot come back from an IPU. Use tensors, nested "
                    "in tuples, lists or dicts."
                )
            if not isinstance(leaf, torch.Tensor) or leaf.device != batch_idx.device:
                return leaf
            tensors.append(leaf.unsqueeze(0))  # poptorch joins the micro-batches' outputs along this dimension
            return _Placeholder(len(tensors) - 1)

        self._output, self._arguments = tree_map(to_placeholder, (output, self._arguments))
        for _, kwargs in self._arguments:
            if "reduce_fx" in kwargs and isinstance(kwargs["value"], torch.Tensor):
                rank_zero_warn(
                    f"`self.log({kwargs['name']!r}, ...)` in `{self._step.name}` is given a value from the host, which "
                    "an IPU fixes when it compiles the step. If it changes, log it from the batch-end hook."
                )
        return tuple(tensors)

    def replay(self, tensors: tuple[torch.Tensor, ...], micro_batches: list[object]) -> list[object]:
        outputs = []
        for number, micro_batch in enumerate(micro_batches):
            output, arguments = tree_map(partial(_resolve, tensors, number), (self._output, self._arguments))
            with self._step.logging_for(micro_batch):
                for function, (args, kwargs) in zip(self._functions, arguments, strict=True):
                    function(*args, **kwargs)
            outputs.append(output)
        return outputs

    def flattened(self, batch: object) -> tuple[object, ...]:
        """poptorch finds no tensors in containers that it does not know, such as a tokenizer's `UserDict`."""
        found: list[object] = []

        def add(expected: None, leaf: object) -> None:
            if expected is not None:
                raise TypeError(
                    f"The batches for `{self._step.name}` have changed their keys or nesting since an IPU compiled it. "
                    "Make the loader give batches of one form."
                )
            if isinstance(leaf, torch.Tensor) and leaf.dtype == torch.int64 and (leaf.int() != leaf).any():
                rank_zero_warn(
                    f"A batch for `{self._step.name}` holds integers beyond 32 bits, which an IPU cuts to 32. Number "
                    "them from 0, or leave them out of the batch."
                )
            found.append(leaf)

        tree_map(add, self._structure, batch)
        return tuple(found)

    @contextmanager
    def _deferring_appends(self) -> Iterator[None]:
        """Defer appends to the module's lists, where steps often keep their outputs for the end of the epoch."""
        module = self._step.module
        lists = [(name, value, len(value)) for name, value in vars(module).items() if type(value) is list]
        yield
        for name, value, length in lists:
            for item in value[length:]:
                self._defer(partial(_append, module, name), item=item)
            del value[length:]

    @contextmanager
    def _warning_of_host_randomness(self) -> Iterator[None]:
        before = torch.get_rng_state().tolist()
        yield
        if torch.get_rng_state().tolist() != before:
            rank_zero_warn(
                f"`{self._step.name}` draws random numbers on the host, so an IPU uses the same ones for every batch. "
                "Draw them on the batch's device, as `torch.randn_like` does: `self.device` is the CPU."
            )

    def _defer(self, function: Callable[..., object], /, *args: object, **kwargs: object) -> _NoValueYet:
        self._functions.append(function)
        self._arguments.append((args, kwargs))
        return _NoValueYet()

    def _defer_log(self, meta: Options, value: object, batch_size: int | None) -> None:
        # Lightning's own `log`, since a subclass's override already ran while the step was traced.
        log = partial(pl.LightningModule.log, self._step.module, logger=None if meta.logger else False)
        same = ("name", "prog_bar", "on_step", "on_epoch", "add_dataloader_idx", "metric_attribute")
        options = {name: getattr(meta, name) for name in same}
        self._defer(log, value=value, reduce_fx=meta.reduction, batch_size=batch_size, **options)


class Traceable(torch.nn.Module):
    """What poptorch wraps. All stages share one instance, or poptorch would not keep their weights in sync."""

    def __init__(self, module: pl.LightningModule) -> None:
        super().__init__()
        self.module = module
        self.compiling: list[Trace] = []  # a list, so that poptorch's shallow copies of this object share it

    def forward(self, flat_batch: tuple[object, ...], batch_idx: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.compiling[0].record(flat_batch, batch_idx)


def _resolve(tensors: tuple[torch.Tensor, ...], micro_batch: int, leaf: object) -> object:
    if not isinstance(leaf, _Placeholder):
        return leaf
    tensor = tensors[leaf.number][micro_batch]
    # poptorch has narrowed labels and indices before the step saw them. On the host, torch's operations need int64.
    return tensor.long() if tensor.dtype == torch.int32 else tensor


def _append(module: torch.nn.Module, name: str, item: object) -> None:
    getattr(module, name).append(item)  # looked up each time, since a hook may have put a new list there
