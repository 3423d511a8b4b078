"""A module whose parameters, loss and optimizer are JAX's, and whose hooks are Lightning's."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import torch

from restrike.accelerators import CPUAccelerator
from restrike.compat.install import install_checkpoint_io, install_hardware
from restrike.compat.lightning import MisconfigurationException, pl
from restrike.compat.results import Results
from restrike.plugins.jax import JaxPlugin, trees
from restrike.plugins.jax.devices import devices_for
from restrike.plugins.jax.steps import Report, rows_in

if TYPE_CHECKING:
    from restrike.trainer import Trainer

_HOOKS = {"train": "training_step", "val": "validation_step", "test": "test_step"}
# Values are fetched and summed for many steps at once. The bar can show no run before it is whole.
_RUN_SECONDS = 0.1
_INSTEAD = {
    **dict.fromkeys(_HOOKS.values(), "loss(self, params, batch, key)"),
    "predict_step": "forward(self, params, batch)",
}


class JaxModule(pl.LightningModule):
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
        self._key_data, self._key_impl = jax.random.key_data(key), jax.random.key_impl(key)
        self._reports: _RunOfReports | None = None
        self._is_traced = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for step, instead in _INSTEAD.items():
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

    def training_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        """Lightning insists that the steps exist. `JaxPlugin` runs them."""
        raise TypeError("Only restrike.Trainer can run a JaxModule. Use it in place of Lightning's.")

    validation_step = test_step = training_step

    def val_dataloader(self) -> Any:
        return []  # so that Lightning does not warn of a validation step that the user never wrote

    def log(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        """As Lightning's, from a hook. A JAX scalar is waited for."""
        if isinstance(value, jax.core.Tracer):
            raise TypeError(f"self.log({name!r}, ...) cannot work inside jit. Return (loss, {{{name!r}: value}}).")
        results = None if self._trainer is None else self._trainer._results
        if results is not None and results.batch is not None and results.batch_size is None:
            results.batch_size = rows_in(results.batch)  # Lightning can count the rows of tensors only
        super().log(name, value.item() if isinstance(value, jax.Array) else value, *args, **kwargs)

    def _trace(self, function: Callable[..., Any], *args: Any) -> Any:
        self._is_traced = True
        try:
            return function(*args)
        finally:
            self._is_traced = False

    def _unless_traced(self, name: str, counter: int) -> int:
        if self._is_traced:  # a resumed run would compile in another value than the unbroken one
            raise TypeError(
                f"self.{name} cannot work inside jit, where it would stay {counter} for good. Put it in the batch: "
                f"return {{**batch, {name!r}: self.{name}}} from `on_before_batch_transfer`."
            )
        return counter

    def _choose_plugin(self, trainer: "Trainer") -> None:
        self._reports = None
        flags, plugin = trainer._hardware_flags, trainer.strategy
        if not isinstance(plugin, JaxPlugin):
            if flags["strategy"] != "auto":
                given = flags["strategy"] if isinstance(flags["strategy"], str) else type(plugin).__name__
                raise MisconfigurationException(
                    f"strategy={given!r} cannot run a JaxModule. Leave it out: JaxPlugin splits each batch among the "
                    "devices."
                )
            plugin = JaxPlugin()
        plugin.devices = plugin.devices or devices_for(flags["accelerator"], flags["devices"])
        accelerator = CPUAccelerator()  # torch has no business on JAX's devices
        accelerator.training_type_plugin = plugin
        install_hardware(trainer, accelerator, plugin)
        install_checkpoint_io(trainer, trainer._files)

    def _log_later(self, stage: str, report: Report) -> None:
        if self._reports is None or not self._reports.extend(report):
            self._reports = _RunOfReports(stage, report)
            self.trainer.fit_loop.logs.log_later(self._reports)  # type: ignore[attr-defined]

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update(trees.to_tensors(self.params, f"{prefix}params"))

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        root = f"{prefix}params"
        names = trees.named_leaves(self.params, root)
        missing_keys += [name for name in names if name not in state_dict]
        if changes := trees.shape_changes(state_dict, self.params, root):
            error_msgs += changes
        else:
            self.params = trees.from_tensors(state_dict, self.params, root)
        rest = {name: value for name, value in state_dict.items() if name not in names}
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)


class _RunOfReports:
    """The values of consecutive steps, which the devices may still be computing."""

    def __init__(self, stage: str, first: Report) -> None:
        self._stage, self._names, self._packed = stage, set(first.values), [first.packed]
        self._open_until = time.monotonic() + _RUN_SECONDS

    def extend(self, report: Report) -> bool:
        """Whether `report` could still join."""
        joins = bool(self._packed) and time.monotonic() < self._open_until and report.values.keys() == self._names
        if joins:
            self._packed.append(report.packed)
        return joins

    def is_ready(self) -> bool:
        return self._packed[-1].is_ready()

    def log_to(self, results: Results) -> None:
        """As one `log` for each step would, to the bit, so that it does not matter where runs begin and end."""
        *columns, rows = np.stack([np.asarray(packed) for packed in self._packed], axis=1)
        self._packed, hook, training = [], _HOOKS[self._stage], self._stage == "train"
        for name, column in zip(sorted(self._names), columns, strict=True):
            label, shown = f"{self._stage}_{name}", name == "loss" or not training
            results.log(hook, label, torch.tensor(column[0]), shown, on_step=training, batch_size=int(rows[0]))
            entry = results[
                f"{hook}.{label}" + ("" if results.dataloader_idx is None else f".{results.dataloader_idx}")
            ]
            with np.errstate(all="ignore"):  # torch is silent about a loss that diverges
                terms = np.append(np.asarray(entry.total), (column * rows)[1:])
                entry.total = torch.tensor(np.add.accumulate(terms)[-1])
            entry.weight += int(rows[1:].sum(dtype=np.int64))
            if training:
                entry.latest = torch.tensor(column[-1])
