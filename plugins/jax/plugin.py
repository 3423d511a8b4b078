"""Runs a `JaxModule`: one process, one jitted step, and each batch split among the devices."""

import time
from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, partial
from typing import Any, Protocol

import jax
import optax

from restrike.compat.lightning import MisconfigurationException, pl
from restrike.data.jax import DataIterator
from restrike.data.jax.layouts import PmapLayout
from restrike.data.sources.recipe import recipe_of, with_numpy_output
from restrike.plugins.jax import steps, trees
from restrike.plugins.jax.devices import DataParallel
from restrike.plugins.jax.metrics import PendingMetrics
from restrike.plugins.training_type import StateDict, StepResult, TrainingTypePlugin

_MIN_QUEUED, _MAX_QUEUED = 6, 30  # JAX itself blocks at 32
_MAX_PAUSE = 0.1  # seconds, so that the progress bar still moves when steps are slow


@dataclass
class ModuleState:
    """Kept on the module, so that a later run with another Trainer goes on with the same stream of keys."""

    key_data: jax.Array  # raw, since a typed key is slow to pass in and out of `jit`
    key_impl: Hashable
    is_tracing: bool = False  # while `jit` runs the module's `loss`

    def trace(self, loss: steps.Loss, params: optax.Params, batch: object, key: jax.Array | None) -> object:
        self.is_tracing = True
        try:
            return loss(params, batch, key)
        finally:
            self.is_tracing = False


class _Module(Protocol):
    params: optax.Params
    loss: steps.Loss
    restrike_state: ModuleState
    trainer: pl.Trainer
    hparams: Mapping[str, object]

    def __call__(self, params: optax.Params, batch: object) -> object: ...

    def configure_optimizers(self) -> object: ...


