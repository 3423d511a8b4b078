"""The part of the facade that deals with `self.log`: Lightning's running values, made saveable."""

import copy
from typing import Any

import torch
from torchmetrics import Metric

from restrike import _lightning

_META = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "add_dataloader_idx", "dataloader_idx")
_VIEWS = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")


class Results(_lightning.StockResults):
    """The values logged in one stage."""

    def __init__(self, training: bool) -> None:
        super().__init__(training)
        self._restored: set[str] = set()

    def log(self, fx: str, name: str, value: Any, **options: Any) -> None:  # type: ignore[override]
        earlier = None
        if self._restored:
            # Not all of a call's options can be saved, so a restored entry gives way to the first new one.
            indexed = options.get("add_dataloader_idx", True) and self.dataloader_idx is not None
            key = f"{fx}.{name}.{self.dataloader_idx}" if indexed else f"{fx}.{name}"
            if key in self._restored:
                self._restored.remove(key)
                earlier = self.pop(key)
        super().log(fx, name, value, **options)
        if earlier is not None:
            _carry_over(earlier, self[key])

    def state_dict(self) -> dict[str, Any]:
        return {key: _entry_state(entry) for key, entry in self.items() if not entry.has_reset}

    def load_state_dict(self, state: dict[str, Any], trainer: _lightning.pl.Trainer) -> None:
        self.clear()
        modules = dict(trainer.lightning_module.named_modules())
        for key, saved in state.items():
            is_tensor = saved["metric_attribute"] is None
            if is_tensor or isinstance(modules.get(saved["metric_attribute"]), Metric):
                self[key] = _entry_from(saved, modules.get(saved["metric_attribute"]), trainer)
        self._restored = set(self)


def _entry_state(entry: Any) -> dict[str, Any]:
    meta = entry.meta
    return {
        "meta": {name: getattr(meta, name) for name in _META},
        "reduction": meta.reduce_fx.__name__,
        "sync": meta.sync.should,
        "rank_zero_only": meta.sync.rank_zero_only,
        "metric_attribute": None if entry.is_tensor else meta.metric_attribute,
        "value": entry.value.detach().clone() if entry.is_tensor else None,
        "weight": copy.copy(getattr(entry, "cumulated_batch_size", None)),
        "latest": entry._forward_cache if isinstance(entry._forward_cache, torch.Tensor) else None,
        "computed": entry._computed,
    }


def _entry_from(saved: dict[str, Any], metric: Any, trainer: _lightning.pl.Trainer) -> Any:
    meta = _lightning.ResultMetadata(
        **saved["meta"], reduce_fx=saved["reduction"], metric_attribute=saved["metric_attribute"]
    )
    meta.sync = _lightning.ResultSync(trainer.strategy.reduce, saved["sync"], saved["rank_zero_only"])
    entry: Any = _lightning.ResultMetric(meta, is_tensor=metric is None)
    entry._forward_cache, entry._computed, entry._update_count = saved["latest"], saved["computed"], 1
    if metric is not None:
        entry.value = metric
        return entry
    entry.value = saved["value"]
    if saved["weight"] is not None:
        entry.cumulated_batch_size = saved["weight"]
    return entry.to(trainer.strategy.root_device)


def _carry_over(earlier: Any, entry: Any) -> None:
    """Add an epoch's restored part to the entry that has just taken its first value."""
    meta = entry.meta
    same_sum = earlier.meta.on_epoch and meta.on_epoch and earlier.meta.reduce_fx.__name__ == meta.reduce_fx.__name__
    if not (entry.is_tensor and earlier.is_tensor and same_sum):
        return
    total = earlier.value.to(entry.value.device)
    extreme = meta.is_max_reduction or meta.is_min_reduction
    entry.value = meta.reduce_fx(total, entry.value) if extreme else total + entry.value
    if meta.is_mean_reduction:
        entry.cumulated_batch_size = earlier.cumulated_batch_size.to(total.device) + entry.cumulated_batch_size


class Logs(_lightning.StockLoggerConnector):
    @property
    def should_update_logs(self) -> bool:
        trainer, steps = self.trainer, self.trainer.fit_loop.epoch_loop
        updates = getattr(steps, "plugin_updates", None) or 1
        if updates > 1 and trainer.training and trainer.log_every_n_steps:  # type: ignore[attr-defined]
            # Several updates in one batch can jump across a multiple.
            stepped_over = (steps._batches_that_stepped + 1) % trainer.log_every_n_steps < updates  # type: ignore[attr-defined]
            return stepped_over or trainer.should_stop
        return super().should_update_logs

    def leave_last_loader(self) -> None:
        self.epoch_end_reached()
        self._evaluation_epoch_end()

    def return_to_training(self) -> None:
        self._first_loop_iter = False

    def state_dict(self) -> dict[str, Any]:
        return {
            "training": self._results(training=True).state_dict(),
            "validation": self._results(training=False).state_dict(),
            "views": {name: dict(getattr(self, name)) for name in _VIEWS},
            "first_batch": self._first_loop_iter,
            "hook": self._current_fx,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._results(training=True).load_state_dict(state["training"], self.trainer)
        self._results(training=False).load_state_dict(state["validation"], self.trainer)
        for name, view in state["views"].items():
            setattr(self, name, _lightning.move_data_to_device(dict(view), self.trainer.strategy.root_device))
        self._first_loop_iter, self._current_fx = state["first_batch"], state["hook"]

    def _results(self, *, training: bool) -> Results:
        epochs = self.trainer.fit_loop.epoch_loop
        return epochs._results if training else epochs.val_loop._results  # type: ignore[return-value]
