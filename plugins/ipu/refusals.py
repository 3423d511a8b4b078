"""Checks for settings, hooks and batches that cannot work with host batches, or on an IPU."""

import numpy as np

from restrike.compat.callbacks import all_callbacks
from restrike.compat.lightning import (
    MisconfigurationException,
    is_overridden,
    pl,
    rank_zero_warn,
    takes_dataloader_iter,
)
from restrike.plugins.ipu.batches import is_sample_list, is_value_list, row_counts, tree_leaves, tree_map
from restrike.plugins.ipu.layout import Layout

_STEPS = {
    "fit": ("training_step", "validation_step"),
    "validate": ("validation_step",),
    "test": ("test_step",),
    "predict": ("predict_step",),
}
_HOST_HINT = 'or use IPUPlugin(executor="host")'


def refuse_for_any_executor(trainer: pl.Trainer, layout: Layout) -> None:
    module = trainer.lightning_module
    assert trainer.state.fn is not None
    for name in _STEPS[trainer.state.fn.value]:
        if takes_dataloader_iter(getattr(module, name)):
            raise MisconfigurationException(
                f"`{name}` takes `dataloader_iter`, but IPUPlugin hands it each micro-batch. Take `batch` instead."
            )
    if trainer.state.fn != "fit":
        return
    if not module.automatic_optimization:
        raise MisconfigurationException(
            "automatic_optimization=False cannot work with IPUPlugin, which makes the updates itself, with one "
            "optimizer. Return the loss from `training_step`."
        )
    for hook in _overridden(module, "optimizer_step", "optimizer_zero_grad"):
        raise MisconfigurationException(
            f"`{hook}` would never be called, since IPUPlugin makes the updates itself. Remove it; for a warm-up, "
            "use a scheduler."
        )
    schedulers = (pl.callbacks.GradientAccumulationScheduler, pl.callbacks.StochasticWeightAveraging)
    for name in _callbacks(trainer, schedulers):
        raise MisconfigurationException(
            f"{name} changes accumulate_grad_batches, which is fixed in the size of a host batch. Remove that callback."
        )
    if _callbacks(trainer, (pl.callbacks.LearningRateFinder,)) and layout.device_iterations * layout.accumulation > 1:
        raise MisconfigurationException(
            "Lightning's learning-rate finder counts on one update for each batch. Run it with device_iterations=1 "
            "and accumulate_grad_batches=1."
        )
    _warn_of_uncalled_hooks(trainer, "on_before_zero_grad")


def refuse_for_ipus(trainer: pl.Trainer) -> None:
    if trainer.precision not in ("32-true", "16-true"):
        raise MisconfigurationException(
            f'An IPU cannot compute with precision={trainer.precision!r}. Pass "32-true" or "16-true", {_HOST_HINT}.'
        )
    if trainer.state.fn != "fit":
        return
    if trainer.gradient_clip_val and trainer.gradient_clip_algorithm == "value":
        raise MisconfigurationException(
            f'An IPU clips gradients only by norm. Pass gradient_clip_algorithm="norm", {_HOST_HINT}.'
        )
    for hook in _overridden(trainer.lightning_module, "backward", "configure_gradient_clipping"):
        raise MisconfigurationException(
            f"`{hook}` would never be called, since gradients stay on the IPU. Remove it, {_HOST_HINT}."
        )
    for name in _callbacks(trainer, (pl.callbacks.BaseFinetuning, pl.callbacks.ModelPruning)):
        raise MisconfigurationException(
            f"{name} changes the model while it trains, but an IPU compiles it once. Remove it, {_HOST_HINT}."
        )
    _warn_of_uncalled_hooks(trainer, "on_before_backward", "on_after_backward", "on_before_optimizer_step")


def check_rows(batch: object, rows: int, *, may_be_short: bool) -> None:
    """Check that each first dimension is the loader's `rows`. Splitting along any other would garble the batch."""

    def refuse_list(value: object) -> None:
        if is_sample_list(value, rows):
            raise TypeError(
                f"The batch holds a {type(value).__name__} with a member for each of its {rows} samples, which cannot "
                "be cut into micro-batches. Pad and stack them into tensors whose first dimension is the rows."
            )

    counts = set(row_counts(batch))
    if may_be_short and len(counts) == 1 and max(counts) < rows:
        return
    tree_map(refuse_list, batch, is_leaf=lambda value: is_sample_list(value, rows))
    if any(count % rows for count in counts):
        rank_zero_warn(
            f"A host batch of up to {rows} samples holds members of another length. IPUPlugin cuts each along its "
            "first dimension, so make sure that this is the rows: with `pad_sequence`, pass batch_first=True."
        )


def refuse_untraceable_batch(batch: object, step_name: str) -> None:
    for leaf in tree_leaves(batch):
        if is_value_list(leaf) or isinstance(leaf, np.ndarray):
            raise TypeError(
                f"The batch for `{step_name}` holds a {type(leaf).__name__} of {type(leaf[0]).__name__}, which an IPU "
                "would compile in as a constant. Make it a tensor, or take it out in `on_before_batch_transfer`."
            )


def _overridden(module: pl.LightningModule, *hooks: str) -> list[str]:
    return [hook for hook in hooks if is_overridden(hook, module)]


def _callbacks(trainer: pl.Trainer, kinds: tuple[type, ...]) -> list[str]:
    return [type(callback).__name__ for callback in all_callbacks(trainer) if isinstance(callback, kinds)]


def _warn_of_uncalled_hooks(trainer: pl.Trainer, *hooks: str) -> None:
    for owner in (trainer.lightning_module, *all_callbacks(trainer)):
        base = pl.Callback if isinstance(owner, pl.Callback) else pl.LightningModule
        for hook in hooks:
            if is_overridden(hook, owner, base):
                rank_zero_warn(f"{type(owner).__name__}.{hook} is never called, since IPUPlugin makes the updates.")
