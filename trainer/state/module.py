"""What training leaves on the module that its `state_dict` does not hold."""

import torch

from restrike.compat.fit_loop import FitFacade
from restrike.compat.lightning import is_overridden, pl, takes_dataloader_iter
from restrike.data.errors import warn_resume
from restrike.plugins.tensors import laid_out_as
from restrike.state import spool
from restrike.state.component import Component
from restrike.state.fit_state import FitState

MAX_GRADIENT_BYTES_ON_SIGNAL = 8 * 2**30  # of the other ranks. More would take longer than a scheduler allows.
_CLEARING_HOOKS = ("optimizer_step", "optimizer_zero_grad")
_SHARDING_STRATEGIES = ("FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy")


class Gradients(Component[dict[str, torch.Tensor]]):
    """The gradients that a later update may still use."""

    reshard_only_reads = True

    def state_dict(self) -> dict[str, torch.Tensor]:
        if not self._are_in_use() or has_sharded_gradients(self.trainer.strategy):
            return {}
        parameters = self.trainer.lightning_module.named_parameters()
        return {name: parameter.grad for name, parameter in parameters if parameter.grad is not None}

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        if state and hides_gradients(self.trainer.strategy):
            name = type(self.trainer.strategy).__name__
            return warn_resume(f"The checkpoint holds half-accumulated gradients, which {name} cannot take.")
        self.fit.has_saved_gradients = bool(state)
        for name, parameter in self.trainer.lightning_module.named_parameters():
            if name in state:
                saved = laid_out_as(state[name], parameter).to(parameter.device, parameter.dtype)
                # The parameter's own memory format, as autograd would have made it.
                parameter.grad = saved.clone() if saved.is_sparse else torch.empty_like(parameter).copy_(saved)

    @property
    def always_reshards(self) -> bool:
        return getattr(self.trainer.strategy, "shards_parameters", False)  # each rank takes its part of the mean

    def reshard(self, states: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        """Every rank gets the mean, which is what the next update takes."""
        names = dict.fromkeys(name for state in states for name in state)
        parts = {name: [state[name] for state in states if name in state] for name in names}
        return {name: _sum(terms) / len(states) for name, terms in parts.items()}

    def _are_in_use(self) -> bool:
        facade, module, every = self.fit.facade, self.trainer.lightning_module, self.trainer.accumulate_grad_batches
        if not module.automatic_optimization or any(is_overridden(hook, module) for hook in _CLEARING_HOOKS):
            return True  # the user decides when they are cleared
        batches = facade.batch_progress.current
        if facade.accumulating or (batches.ready > batches.processed and facade.batch_idx % every):
            return True
        # Lightning gives a step that takes the iterator the previous batch's index, and so clears its gradients late.
        return every != 1 and takes_dataloader_iter(module.training_step)


def has_too_many_gradients(facade: FitFacade) -> bool:
    """Whether a signal had better wait for the update: until then, rank 0 would have to save each rank's gradients."""
    trainer = facade.trainer
    if has_sharded_gradients(trainer.strategy) or not facade.accumulating:
        return False
    trained = (one for one in trainer.lightning_module.parameters() if one.requires_grad)
    size = sum(one.numel() * one.element_size() for one in trained if not torch.nn.parameter.is_lazy(one))
    return size * (trainer.world_size - 1) > MAX_GRADIENT_BYTES_ON_SIGNAL


def has_sharded_gradients(strategy: pl.strategies.Strategy) -> bool:
    return getattr(strategy, "shards_parameters", False) or hides_gradients(strategy)


def hides_gradients(strategy: pl.strategies.Strategy) -> bool:
    """Whether it keeps them in a form of its own, which no checkpoint holds."""
    is_stock = any(kind.__name__ in _SHARDING_STRATEGIES for kind in type(strategy).__mro__)
    return is_stock and not getattr(strategy, "shards_parameters", False)


class Modes(Component[dict[str, bool]]):
    """The `requires_grad` and `training` flags that have changed since the run started."""

    def __init__(self, fit: FitState) -> None:
        super().__init__(fit)
        self._initial = self._flags()

    def state_dict(self) -> dict[str, bool]:
        return {name: value for name, value in self._flags().items() if self._initial.get(name, value) != value}

    def load_state_dict(self, state: dict[str, bool]) -> None:
        module = self.trainer.lightning_module
        for name, parameter in module.named_parameters():
            parameter.requires_grad = state.get(f"requires_grad {name}", parameter.requires_grad)
        for name, submodule in module.named_modules():
            submodule.training = state.get(f"training {name}", submodule.training)

    def _flags(self) -> dict[str, bool]:
        module = self.trainer.lightning_module
        return {
            **{f"requires_grad {name}": parameter.requires_grad for name, parameter in module.named_parameters()},
            **{f"training {name}": submodule.training for name, submodule in module.named_modules()},
        }


def _sum(terms: list[torch.Tensor]) -> torch.Tensor:
    total = terms[0]
    for term in terms[1:]:
        total = total + term
        spool.release()  # or this rank would end up with all ranks' gradients in memory
    return total
