"""One of the module's four steps, as both executors call it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from restrike.compat.lightning import MisconfigurationException, is_param_in_hook_signature, pl, results_of


@dataclass(frozen=True)
class Step:
    module: pl.LightningModule
    name: str
    loader: tuple[int, ...] = ()  # holds `dataloader_idx`, if the step is given one

    @property
    def key(self) -> str:
        return "/".join(map(str, (self.name, *self.loader)))

    @property
    def is_training(self) -> bool:
        return self.name == "training_step"

    @cached_property
    def takes_batch_idx(self) -> bool:
        return is_param_in_hook_signature(getattr(self.module, self.name), "batch_idx", min_args=2)

    def __call__(self, micro_batch: object, batch_idx: int | torch.Tensor) -> Any:
        """A training step's output comes back as a dict with a `loss`."""
        number = (batch_idx,) if self.takes_batch_idx else ()
        output = getattr(self.module, self.name)(micro_batch, *number, *self.loader)
        if not self.is_training:
            return output
        outputs = dict(output) if isinstance(output, Mapping) else {"loss": output}
        if not isinstance(outputs.get("loss"), torch.Tensor):
            raise MisconfigurationException(
                f"`training_step` returned {output!r}, but an IPU cannot skip a micro-batch. Return the loss, or a "
                "dict with a 'loss'."
            )
        return outputs

    @contextmanager
    def logging_for(self, micro_batch: object) -> Iterator[None]:
        """Make `self.log` weigh means by the rows of this micro-batch, not of the host batch."""
        results = results_of(self.module.trainer)
        if results is None:
            yield
            return
        host_batch, results.batch, results.batch_size = results.batch, micro_batch, None
        try:
            yield
        finally:
            results.batch, results.batch_size = host_batch, None
