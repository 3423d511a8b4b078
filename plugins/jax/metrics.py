"""Logs the metrics of many steps at once, so that no step waits for the devices."""

import time

import numpy as np
import torch

from restrike.compat.results import Results
from restrike.plugins.jax.steps import StepMetrics

_HOOKS = {"train": "training_step", "val": "validation_step", "test": "test_step"}
_GROUP_SECONDS = 0.1  # the progress bar shows a group's values only once all of them are computed


class PendingMetrics:
    """The metrics of a group of consecutive steps, which the devices may still be computing."""

    def __init__(self, stage: str, first: StepMetrics) -> None:
        self._stage, self._names, self._packed = stage, set(first.values), [first.packed]
        self._open_until = time.monotonic() + _GROUP_SECONDS

    def try_add(self, metrics: StepMetrics) -> bool:
        """Add a step, unless the group is logged already, is too old, or has other metrics."""
        fits = bool(self._packed) and time.monotonic() < self._open_until and metrics.values.keys() == self._names
        if fits:
            self._packed.append(metrics.packed)
        return fits

    def is_ready(self) -> bool:
        return self._packed[-1].is_ready()  # type: ignore[attr-defined]  # missing from JAX's stubs

    def log_to(self, results: Results) -> None:
        """Gives the same bits as one `log` for each step would, so the results do not depend on the grouping."""
        *columns, rows = np.stack([np.asarray(packed) for packed in self._packed], axis=1)
        self._packed, hook, training = [], _HOOKS[self._stage], self._stage == "train"
        suffix = "" if results.dataloader_idx is None else f".{results.dataloader_idx}"
        for name, column in zip(sorted(self._names), columns, strict=True):
            label, prog_bar = f"{self._stage}_{name}", name == "loss" or not training
            results.log(hook, label, torch.tensor(column[0]), prog_bar, on_step=training, batch_size=int(rows[0]))
            entry = results[f"{hook}.{label}{suffix}"]
            with np.errstate(all="ignore"):  # torch does not warn of a loss that diverges either
                terms = np.append(np.asarray(entry.total), (column * rows)[1:])
                entry.total = torch.tensor(np.add.accumulate(terms)[-1])
            entry.weight += int(rows[1:].sum(dtype=np.int64))
            if training:
                entry.latest = torch.tensor(column[-1])
