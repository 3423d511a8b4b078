"""Gives Lightning's `ModelParallelStrategy` the reset hooks and the resume contract."""

from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from restrike.compat.fsdp import ModelParallelBase, name_before_compiling
from restrike.compat.host_groups import host_group
from restrike.compat.lightning import TrainerFn, pl, rank_zero_warn
from restrike.data.sources import random_state
from restrike.plugins.ddp import DDPPlugin
from restrike.plugins.fsdp.sharded import ShardedPlugin, has_new_torch
from restrike.plugins.stock import combined
from restrike.plugins.tensors import is_sharded, same_layout
from restrike.plugins.training_type import StateDict


class ModelParallelPlugin(ShardedPlugin, ModelParallelBase):
    """What the Trainer turns a `ModelParallelStrategy` into. The user's `configure_model` does all the sharding."""

    stock_kinds = ("ModelParallelStrategy",)

    # Nothing is padded, so ranks may hold different numbers of rows.
    steps_alone, all_gather = False, DDPPlugin.all_gather

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    def setup_environment(self) -> None:
        with random_state.fork_rng():  # as in DDPPlugin
            super().setup_environment()
        host_group(self)  # connects, while all ranks are sure to be here
        self.note_parameters()
        mesh = self.device_mesh
        self.prepare_store(mesh["data_parallel"] if mesh["tensor_parallel"].size() == 1 else mesh)

    def setup(self, trainer: pl.Trainer) -> None:
        super().setup(trainer)
        assert self.lightning_module is not None
        self.adapt_to_shards(trainer, self.lightning_module)
        parameters = self.lightning_module.named_parameters()
        whole = [name for name, one in parameters if one.requires_grad and not is_sharded(one)]
        if whole and trainer.state.fn == TrainerFn.FITTING and self.device_mesh["data_parallel"].size() > 1:
            rank_zero_warn(
                f"`configure_model` has not sharded {whole[:5]}, so each rank trains a copy of its own, and a "
                'checkpoint has only rank 0\'s. Apply `fully_shard` to them too, or use strategy="fsdp2", which does.'
            )

    def backward(
        self, closure_loss: torch.Tensor, optimizer: Optimizer | None, *args: object, **kwargs: object
    ) -> torch.Tensor:
        loss = super().backward(closure_loss, optimizer, *args, **kwargs)
        # Sequence parallelism leaves each rank a term of a sum, which can be neither clipped nor saved as it is.
        for parameter in self._shards.values():
            if is_sharded(parameter.grad) and not same_layout(parameter.grad, parameter):
                parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
        return loss

    def lightning_module_state_dict(self) -> StateDict:
        assert self.lightning_module is not None
        state = self.lightning_module.state_dict()
        for name in list(state):  # in place, to keep the layers' versions
            state[name_before_compiling(name)] = state.pop(name)
        return state

    def optimizer_state(self, optimizer: Optimizer) -> StateDict:
        # Stock makes up a state for parameters that have none, by a step that Adam then counts.
        return pl.strategies.Strategy.optimizer_state(self, optimizer)

    def load_checkpoint(self, checkpoint_path: str | Path, *args: Any, **kwargs: Any) -> StateDict:
        return pl.strategies.Strategy.load_checkpoint(self, checkpoint_path, *args, **kwargs)


def adopt(strategy: pl.strategies.Strategy) -> None:
    """In place, since the user may hold the object. A subclass's own methods come first."""
    kind = type(strategy)
    if not issubclass(kind, pl.strategies.ModelParallelStrategy) or issubclass(kind, ShardedPlugin):
        return
    if has_new_torch():
        is_stock = kind is pl.strategies.ModelParallelStrategy
        strategy.__class__ = ModelParallelPlugin if is_stock else combined(kind, ModelParallelPlugin)
