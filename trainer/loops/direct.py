"""The optimization step without the layers between Lightning's module, strategy and precision plugin.

Where nobody has overridden any of them, all that they do is call a few hooks, and they cost more than a small model.
"""

from collections.abc import Callable

import torch

from restrike.compat.lightning import pl
from restrike.loops.hooks import Event, Listener, is_profiled

_LAYERS: dict[type, tuple[str, ...]] = {
    pl.LightningModule: ("optimizer_step", "backward", "configure_gradient_clipping", "clip_gradients"),
    pl.strategies.Strategy: ("training_step", "backward", "pre_backward", "post_backward", "optimizer_step"),
    pl.plugins.Precision: (
        "train_step_context",
        "forward_context",
        "pre_backward",
        "backward",
        "post_backward",
        "optimizer_step",
    ),
}
# Taken now, so that a method patched onto a base class later counts as an override.
_STOCK = {base: {name: getattr(base, name) for name in names} for base, names in _LAYERS.items()}


def can_go_direct(trainer: pl.Trainer) -> bool:
    strategy, module = trainer.strategy, trainer.lightning_module
    owners = (module, strategy, strategy.precision_plugin)
    return (
        not is_profiled(trainer)
        and strategy.model is module
        and type(strategy.precision_plugin) is pl.plugins.Precision
        and all(
            getattr(getattr(owner, name), "__func__", None) is function
            for owner, functions in zip(owners, _STOCK.values(), strict=True)
            for name, function in functions.items()
        )
    )


class DirectStep:
    """Each method takes the arguments of the hook that it stands in for."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer = trainer
        module = trainer.lightning_module
        self.training_step = Event(trainer, "training_step", "module")
        # Looked up for each batch, since a hook of that very batch may swap it.
        self.training_step.listeners = [Listener(module, lambda *arguments: module.training_step(*arguments))]
        self._before_backward = Event(trainer, "on_before_backward")
        self._after_backward = Event(trainer, "on_after_backward")
        self._before_optimizer_step = Event(trainer, "on_before_optimizer_step")
        self._clip = Event(trainer, "configure_gradient_clipping", "module")

    def backward(self, loss: torch.Tensor, optimizer: torch.optim.Optimizer) -> None:
        self._before_backward(loss)
        loss.backward()
        self._after_backward()

    def optimizer_step(
        self, epoch: int, batch_idx: int, wrapped: pl.core.optimizer.LightningOptimizer, closure: Callable[[], object]
    ) -> None:
        trainer, optimizer = self._trainer, wrapped.optimizer

        def closure_and_clipping() -> object:
            loss = closure()
            self._before_optimizer_step(optimizer)
            if trainer.gradient_clip_val:
                self._clip(optimizer, trainer.gradient_clip_val, trainer.gradient_clip_algorithm)
            return loss

        optimizer.step(closure=closure_and_clipping)  # type: ignore[arg-type]