class JaxPlugin(TrainingTypePlugin, pl.strategies.SingleDeviceStrategy):
    """A `JaxModule` brings this plugin itself. Pass one to name its devices, or a subclass to change a reset hook.

        Trainer(plugins=[JaxPlugin(devices=jax.devices()[:2])])

    Args:
        devices: The JAX devices that share each batch. By default, those that the Trainer's flags choose.
    """

    def __init__(self, devices: Sequence[Any] | None = None) -> None:
        super().__init__("cpu")  # torch handles only logged values and checkpoints
        listed = isinstance(devices, list | tuple) and all(isinstance(device, jax.Device) for device in devices)
        if devices is not None and not (listed and 0 < len(devices) == len(set(devices))):
            raise ValueError(
                f"devices={devices!r} is not a list of distinct JAX devices. Pass one such as jax.devices()[:2], "
                "or give a count to the Trainer: Trainer(devices=2)."
            )
        self.devices = None if devices is None else list(devices)
        self._placed_params: optax.Params = None  # our own copy, which a step may donate
        self._optimizer_state: optax.OptState = None
        self._gradients: optax.Updates | None = None
        self._queued: deque[jax.Array] = deque()  # an output of each step that the devices may not have finished
        self._pending: PendingMetrics | None = None

    @property
    def updates_per_batch(self) -> Fraction:  # type: ignore[override]
        return Fraction(1, self._module.trainer.accumulate_grad_batches)

    def setup_environment(self) -> None:
        if not hasattr(type(self._module), "restrike_state"):
            raise TypeError(f"JaxPlugin runs a JaxModule, and {type(self._module).__name__} is none. Subclass that.")
        if jax.process_count() > 1:
            raise MisconfigurationException(
                f"JaxPlugin runs in one process, and JAX has {jax.process_count()}. Across processes, write the loop "
                "yourself around restrike.data.jax.data_iterator."
            )
        if (precision := self.precision_plugin.precision) != "32-true":
            raise MisconfigurationException(
                f"precision={precision!r} acts on torch alone. Leave it out, and set the types in your JAX model."
            )
        super().setup_environment()
        self._pending = None
        # Jitted anew for each run, since the module's attributes are baked in when it is traced.
        self._evaluate = jax.jit(partial(steps.evaluation_step, self._loss), out_shardings=self._layout.replicated)
        self._predict = jax.jit(lambda params, batch: self._module(params, batch))

    def setup_optimizers(self, trainer: pl.Trainer) -> None:
        _refuse_arrays_in(self._module.hparams)
        optimizer = self._module.configure_optimizers()
        if not isinstance(optimizer, optax.GradientTransformation):
            raise TypeError(
                f"`configure_optimizers` returned a {type(optimizer).__name__}. A JaxModule returns one optax "
                "optimizer, such as optax.adam(1e-3); a schedule goes in as its learning rate."
            )
        self._optimizer_state = trees.device_copy(optimizer.init(self._params()), self._layout.replicated)
        self._gradients = None
        module_state = self._module.restrike_state
        module_state.key_data = trees.device_copy(module_state.key_data, self._layout.replicated)
        self._train = jax.jit(
            partial(steps.train_step, self._loss, optimizer, _clipping(trainer), module_state.key_impl),
            static_argnums=(2, 3),
            donate_argnums=0,
            out_shardings=self._layout.replicated,
        )

    def teardown(self) -> None:
        self._placed_params = None  # the user may keep them now, so the next run must not donate them
        self._queued.clear()
        super().teardown()

    def optimize(self, batch: object, batch_idx: int) -> StepResult:
        module = self._module
        trainer, module_state = module.trainer, module.restrike_state
        accumulation = trainer.accumulate_grad_batches
        update = (batch_idx + 1) % accumulation == 0 or trainer.is_last_batch
        # As under torch, gradients left over from an epoch that ended early are dropped.
        accumulated = self._gradients if batch_idx else None
        state = steps.TrainState(self._params(), self._optimizer_state, module_state.key_data, accumulated)
        state, metrics = self._train(state, self._layout.step_input(batch), accumulation, update)
        self._placed_params, self._optimizer_state, module_state.key_data, self._gradients = state
        vars(module)["params"] = state.params  # nn.Module's __setattr__ is slow
        self._log_later("train", metrics)
        self._limit_queue(metrics)
        return StepResult(outputs=dict(metrics.values), updates=int(update))

    def validation_step(self, batch: object, *args: object, **kwargs: object) -> dict[str, jax.Array]:
        return self._evaluation_step("val", batch)

    def test_step(self, batch: object, *args: object, **kwargs: object) -> dict[str, jax.Array]:
        return self._evaluation_step("test", batch)

    def predict_step(self, batch: object, *args: object, **kwargs: object) -> object:
        return self._predict(self._params(), self._layout.step_input(batch))

    def state_dict(self) -> StateDict:
        return {
            "key": trees.to_tensors(self._module.restrike_state.key_data, "key"),
            "optimizer": trees.to_tensors(self._optimizer_state, "optimizer"),
            "gradients": trees.to_tensors(self._gradients, "gradients"),
        }

    def load_state_dict(self, state: StateDict) -> None:
        module = self._module
        module.restrike_state.key_data = self._restored(state, "key", module.restrike_state.key_data)
        self._optimizer_state = self._restored(state, "optimizer", self._optimizer_state)
        self._gradients = self._restored(state, "gradients", module.params) if state["gradients"] else None

    @property
    def _module(self) -> _Module:
        return self.lightning_module  # type: ignore[return-value]  # checked in `setup_environment`

    @property
    def _loss(self) -> steps.Loss:
        return partial(self._module.restrike_state.trace, self._module.loss)

    @cached_property
    def _layout(self) -> DataParallel:
        return DataParallel(self.devices or jax.local_devices())

    def _log_later(self, stage: str, metrics: steps.StepMetrics) -> None:
        if self._pending is None or not self._pending.try_add(metrics):
            self._pending = PendingMetrics(stage, metrics)
            self._module.trainer.fit_loop.logs.log_later(self._pending)  # type: ignore[attr-defined]

    def _params(self) -> optax.Params:
        module = self._module
        if module.params is not self._placed_params:  # new from the user, a hook or a checkpoint
            module.params = self._placed_params = trees.device_copy(module.params, self._layout.replicated)
        return self._placed_params

    def _limit_queue(self, metrics: steps.StepMetrics) -> None:
        """Queue steps in bursts. At JAX's own limit, Python would wake for every step and take a core from XLA."""
        queued = self._queued
        queued.append(metrics.packed)
        if len(queued) >= _MAX_QUEUED:
            deadline = time.monotonic() + _MAX_PAUSE
            while len(queued) > _MIN_QUEUED and time.monotonic() < deadline:
                queued.popleft().block_until_ready()

    def _reshape_loader(self, dataloader: object, stage: str) -> object:
        count = self._layout.count
        rows = getattr(recipe_of(dataloader), "batch_size", None)
        if stage == "train" and isinstance(rows, int) and rows % count:
            raise ValueError(
                f"The training batch_size={rows} is the global batch, and does not divide among {count} JAX devices. "
                f"Pass a multiple of {count}, or fewer devices: Trainer(devices=1)."
            )
        if isinstance(dataloader, DataIterator):
            if isinstance(dataloader.source.device, PmapLayout):
                raise ValueError(
                    "An iterator with devices= gives pmap's layout, in which the Trainer would count devices as rows "
                    "and filled rows as real. Leave devices= out: JaxPlugin splits each batch itself."
                )
            return dataloader.source
        return with_numpy_output(dataloader)

    def _evaluation_step(self, stage: str, batch: object) -> dict[str, jax.Array]:
        metrics = self._evaluate(self._params(), self._layout.step_input(batch))
        self._log_later(stage, metrics)
        return dict(metrics.values)

    def _restored(self, state: StateDict, part: str, like: trees.Tree) -> trees.Tree:
        saved, names = state[part], trees.named_leaves(like, part).keys()
        changes = trees.shape_changes(saved, like, part)
        changes += [f"{name} is {'new' if name in names else 'gone'}" for name in sorted(names ^ saved.keys())]
        if changes:
            raise ValueError(
                f"The checkpoint's {part} state does not fit this module's: {'; '.join(changes[:3])}. Undo the change, "
                "or start a new run from its weights: YourModule.load_from_checkpoint(path)."
            )
        return trees.device_copy(trees.from_tensors(saved, like, part), self._layout.replicated)


def _refuse_arrays_in(hyperparameters: Mapping[str, object]) -> None:
    names = [
        name
        for name, value in hyperparameters.items()
        if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
    ]
    if names:
        raise TypeError(
            f"The hyperparameters {names} hold JAX arrays, so no checkpoint would load under weights_only=True. "
            f"Leave them out: self.save_hyperparameters(ignore={names})."
        )


def _clipping(trainer: pl.Trainer) -> optax.GradientTransformation:
    if not trainer.gradient_clip_val:
        return optax.identity()
    by_value = trainer.gradient_clip_algorithm == "value"
    return (optax.clip if by_value else optax.clip_by_global_norm)(trainer.gradient_clip_val)
