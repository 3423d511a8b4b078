"""The pure functions that the plugin jits."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

Loss = Callable[[optax.Params, object, jax.Array | None], Any]
Entries = Mapping[str, object]  # new values for entries of `params`, such as batch statistics


class TrainState(NamedTuple):
    params: optax.Params
    optimizer_state: optax.OptState
    key_data: jax.Array
    gradients: optax.Updates | None  # their sum since the last update


class StepMetrics(NamedTuple):
    """The means over one batch."""

    values: dict[str, jax.Array]
    packed: jax.Array  # the values sorted by name, then the number of real rows, so that one transfer fetches all


def train_step(
    loss: Loss,
    optimizer: optax.GradientTransformation,
    clip: optax.GradientTransformation,
    key_impl: Hashable,
    state: TrainState,
    batch: object,
    accumulation: int,
    update: bool,
) -> tuple[TrainState, StepMetrics]:
    params, optimizer_state, key_data, accumulated = state
    key, step_key = jax.random.split(jax.random.wrap_key_data(key_data, impl=key_impl))

    def objective(params: optax.Params) -> tuple[jax.Array, tuple[StepMetrics, Entries]]:
        metrics, replaced = _run_loss(loss, params, batch, step_key)
        return metrics.values["loss"] / accumulation, (metrics, replaced)

    gradients, (metrics, replaced) = jax.grad(objective, has_aux=True)(params)
    if accumulated is not None:
        gradients = jax.tree.map(jnp.add, accumulated, gradients)
    if update:
        gradients, _ = clip.update(gradients, clip.init(params))
        updates, optimizer_state = optimizer.update(gradients, optimizer_state, params)
        params, gradients = optax.apply_updates(params, updates), None
    return TrainState(_with_entries(params, replaced), optimizer_state, jax.random.key_data(key), gradients), metrics


def evaluation_step(loss: Loss, params: optax.Params, batch: object) -> StepMetrics:
    return _run_loss(loss, params, batch, None)[0]


def rows_in(batch: object) -> int:
    return next((leaf.shape[0] for leaf in jax.tree.leaves(batch) if getattr(leaf, "ndim", 0)), 1)


def _run_loss(loss: Loss, params: optax.Params, batch: object, key: jax.Array | None) -> tuple[StepMetrics, Entries]:
    returned = loss(params, batch, key)
    value, *rest = returned if isinstance(returned, tuple) and returned else (returned,)
    if len(rest) > 2 or not all(isinstance(part, Mapping) for part in rest):
        raise TypeError(
            f"`loss` returned a tuple of {[type(part).__name__ for part in returned]}. Return the loss, or "
            "(loss, dict of metrics), or (loss, dict of metrics, dict of new entries for params)."
        )
    others, replaced = rest + [{}] * (2 - len(rest))
    index = batch.get("index") if isinstance(batch, Mapping) else None
    real = index >= 0 if isinstance(index, jax.Array) and index.ndim == 1 else jnp.ones(rows_in(batch), bool)
    values = {name: _mean(name, each, real) for name, each in {**others, "loss": value}.items()}
    return StepMetrics(values, jnp.stack([*(values[name] for name in sorted(values)), real.sum()])), replaced


def _mean(name: str, value: object, real: jax.Array) -> jax.Array:
    shape = jnp.shape(value) if isinstance(value, jax.Array | np.ndarray | np.number | int | float) else None
    if shape not in ((), real.shape):
        given = f"a {type(value).__name__}" if shape is None else f"an array of shape {shape}"
        raise ValueError(f"`loss` gave {given} for {name!r}. Give a scalar, or one value for each of {len(real)} rows.")
    wide = jnp.asarray(value, jnp.promote_types(jnp.result_type(value), jnp.float32))
    return wide.mean(where=real) if shape else wide


def _with_entries(params: optax.Params, replaced: Entries) -> optax.Params:
    if not replaced:
        return params
    if not isinstance(params, dict) or not params.keys() >= replaced.keys():
        raise ValueError(
            f"`loss` returned new entries {list(replaced)} that params does not have. Make params a dict that holds "
            "them, such as {'params': ..., 'batch_stats': ...}."
        )
    return jax.tree.map(lambda old, new: jnp.asarray(new, old.dtype), params, {**params, **replaced})
