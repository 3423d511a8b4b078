"""Runs a `JaxModule`: one process, one jitted step, and each batch split among the devices."""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import cached_property, partial
from typing import Any

import jax
import optax

from restrike.compat.lightning import MisconfigurationException, pl
from restrike.data import PipelineIterator
from restrike.data.dali import DALIIterator
from restrike.data.jax import DataIterator
from restrike.data.jax.layouts import PmapLayout
from restrike.plugins.jax import steps, trees
from restrike.plugins.jax.batches import DataParallel
from restrike.plugins.training_type import StepResult, TrainingTypePlugin

_LEAST_QUEUED, _MOST_QUEUED = 6, 30  # JAX itself blocks at 32
_LONGEST_PAUSE = 0.1  # seconds; with slow steps, the bar must still move


class JaxPlugin(TrainingTypePlugin, pl.strategies.SingleDeviceStrategy):
    """A `JaxModule` brings this plugin itself. Pass one to name its devices, or a subclass to change a reset hook.

        Trainer(plugins=[JaxPlugin(devices=jax.devices()[2:])])

    Args:
        devices: The JAX devices that share each batch. By default, those that the Trainer's flags choose.
    """

    def __init__(self, devices: Sequence[Any] | None = None) -> None:
        super().__init__("cpu")  # torch's part, which is logged values and checkpoints
        listed = isinstance(devices, list | tuple) and all(isinstance(device, jax.Device) for device in devices)
        if devices is not None and not (listed and 0 < len(devices) == len(set(devices))):
            raise ValueError(
                f"devices={devices!r} is not a list of distinct JAX devices. Pass one such as jax.devices()[:2], "
                "or give a count to the Trainer: Trainer(devices=2)."
            )
        self.devices = None if devices is None else list(devices)
        self._placed_params: Any = None  # the tree that we may donate; any other is the user's
        self._optimizer_state: Any = None
        self._gradients: Any = None
        self._queued: deque[jax.Array] = deque()  # an output of each step that the devices may not have finished

    @property
    def updates_per_batch(self) -> Fraction:  # type: ignore[override]
        return Fraction(1, self._module.trainer.accumulate_grad_batches)

    def setup_environment(self) -> None:
        if not hasattr(type(self._module), "_choose_plugin"):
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
        # Jitted anew for each run, since the module's attributes are baked in when it is traced.
        self._evaluate = jax.jit(partial(steps.evaluation_step, self._loss), out_shardings=self._layout.whole)
        self._predict = jax.jit(lambda params, batch: self._module(params, batch))

    def setup_optimizers(self, trainer: pl.Trainer) -> None:
        _refuse_arrays_in(self._module.hparams)
        optimizer = self._module.configure_optimizers()
        if not isinstance(optimizer, optax.GradientTransformation):
            raise TypeError(
                f"`configure_optimizers` returned a {type(optimizer).__name__}. A JaxModule returns one optax "
                "optimizer, such as optax.adam(1e-3); a schedule goes in as its learning rate."
            )
        self._optimizer_state = trees.own_copy(optimizer.init(self._params()), self._layout.whole)
        self._gradients = None
        self._module._key_data = trees.own_copy(self._module._key_data, self._layout.whole)
        self._train = jax.jit(
            partial(steps.train_step, self._loss, optimizer, _clipping(trainer), self._module._key_impl),
            static_argnums=(2, 3),
            donate_argnums=0,
            out_shardings=self._layout.whole,
        )

    def teardown(self) -> None:
        self._placed_params = None  # from here on they are the user's to keep
        self._queued.clear()
        super().teardown()

    def on_reset_train_dataloader(self, dataloader: Any) -> Any:
        rows, count = getattr(getattr(dataloader, "pipeline", dataloader), "batch_size", None), self._layout.count
        if isinstance(rows, int) and rows % count:
            raise ValueError(
                f"The training batch_size={rows} is the global batch, and does not divide among {count} JAX devices. "
                f"Pass a multiple of {count}, or fewer devices: Trainer(devices=1)."
            )
        return self._without_torch(dataloader)

    def on_reset_val_dataloader(self, dataloader: Any) -> Any:
        return self._without_torch(dataloader)

    on_reset_test_dataloader = on_reset_predict_dataloader = on_reset_val_dataloader

    def optimize(self, batch: Any, batch_idx: int) -> StepResult:
        module = self._module
        trainer = module.trainer
        accumulation = trainer.accumulate_grad_batches
        update = (batch_idx + 1) % accumulation == 0 or trainer.is_last_batch
        # As under torch, what an epoch that was cut short had accumulated is dropped.
        earlier = self._gradients if batch_idx else None
        state = steps.TrainState(self._params(), self._optimizer_state, module._key_data, earlier)
        state, report = self._train(state, self._layout.step_input(batch), accumulation, update)
        self._placed_params, self._optimizer_state, _, self._gradients = state
        vars(module).update(params=state.params, _key_data=state.key_data)  # nn.Module's __setattr__ is slow
        module._log_later("train", report)
        self._pace(report)
        return StepResult(outputs=dict(report.values), updates=int(update))

    def validation_step(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        return self._evaluation_step("val", batch)

    def test_step(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        return self._evaluation_step("test", batch)

    def predict_step(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        return self._predict(self._params(), self._layout.step_input(batch))

    def state_dict(self) -> dict[str, Any]:
        return {
            "key": trees.to_tensors(self._module._key_data, "key"),
            "optimizer": trees.to_tensors(self._optimizer_state, "optimizer"),
            "gradients": trees.to_tensors(self._gradients, "gradients"),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        module = self._module
        module._key_data = self._restored(state, "key", module._key_data)
        self._optimizer_state = self._restored(state, "optimizer", self._optimizer_state)
        self._gradients = self._restored(state, "gradients", module.params) if state["gradients"] else None

    @property
    def _module(self) -> Any:
        return self.lightning_module

    @property
    def _loss(self) -> steps.Loss:
        return partial(self._module._trace, self._module.loss)

    @cached_property
    def _layout(self) -> DataParallel:
        return DataParallel(self.devices or jax.local_devices())

    def _params(self) -> Any:
        module = self._module
        if module.params is not self._placed_params:  # new from the user, a hook or a checkpoint
            module.params = self._placed_params = trees.own_copy(module.params, self._layout.whole)
        return self._placed_params

    def _pace(self, report: steps.Report) -> None:
        """Queue steps in bursts. At JAX's own limit, Python would wake for every step and take a core from XLA."""
        queued = self._queued
        queued.append(report.packed)
        if len(queued) >= _MOST_QUEUED:
            deadline = time.monotonic() + _LONGEST_PAUSE
            while len(queued) > _LEAST_QUEUED and time.monotonic() < deadline:
                queued.popleft().block_until_ready()

    def _without_torch(self, dataloader: Any) -> Any:
        if isinstance(dataloader, DataIterator):
            if isinstance(dataloader.source.device, PmapLayout):
                raise ValueError(
                    "An iterator with devices= gives pmap's layout, in which the Trainer would count devices as rows "
                    "and filled rows as real. Leave devices= out: JaxPlugin splits each batch itself."
                )
            return dataloader.source
        if isinstance(dataloader, PipelineIterator | DALIIterator):
            return dataloader.pipeline.iterator("numpy", dataloader.shard_id, dataloader.num_shards)
        return dataloader

    def _evaluation_step(self, stage: str, batch: Any) -> dict[str, jax.Array]:
        report = self._evaluate(self._params(), self._layout.step_input(batch))
        self._module._log_later(stage, report)
        return dict(report.values)

    def _restored(self, state: dict[str, Any], part: str, like: Any) -> Any:
        saved, names = state[part], trees.named_leaves(like, part).keys()
        changes = trees.shape_changes(saved, like, part)
        changes += [f"{name} is {'new' if name in names else 'gone'}" for name in sorted(names ^ saved.keys())]
        if changes:
            raise ValueError(
                f"The checkpoint's {part} state does not fit this module's: {'; '.join(changes[:3])}. Undo the change, "
                "or start a new run from its weights: YourModule.load_from_checkpoint(path)."
            )
        return trees.own_copy(trees.from_tensors(saved, like, part), self._layout.whole)


def _refuse_arrays_in(hyperparameters: Mapping[str, Any]) -> None:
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
