"""What `self.log` writes to: one stage's running values, saveable, and reduced over ranks by their weights."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, TypedDict

import torch
from torchmetrics import Metric

from restrike.compat.lightning import (
    MisconfigurationException,
    PossibleUserWarning,
    WarningCache,
    extract_batch_size,
    pl,
)
from restrike.compat.placement import host_names, placed

NEUTRAL = {"mean": 0.0, "sum": 0.0, "max": -math.inf, "min": math.inf}
_REDUCTIONS: dict[object, str] = {
    **{name: name for name in NEUTRAL},
    **{getattr(torch, name): name for name in NEUTRAL},
    **{"avg": "mean", sum: "sum", max: "max", min: "min"},
}
_warnings = WarningCache()


class Options(NamedTuple):
    fx: str
    name: str
    prog_bar: bool
    logger: bool
    on_step: bool
    on_epoch: bool
    reduction: str
    enable_graph: bool
    add_dataloader_idx: bool
    dataloader_idx: int | None
    metric_attribute: str | None
    sync: bool


class _Placement(TypedDict, total=False):
    on_host: list[str]  # see `host_names`


class EntryState(_Placement):
    meta: dict[str, Any]  # the fields of `Options`
    total: torch.Tensor | None
    weight: int | float
    latest: torch.Tensor | None
    computed: torch.Tensor | None


class Entry:
    """One logged name: a torchmetrics metric, or a running reduction of tensors."""

    def __init__(self, meta: Options, metric: Metric | None = None) -> None:
        self.meta = meta
        self.metric = metric
        self.group: object = None
        self.shared = True  # with all other ranks
        self.is_placeholder = False  # made from a checkpoint or another rank, not by this process's own call
        self.clear()
        self.has_reset = False
        numbered = meta.add_dataloader_idx and meta.dataloader_idx is not None
        suffix = f"/dataloader_idx_{meta.dataloader_idx}" if numbered else ""
        forked = meta.on_step and meta.on_epoch
        self.name = meta.name + suffix
        self.step_name = f"{meta.name}_step{suffix}" if forked else self.name
        self.epoch_name = f"{meta.name}_epoch{suffix}" if forked else self.name

    def clear(self) -> None:
        self.total: torch.Tensor | None = None
        self.weight: int | float = 0
        self.latest: torch.Tensor | None = None
        self.computed: torch.Tensor | None = None
        self.has_reset = True

    def add(self, value: torch.Tensor, weight: int | float) -> None:
        reduction = self.meta.reduction
        if reduction == "mean":
            value, self.weight = value * weight, self.weight + weight
        if (total := self.total) is None:
            self.total = value
            return
        if total.device != value.device:
            total = total.to(value.device)
        self.total = total + value if reduction in ("mean", "sum") else getattr(torch, reduction)(total, value)

    def state_dict(self) -> EntryState:
        latest = self.latest if isinstance(self.latest, torch.Tensor) else None
        meta = self.meta._asdict()
        return EntryState(meta=meta, total=self.total, weight=self.weight, latest=latest, computed=self.computed)


class Results(dict[str, Entry]):
    """Has the methods and attributes that `LightningModule.log` and Lightning's logger connector use."""

    def __init__(self, trainer: pl.Trainer, training: bool) -> None:
        super().__init__()
        self._trainer = trainer
        self.training = training
        self.batch: object = None
        self.batch_size: int | None = None
        self.dataloader_idx: int | None = None
        self.loss_weight = 1.0  # of this rank in the present step; 0 for a filler batch
        self.uneven = False  # whether some rank may have no batch for the present step
        # Called in place of logging while a step is traced, when there are no values yet.
        self.defer_log: Callable[[Options, object, int | None], None] | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return dict.__new__, (type(self),), vars(self), None, iter(self.items())

    def log(
        self,
        fx: str,
        name: str,
        value: torch.Tensor | Metric,
        prog_bar: bool = False,
        logger: bool = True,
        on_step: bool = False,
        on_epoch: bool = True,
        reduce_fx: object = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_fn: object = None,
        sync_dist_group: object = None,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        metric_attribute: str | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        loader, sync = self.dataloader_idx, sync_dist and not rank_zero_only
        settings = (prog_bar, logger, on_step, on_epoch, reduce_fx, enable_graph, add_dataloader_idx)
        key, meta = _key_and_options(fx, name, *settings, loader, metric_attribute, sync)
        if self.defer_log is not None:
            return self.defer_log(meta, value, batch_size)
        entry = self._entry(key, meta)
        entry.group, entry.computed, entry.has_reset = sync_dist_group, None, False
        entry.shared = sync_dist_group is None and not rank_zero_only
        if isinstance(value, Metric):
            entry.metric, entry.latest = value, value._forward_cache
            return
        if whole := getattr(value, "full_tensor", None):  # a DTensor, such as a sharded gradient's norm
            value = torch.as_tensor(whole())
        value = _as_float(value.detach() if value.requires_grad and not enable_graph else value, meta)
        if on_step:
            entry.latest = self._step_value(entry, value) if meta.sync and not self.uneven else value
        if on_epoch and self.loss_weight:
            entry.add(value, self._weight(batch_size) if meta.reduction == "mean" else 1)

    def metrics(self, on_step: bool) -> dict[str, dict[str, torch.Tensor]]:
        views: dict[str, dict[str, torch.Tensor]] = {"callback": {}, "log": {}, "pbar": {}}
        for entry in self.values():
            meta = entry.meta
            if entry.has_reset or meta.dataloader_idx != self.dataloader_idx:
                continue
            if not (meta.on_step if on_step else meta.on_epoch):
                continue
            value, name = (entry.latest, entry.step_name) if on_step else (self._epoch_value(entry), entry.epoch_name)
            if value is None:
                continue
            if not isinstance(value, torch.Tensor):
                raise ValueError(
                    f"The `.compute()` return of the metric logged as {meta.name!r} must be a tensor. Found {value}"
                )
            if value.requires_grad and not meta.enable_graph:
                value = value.detach()
            if meta.logger:
                views["log"][name] = value
            if self.training or not on_step:
                views["callback"][entry.name] = views["callback"][name] = value
            if meta.prog_bar:
                views["pbar"][name] = value
        return views

    def reset(self, metrics: bool | None = None, fx: str | None = None) -> None:
        for entry in self.values():
            if metrics in (None, entry.metric is not None) and fx in (None, entry.meta.fx):
                entry.clear()
                if entry.metric is not None:
                    entry.metric.reset()

    def cpu(self) -> "Results":
        for entry in self.values():
            for name in ("total", "latest", "computed"):
                if isinstance(value := getattr(entry, name), torch.Tensor):
                    setattr(entry, name, value.cpu())
        return self

    def state_dict(self) -> dict[str, EntryState]:
        states = {key: entry.state_dict() for key, entry in self.items() if not entry.has_reset}
        for state in states.values():
            if names := host_names(state, self._trainer.strategy.root_device):
                state["on_host"] = names
        return states

    def load_state_dict(self, state: dict[str, EntryState]) -> None:
        self.clear()
        for key, saved in state.items():
            if entry := self._add_placeholder(key, Options(**saved["meta"])):
                values = {name: value for name, value in saved.items() if name not in ("meta", "on_host")}
                vars(entry).update(placed(values, saved.get("on_host", []), self._trainer.strategy.root_device))

    def active_options(self) -> dict[str, Options]:
        return {key: entry.meta for key, entry in self.items() if not entry.has_reset and entry.shared}

    def align(self, every_ranks_options: list[dict[str, Options]]) -> None:
        """Hold the same entries in the same order as all ranks, as reducing needs, even after no batch at all."""
        had_no_batch = not any(meta.dataloader_idx == self.dataloader_idx for meta in self.active_options().values())
        for options in every_ranks_options:
            for key, meta in options.items():
                entry = self.pop(key, None)
                if entry is not None:
                    self[key] = entry
                if (entry is None or entry.has_reset) and (meta.sync or meta.metric_attribute or had_no_batch):
                    self._add_placeholder(key, meta)

    def _add_placeholder(self, key: str, meta: Options) -> Entry | None:
        metric = None
        if meta.metric_attribute is not None:
            metric = dict(self._trainer.lightning_module.named_modules()).get(meta.metric_attribute)
            if not isinstance(metric, Metric):
                return None
        entry = self[key] = Entry(meta, metric)
        entry.is_placeholder = True
        return entry

    def _entry(self, key: str, meta: Options) -> Entry:
        entry = self.get(key)
        if entry is None or (entry.meta is not meta and entry.meta != meta):
            if not meta.on_step and not meta.on_epoch:
                raise MisconfigurationException("`self.log(on_step=False, on_epoch=False)` is not useful.")
            if entry is not None and not entry.is_placeholder:
                raise MisconfigurationException(
                    f"You called `self.log({meta.name}, ...)` twice in `{meta.fx}` with different arguments. This is "
                    "not allowed"
                )
            earlier, entry = entry, Entry(meta)
            if earlier is not None and earlier.meta.reduction == meta.reduction:
                entry.total, entry.weight = earlier.total, earlier.weight
            self[key] = entry
        entry.is_placeholder = False
        return entry

    def _weight(self, batch_size: int | None) -> int:
        if batch_size is not None:
            return batch_size
        if self.batch_size is None and self.batch is not None:
            self.batch_size = _rows_in(self.batch)
        return 1 if self.batch_size is None else self.batch_size

    def _step_value(self, entry: Entry, value: torch.Tensor) -> torch.Tensor:
        reduction = entry.meta.reduction
        if not self.loss_weight:
            value = torch.full_like(value, NEUTRAL[reduction])
        return self._over_ranks(entry, value * self.loss_weight if reduction == "mean" else value, reduction)

    def _epoch_value(self, entry: Entry) -> torch.Tensor | None:
        if entry.computed is None:
            entry.computed = self._reduced(entry) if entry.metric is None else entry.metric.compute()
        return entry.computed

    def _reduced(self, entry: Entry) -> torch.Tensor:
        meta, total, weight = entry.meta, entry.total, entry.weight
        if total is None:
            total = torch.tensor(NEUTRAL[meta.reduction], device=self._trainer.strategy.root_device)
        if not meta.sync:
            if self._trainer.world_size > 1:
                _warnings.warn(
                    f"It is recommended to use `self.log({meta.name!r}, ..., sync_dist=True)` when logging on epoch "
                    "level in distributed setting to accumulate the metric across devices.",
                    category=PossibleUserWarning,
                )
            return total / weight if meta.reduction == "mean" else total.clone()
        # One type for all ranks, since a rank without batches cannot know the others'.
        wide = torch.float32 if total.device.type in ("mps", "xla") else torch.float64
        if meta.reduction != "mean":
            return self._over_ranks(entry, total.to(wide), meta.reduction).to(total.dtype)
        sums = torch.stack([total.to(wide), torch.as_tensor(weight, dtype=wide, device=total.device).reshape(())])
        sums = self._over_ranks(entry, sums, "sum")
        return (sums[0] / sums[1]).to(total.dtype)

    def _over_ranks(self, entry: Entry, value: torch.Tensor, reduction: str) -> torch.Tensor:
        # NCCL takes no CPU tensor, and a rank without batches cannot know where the others' values are.
        strategy = self._trainer.strategy
        moves = entry.group is None and isinstance(
            strategy, (pl.strategies.DDPStrategy, pl.strategies.ModelParallelStrategy)
        )
        copy = value.to(strategy.root_device if moves else value.device, copy=True)
        return strategy.reduce(copy, group=entry.group, reduce_op=reduction)


# Logging inside a compiled step must not be traced. torch 2.0 has no such switch.
if hasattr(torch, "compiler"):
    Results.log = torch.compiler.disable(Results.log)  # type: ignore[method-assign]


@lru_cache(maxsize=4096)
def _key_and_options(*fields: Any) -> tuple[str, Options]:
    """From the fields of `Options` as `log` got them."""
    meta = Options(*fields)
    suffix = f".{meta.dataloader_idx}" if meta.add_dataloader_idx and meta.dataloader_idx is not None else ""
    return f"{meta.fx}.{meta.name}{suffix}", meta._replace(fx=meta.fx + suffix, reduction=_reduction(meta.reduction))


def _reduction(reduce_fx: object) -> str:
    if reduction := _REDUCTIONS.get(reduce_fx.lower() if isinstance(reduce_fx, str) else reduce_fx):
        return reduction
    raise MisconfigurationException(
        "Only `self.log(..., reduce_fx={min,max,mean,sum})` are supported. If you need a custom reduction, please log "
        f"a `torchmetrics.Metric` instance instead. Found: {reduce_fx}"
    )


def _as_float(value: torch.Tensor, meta: Options) -> torch.Tensor:
    if value.dtype in (torch.float32, torch.float64):
        return value
    dtype = torch.float64 if torch.get_default_dtype() == torch.float64 else torch.float32
    if not value.is_floating_point():
        _warnings.warn(
            f"You called `self.log({meta.name!r}, ...)` in your `{meta.fx}` but the value needs to be floating to be "
            f"reduced. Converting it to {dtype}. Convert it yourself to silence this warning."
        )
    return value.to(dtype)


def _rows_in(batch: Any) -> int:
    """Lightning's count, found sooner for the usual flat batch of tensors."""
    members = batch.values() if type(batch) is dict else batch if type(batch) in (list, tuple) else [batch]
    rows = {member.shape[0] if type(member) is torch.Tensor and member.ndim else 0 for member in members}
    return rows.pop() if len(rows) == 1 and 0 not in rows else extract_batch_size(batch)
