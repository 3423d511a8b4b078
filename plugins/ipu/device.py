"""Runs host batches on IPUs, through poptorch: one compiled model for each step, and one attached at a time."""

import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from lightning_utilities import apply_to_collection
from torch.optim import Optimizer

from restrike.compat.lightning import MisconfigurationException, pl, rank_zero_warn
from restrike.compat.plugins import disable_tensor_subclasses, tensor_versions
from restrike.data.errors import ResumeWarning
from restrike.plugins.ipu import refusals
from restrike.plugins.ipu.layout import Layout
from restrike.plugins.ipu.optimizers import NO_DEVICE_STATE, apply_settings, settings_of, to_poptorch
from restrike.plugins.ipu.steps import Step
from restrike.plugins.ipu.tracing import Trace, Traceable
from restrike.plugins.training_type import StateDict

if TYPE_CHECKING:
    import poptorch

_ENGINE_OPTIONS = "POPLAR_ENGINE_OPTIONS"
_TRAINING = "training_step"


class PoptorchExecutor:
    """Both `run` methods return one output for each micro-batch. `report` holds Poplar's engine options."""

    def __init__(self, training: Layout, inference: Layout, report: dict[str, str]) -> None:
        self._training, self._inference, self._report = training, inference, report
        self._outer_engine_options: list[str | None] = []  # holds the variable's old value while we override it
        self._traceable: Traceable | None = None
        self._compiled: dict[str, tuple[poptorch.PoplarExecutor, Trace]] = {}
        self._changes: _ChangeDetector | None = None  # made when the training step is compiled
        self._optimizer: Any = None  # the poptorch.optim mirror of the module's
        self._seed = 0
        self._first_short_batch: dict[str, int] = {}
        # States that are applied when a model is next compiled.
        self._random_states: dict[str, list[int]] = {}
        self._optimizer_state: StateDict = {}

    def setup(self, trainer: pl.Trainer) -> None:
        """Called once the optimizer exists, and before a checkpoint is loaded into it."""
        refusals.refuse_for_ipus(trainer)
        self._traceable, self._first_short_batch = Traceable(trainer.lightning_module), {}
        self._seed = torch.initial_seed() % 2**32
        if trainer.state.fn == "fit":
            to_poptorch(trainer.optimizers[0], trainer.gradient_clip_val)  # fail before minutes of compiling
            trainer.optimizers[0].zero_grad()
            self._optimizer_state = {}
        if self._report:
            outer = os.environ.get(_ENGINE_OPTIONS)
            os.environ[_ENGINE_OPTIONS] = json.dumps({**json.loads(outer or "{}"), **self._report})
            self._outer_engine_options = [outer]

    def run(self, step: Step, batch: object, micro_batches: list[object], batch_idx: int) -> list[object]:
        """Run a whole host batch. A training step makes one update for each device iteration."""
        if step.is_training:
            return self._run(step, batch, micro_batches, batch_idx)
        # The compiled model outlives this stage, so it must hold no tensor made in inference mode.
        with torch.inference_mode(False), torch.no_grad():
            return self._run(step, batch, micro_batches, batch_idx)

    def run_on_host(self, step: Step, micro_batches: list[object], batch_idx: int) -> list[object]:
        """Evaluate a batch that does not fill a host batch."""
        if self._first_short_batch.setdefault(step.key, batch_idx) != batch_idx:
            rank_zero_warn(
                f"More than one batch for `{step.name}` is not a whole host batch, and each such batch runs on the "
                "host, not on the IPUs. Make the loader give batches of one size."
            )
        self.fetch_weights()
        outputs = []
        # poptorch gives buffers a class of its own, which would spread to all that is computed from them.
        with disable_tensor_subclasses(), _in_float32(step.module):
            for micro_batch in apply_to_collection(micro_batches, torch.Tensor, _half_to_float):
                with step.logging_for(micro_batch):
                    outputs.append(step(micro_batch, batch_idx))
        return outputs

    def fetch_weights(self) -> None:
        if _TRAINING in self._compiled:
            self._compiled[_TRAINING][0].copyWeightsToHostIfNeeded()

    def optimizer_state(self, optimizer: Optimizer) -> StateDict:
        return {**optimizer.state_dict(), **NO_DEVICE_STATE, **self._device_optimizer_state()}

    def load_optimizer_state(self, optimizer: Optimizer, state: StateDict) -> None:
        if state["state"]:
            warnings.warn(
                "This checkpoint was not saved on IPUs. The weights, learning rates and data position carry over, but "
                "poptorch cannot take torch's optimizer moments, so they start afresh.",
                ResumeWarning,
                stacklevel=2,
            )
        self._destroy_models()
        optimizer.load_state_dict({**state, "state": {}, **NO_DEVICE_STATE})
        self._optimizer_state = {key: state[key] for key in (*NO_DEVICE_STATE, "ipu_settings") if state.get(key)}

    def state_dict(self) -> StateDict:
        live = {key: list(model.rng_state) for key, (model, _) in self._compiled.items()}
        return {"seed": self._seed, "random_states": {**self._random_states, **live}}

    def load_state_dict(self, state: StateDict) -> None:
        self._seed, self._random_states = state["seed"], dict(state["random_states"])

    def teardown(self) -> None:
        """Release the IPUs. The states can still be saved afterwards."""
        self._destroy_models()
        self._traceable = None
        while self._outer_engine_options:
            os.environ.pop(_ENGINE_OPTIONS, None)
            if (outer := self._outer_engine_options.pop()) is not None:
                os.environ[_ENGINE_OPTIONS] = outer

    def _run(self, step: Step, batch: object, micro_batches: list[object], batch_idx: int) -> list[object]:
        # A Python number would be compiled in as a constant.
        batch_indices = torch.full((len(micro_batches),), batch_idx, dtype=torch.int32)
        for key, (other, _) in self._compiled.items():
            if key != step.key and other.isAttachedToDevice():
                other.detachFromDevice()
        if step.key not in self._compiled:
            self._compile(step, batch, batch_indices)
        model, trace = self._compiled[step.key]
        edited = self._changes is not None and self._changes.weights_were_edited()
        if not model.isAttachedToDevice():
            model.attachToDevice()
        elif edited:  # attaching uploads them too, as does a resume
            self.fetch_weights()
            model.copyWeightsToDevice()
        if step.is_training:  # after attaching, which writes back the settings that were saved with the state
            assert self._changes is not None
            self._changes.check_flags_unchanged()
            apply_settings(self._optimizer, settings_of(step.module.trainer.optimizers[0]))
            model.setOptimizer(self._optimizer)
        return trace.replay(model(trace.flattened(batch), batch_indices), micro_batches)

    def _compile(self, step: Step, batch: object, batch_indices: torch.Tensor) -> None:
        import poptorch

        assert self._traceable is not None
        refusals.refuse_untraceable_batch(batch, step.name)
        layout = self._training if step.is_training else self._inference
        model_options, trace = layout.model_options(self._seed), Trace(step, batch)
        if step.is_training:
            self._optimizer = self._restored_optimizer(step.module.trainer)
            model = poptorch.trainingModel(self._traceable, model_options, self._optimizer)
        else:
            model = poptorch.inferenceModel(self._traceable, model_options)
        self._traceable.compiling[:] = [trace]
        # A resumed run compiles at another moment than the unbroken one, so this must not move the host's generator.
        with trace.intercepting(), torch.random.fork_rng(devices=[]):
            model.compile(trace.flattened(batch), batch_indices)
        if step.is_training:
            self._changes = _ChangeDetector(step.module)
        self._compiled[step.key] = (model, trace)
        if step.key in self._random_states:
            model.rng_state = self._random_states[step.key]

    def _restored_optimizer(self, trainer: pl.Trainer) -> Optimizer:
        optimizer, saved = trainer.optimizers[0], self._optimizer_state
        if any(parameter.grad is not None for parameter in trainer.lightning_module.parameters()):
            message = "The checkpoint's half-accumulated gradients cannot be put on an IPU, and are dropped."
            warnings.warn(message, ResumeWarning, stacklevel=2)
        trainer.lightning_module.zero_grad(set_to_none=True)
        optimizer.step()  # with no gradients it changes nothing, but schedulers warn if it is never called
        mirror = to_poptorch(optimizer, trainer.gradient_clip_val)
        if saved:
            mirror.load_state_dict({**mirror.state_dict(), **saved})
            apply_settings(mirror, saved["ipu_settings"])
        return mirror

    def _device_optimizer_state(self) -> StateDict:
        if _TRAINING not in self._compiled:
            return self._optimizer_state
        state = self._optimizer.state_dict()
        return {**{key: state[key] for key in NO_DEVICE_STATE}, "ipu_settings": settings_of(self._optimizer)}

    def _destroy_models(self) -> None:
        self._optimizer_state, self._random_states = self._device_optimizer_state(), self.state_dict()["random_states"]
        while self._compiled:
            self._compiled.popitem()[1][0].destroy()
        self._optimizer = self._changes = None


