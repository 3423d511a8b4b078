"""A module whose parameters, loss and optimizer are JAX's, and whose hooks are Lightning's."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import torch

from restrike.compat.lightning import MisconfigurationException, pl
from restrike.compat.plugins import ModuleWithExtraTensors, module_results
from restrike.plugins.jax import JaxPlugin, trees
from restrike.plugins.jax.devices import devices_for
from restrike.plugins.jax.plugin import ModuleState
from restrike.plugins.jax.steps import rows_in

_REPLACED_STEPS = {
    **dict.fromkeys(("training_step", "validation_step", "test_step"), "loss(self, params, batch, key)"),
    "predict_step": "forward(self, params, batch)",
}


class JaxModule(ModuleWithExtraTensors):
    """Give it parameters, and define `loss` and `configure_optimizers`, which returns an optax optimizer.

        class Line(JaxModule):
            def loss(self, params, batch, key):
                error = params["slope"] * batch["x"] - batch["y"]
                return error**2, {"distance": abs(error)}

            def configure_optimizers(self):
                return optax.adam(0.1)

        Trainer(max_epochs=3).fit(Line({"slope": 0.0}), pipeline)

    For `Trainer.predict`, also define `forward(self, params, batch)`.

    Args:
        params: Any pytree of arrays. Each step replaces `self.params` and reuses the memory of the old ones.
        key: Where the steps' random keys come from. `jax.random.key(0)` by default.
    """

    def __init__(self, params: Any, key: jax.Array | None = None) -> None:
        super().__init__()
        for name, leaf in trees.named_leaves(params, "params").items():
            if not isinstance(leaf, jax.Array | np.ndarray | np.generic | float):
                raise TypeError(f"{name} is a {type(leaf).__name__}. Pass a pytree of arrays or floats as params.")
        if key is not None and not isinstance(key, jax.Array):
            raise TypeError(f"key={key!r} is not a JAX key. Pass jax.random.key(seed).")
        self.params = params
        key = jax.random.key(0) if key is None else key
        self._restrike_state = ModuleState(jax.random.key_data(key), jax.random.key_impl(key))

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        for step, instead in _REPLACED_STEPS.items():
            if step in vars(cls):
                raise TypeError(f"{cls.__name__} defines `{step}`, which a JaxModule never calls. Define `{instead}`.")

    @property
    def current_epoch(self) -> int:
        return self._unless_traced("current_epoch", super().current_epoch)

    @property
    def global_step(self) -> int:
        return self._unless_traced("global_step", super().global_step)

    def loss(self, params: Any, batch: Any, key: jax.Array | None) -> Any:
        """The loss, or `(loss, metrics)`, or `(loss, metrics, new entries of params)`. It is jitted.

        The loss and each metric is a scalar, or has a value for each row, of which the real rows' mean is taken.
        `key` is new in every training step, and None in validation and testing.
        """
        raise NotImplementedError(f"{type(self).__name__} has no loss. Define `loss(self, params, batch, key)`.")

    def training_step(self, batch: object, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        """Lightning requires the step methods, but `JaxPlugin` never calls them."""
        raise TypeError("Only restrike.Trainer can run a JaxModule. Use it in place of Lightning's.")

    validation_step = test_step = training_step

    def val_dataloader(self) -> object:
        return []  # so that Lightning does not warn of a validation step that the user never wrote

    def log(self, name: str, value: object, *args: object, **kwargs: object) -> None:
        """Lightning's `log`, for use in hooks. It also takes a JAX scalar, and waits for its value."""
        if isinstance(value, jax.core.Tracer):
            raise TypeError(f"self.log({name!r}, ...) cannot work inside jit. Return (loss, {{{name!r}: value}}).")
        results = module_results(self)
        if results is not None and results.batch is not None and results.batch_size is None:
            results.batch_size = rows_in(results.batch)  # Lightning can count the rows of tensors only
        log: Callable[..., None] = super().log
        log(name, value.item() if isinstance(value, jax.Array) else value, *args, **kwargs)

    # The Trainer and the plugin use the next four. The prefix keeps them apart from a subclass's own names.
    @property
    def restrike_state(self) -> ModuleState:
        return self._restrike_state

    def restrike_plugin(self, plugin: pl.strategies.Strategy, flags: Mapping[str, Any]) -> JaxPlugin:
        """The plugin to run this module, given the Trainer's present one and its hardware flags."""
        if not isinstance(plugin, JaxPlugin):
            if flags["strategy"] != "auto":
                given = flags["strategy"] if isinstance(flags["strategy"], str) else type(plugin).__name__
                raise MisconfigurationException(
                    f"strategy={given!r} cannot run a JaxModule. Leave it out: JaxPlugin splits each batch among the "
                    "devices."
                )
            plugin = JaxPlugin()
        plugin.devices = plugin.devices or devices_for(flags["accelerator"], flags["devices"])
        self._restrike_state = replace(self._restrike_state)  # the run must not advance the key of a shallow copy
        return plugin

    def restrike_save_tensors(self, prefix: str) -> dict[str, torch.Tensor]:
        return trees.to_tensors(self.params, f"{prefix}params")

    def restrike_load_tensors(self, state: dict[str, torch.Tensor], prefix: str, errors: list[str]) -> list[str]:
        root = f"{prefix}params"
        if changes := trees.shape_changes(state, self.params, root):
            errors.extend(changes)
        else:
            self.params = trees.from_tensors(state, self.params, root)
        return list(trees.named_leaves(self.params, root))

    def _unless_traced(self, name: str, counter: int) -> int:
        if self._restrike_state.is_tracing:  # a resumed run would compile in another value than the unbroken one
            raise TypeError(
                f"self.{name} cannot work inside jit, where it would stay {counter} for good. Put it in the batch: "
                f"return {{**batch, {name!r}: self.{name}}} from `on_before_batch_transfer`."
            )
        return counter
