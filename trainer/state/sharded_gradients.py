"""Half-accumulated gradients where the parameters are divided among the ranks."""

import torch

from restrike.compat.fit_loop import FitFacade
from restrike.data.errors import warn_resume
from restrike.plugins.fsdp.sharded import ShardedPlugin
from restrike.state.module import Gradients, has_sharded_gradients, hides_gradients


class ShardedGradients(Gradients):
    """They are averaged over the ranks after every batch, so they mean the same to any plugin and number of ranks."""

    def state_dict(self) -> dict[str, torch.Tensor]:
        strategy = self.trainer.strategy
        if not has_sharded_gradients(strategy):
            return {}
        if has_unsaved_gradients(self.fit.facade):
            cure = "leave gradient synchronisation on" if isinstance(strategy, ShardedPlugin) else 'use "fsdp2"'
            warn_resume(
                f"This checkpoint lacks the gradients that {type(strategy).__name__} has accumulated since the last "
                "update, so a run that resumes from it would not train on those batches. Save after an update, as "
                f"ModelCheckpoint(every_n_train_steps=...) does, or {cure}."
            )
        if hides_gradients(strategy) or not self._are_in_use():
            return {}
        parameters = self.trainer.lightning_module.named_parameters()
        return {name: parameter.grad for name, parameter in parameters if parameter.grad is not None}

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        if state:  # else the other row may have some
            super().load_state_dict(state)


def has_unsaved_gradients(facade: FitFacade) -> bool:
    """Whether a checkpoint would now lose the batches since the last update."""
    trainer, strategy = facade.trainer, facade.trainer.strategy
    if isinstance(strategy, ShardedPlugin):
        return strategy.has_unreduced_gradients
    if not hides_gradients(strategy):
        return False
    # DeepSpeed's engine counts for itself, and on across the end of an epoch.
    batches = getattr(strategy.model, "micro_steps", None)
    return facade.accumulating if batches is None else bool(batches % trainer.accumulate_grad_batches)
