"""The IPU's batching in plain torch, on a CPU or a GPU."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch.optim import Optimizer

from restrike.compat.lightning import pl
from restrike.data.errors import ResumeWarning
from restrike.plugins.ipu.layout import Layout
from restrike.plugins.ipu.optimizers import NO_DEVICE_STATE
from restrike.plugins.ipu.steps import Step
from restrike.plugins.training_type import StateDict

_Output = dict[str, torch.Tensor]  # of a training step


class HostExecutor:
    """Has the same methods as `PoptorchExecutor`."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def setup(self, trainer: pl.Trainer) -> None:
        # Not cleared before an update, so that gradients restored from another plugin's checkpoint count in the first.
        for optimizer in trainer.optimizers:
            optimizer.zero_grad()

    def run(self, step: Step, batch: object, micro_batches: list[object], batch_idx: int) -> list[object]:
        if not step.is_training:
            return self.run_on_host(step, micro_batches, batch_idx)
        strategy, per_update = step.module.trainer.strategy, self._layout.accumulation * self._layout.replicas
        optimizer = strategy.optimizers[0]
        outputs: list[object] = []
        for begin in range(0, len(micro_batches), per_update):
            group = micro_batches[begin : begin + per_update]
            latest: list[_Output] = []
            strategy.optimizer_step(optimizer, partial(self._accumulate, step, group, batch_idx, latest))
            optimizer.zero_grad()
            outputs += latest
        return outputs

    def run_on_host(self, step: Step, micro_batches: list[object], batch_idx: int) -> list[object]:
        return [_forward(step, micro_batch, batch_idx) for micro_batch in micro_batches]

    def fetch_weights(self) -> None:
        """Nothing to do: the weights never leave the module."""

    def optimizer_state(self, optimizer: Optimizer) -> StateDict:
        return optimizer.state_dict()

    def load_optimizer_state(self, optimizer: Optimizer, state: StateDict) -> None:
        optimizer.load_state_dict({**state, **NO_DEVICE_STATE})

    def state_dict(self) -> StateDict:
        return {}

    def load_state_dict(self, state: StateDict) -> None:
        warnings.warn(
            'This checkpoint is from executor="poptorch". The weights, learning rates and data position carry over, '
            "but the optimizer's moments and the IPUs' random state mean nothing on the host, and start afresh.",
            ResumeWarning,
            stacklevel=2,
        )

    def teardown(self) -> None:
        """Nothing to release."""

    @torch.enable_grad()
    def _accumulate(self, step: Step, group: list[object], batch_idx: int, outputs: list[_Output]) -> torch.Tensor:
        strategy, divisor = step.module.trainer.strategy, 1 if self._layout.sums_gradients else len(group)
        if outputs:  # an optimizer such as LBFGS asks for the gradients again
            outputs.clear()
            strategy.optimizers[0].zero_grad()
        for number, micro_batch in enumerate(group):
            # Replicas never share buffers, so the module's are those of the first.
            with _keeping_buffers(step.module) if number % self._layout.replicas else nullcontext():
                output = _forward(step, micro_batch, batch_idx)
                strategy.backward(output["loss"] / divisor, strategy.optimizers[0])
            outputs.append(apply_to_collection(output, torch.Tensor, torch.Tensor.detach))
        return torch.stack([output["loss"] for output in outputs]).sum() / divisor


def _forward(step: Step, micro_batch: object, batch_idx: int) -> Any:
    with step.logging_for(micro_batch), step.module.trainer.precision_plugin.forward_context():
        return step(micro_batch, batch_idx)


@contextmanager
def _keeping_buffers(module: torch.nn.Module) -> Iterator[None]:
    before = {name: buffer.clone() for name, buffer in module.named_buffers()}
    yield
    for name, saved in before.items():
        module.get_buffer(name).detach().copy_(saved)