class _ChangeDetector:
    """Notices what hooks do to the module between host batches, which a compiled model knows nothing of.

    It reads tensors' attributes past poptorch's subclasses, which would copy all weights from the IPUs first.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self._modules, self._parameters = dict(module.named_modules()), dict(module.named_parameters())
        self._tensors = [*self._parameters.values(), *module.buffers()]
        self._flags, self._versions = self._read_flags(), tensor_versions(self._tensors)

    def weights_were_edited(self) -> bool:
        """Whether a parameter or buffer was changed in place since the last call."""
        before, self._versions = self._versions, tensor_versions(self._tensors)
        return before != self._versions

    def check_flags_unchanged(self) -> None:
        for name, value in self._read_flags().items():
            if value != self._flags[name]:
                raise MisconfigurationException(
                    f"`{name}` became {value} during training, but an IPU compiles `training_step` once. Freeze and "
                    'unfreeze between calls to `fit`, or use IPUPlugin(executor="host").'
                )

    def _read_flags(self) -> dict[str, bool]:
        with disable_tensor_subclasses():
            flags = {
                f"{name}.requires_grad": object.__getattribute__(parameter, "requires_grad")
                for name, parameter in self._parameters.items()
            }
        return flags | {f"{name or 'self'}.training": module.training for name, module in self._modules.items()}


def _half_to_float(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype == torch.float16 else tensor


@contextmanager
def _in_float32(module: torch.nn.Module) -> Iterator[None]:
    """Widen the weights for a while: torch 2.0.1, which poptorch needs, has almost no float16 kernels for the CPU."""
    tensors = (*module.parameters(), *module.buffers())
    with torch.inference_mode(False):
        narrow = [(tensor, tensor.data) for tensor in tensors if tensor.dtype == torch.float16]
        for tensor, data in narrow:
            tensor.data = data.float()
    try:
        yield
    finally:
        for tensor, data in narrow:
            tensor.data = data
