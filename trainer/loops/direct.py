"""The optimization step without the layers between Lightning's module, strategy and precision plugin.

Where nobody has overridden any of them, all that they do is call a few hooks, and they cost more than a small model.
"""

from collections.abc import Callable

import torch

from restrike.compat.lightning import HOOK_NAME_ATTRIBUTE, pl
from restrike.loops.hooks import Event, is_profiled, with_epoch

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
_STOCK_ZERO_GRAD = pl.LightningModule.optimizer_zero_grad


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


def zero_grad_of(trainer: pl.Trainer) -> Callable[[int, torch.optim.Optimizer], object]:
    """A function of `(batch_idx, optimizer)` that does what the module's `optimizer_zero_grad` does."""
    hook = trainer.lightning_module.optimizer_zero_grad
    if getattr(hook, "__func__", None) is _STOCK_ZERO_GRAD and not is_profiled(trainer):
        return lambda batch_idx, optimizer: optimizer.zero_grad()
    return with_epoch(trainer, "optimizer_zero_grad")


class DirectStep:
    """Each method takes the arguments of the hook that it stands in for, but for the epoch."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer, self._module = trainer, trainer.lightning_module
        self._module_attributes = vars(self._module)  # as in `Event`
        self._before_backward = Event(trainer, "on_before_backward")
        self._after_backward = Event(trainer, "on_after_backward")
        self._before_optimizer_step = Event(trainer, "on_before_optimizer_step")
        self._clip = Event(trainer, "configure_gradient_clipping", "module")

    def training_step(self, *arguments: object) -> object:
        attributes = self._module_attributes
        outer_hook, attributes[HOOK_NAME_ATTRIBUTE] = attributes[HOOK_NAME_ATTRIBUTE], "training_step"
        output = self._module.training_step(*arguments)  # looked up now, since a hook of this very batch may swap it
        attributes[HOOK_NAME_ATTRIBUTE] = outer_hook
        return output

    def backward(self, loss: torch.Tensor, optimizer: torch.optim.Optimizer) -> None:
        if self._before_backward.listeners:
            self._before_backward(loss)
        loss.backward()
        if self._after_backward.listeners:
            self._after_backward()

    def optimizer_step(
        self, batch_idx: int, wrapped: pl.core.optimizer.LightningOptimizer, closure: Callable[[], object]
    ) -> None:
        trainer, optimizer = self._trainer, wrapped.optimizer

        def closure_and_clipping() -> object:
            loss = closure()
            if self._before_optimizer_step.listeners:
                self._before_optimizer_step(optimizer)
            if trainer.gradient_clip_val:
                self._clip(optimizer, trainer.gradient_clip_val, trainer.gradient_clip_algorithm)
            return loss

        optimizer.step(closure=closure_and_clipping)  # type: ignore[arg-type]
