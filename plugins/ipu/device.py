"""Runs host batches on IPUs, through poptorch: one compiled model for each step, and one attached at a time."""

import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch.optim import Optimizer

from restrike.compat.lightning import pl, rank_zero_warn
from restrike.data.sources import ResumeWarning
from restrike.plugins.ipu import options, refusals
from restrike.plugins.ipu.changes import Changes
from restrike.plugins.ipu.layout import Layout
from restrike.plugins.ipu.optimizers import NO_DEVICE_STATE, apply_settings, settings_of, twin_of
from restrike.plugins.ipu.steps import Step
from restrike.plugins.ipu.tracing import Trace, Traceable

_ENGINE_OPTIONS = "POPLAR_ENGINE_OPTIONS"
_TRAINING = "training_step"


class PoptorchExecutor:
    """`training` and `inference` are each a layout and the user's options; `report` holds Poplar's engine options."""

    def __init__(self, training: tuple[Layout, Any], inference: tuple[Layout, Any], report: dict[str, str]) -> None:
        self._training, self._inference, self._report = training, inference, report
        self._outer_engine_options: list[str | None] = []
        self._traceable: Traceable | None = None
        self._compiled: dict[str, tuple[Any, Trace]] = {}
        self._changes: Changes | None = None  # since the training step was compiled
        self._twin: Any = None
        self._seed = 0
        self._tails: dict[str, int] = {}
        # What models that are not compiled now will start from.
        self._random_states: dict[str, list[int]] = {}
        self._optimizer_state: dict[str, Any] = {}

    def set_up(self, trainer: pl.Trainer) -> None:
        refusals.refuse_for_ipus(trainer)
        self._traceable, self._tails = Traceable(trainer.lightning_module), {}
        self._seed = torch.initial_seed() % 2**32
        if trainer.state.fn == "fit":
            twin_of(trainer.optimizers[0], trainer.gradient_clip_val)  # for its refusals, before minutes of compiling
            trainer.optimizers[0].zero_grad()
            self._optimizer_state = {}
        if self._report:
            outer = os.environ.get(_ENGINE_OPTIONS)
            os.environ[_ENGINE_OPTIONS] = json.dumps({**json.loads(outer or "{}"), **self._report})
            self._outer_engine_options = [outer]

    def train(self, step: Step, batch: Any, micro_batches: list[Any], batch_idx: int) -> list[Any]:
        return self._run(step, batch, micro_batches, batch_idx)

    def evaluate(self, step: Step, batch: Any, micro_batches: list[Any], batch_idx: int) -> list[Any]:
        # The compiled model outlives this stage, so it must hold no tensor made in inference mode.
        with torch.inference_mode(False), torch.no_grad():
            return self._run(step, batch, micro_batches, batch_idx)

    def evaluate_tail(self, step: Step, micro_batches: list[Any], batch_idx: int) -> list[Any]:
        if self._tails.setdefault(step.key, batch_idx) != batch_idx:
            rank_zero_warn(
                f"More than one batch for `{step.name}` is not a whole host batch, and each such batch runs on the "
                "host, not on the IPUs. Make the loader give batches of one size."
            )
        self.fetch_weights()
        outputs = []
        # poptorch gives buffers a class of its own, which would spread to all that is computed from them.
        with torch._C.DisableTorchFunctionSubclass(), _widened(step.module):
            for micro_batch in apply_to_collection(micro_batches, torch.Tensor, _wide):
                with step.logging_for(micro_batch):
                    outputs.append(step(micro_batch, batch_idx))
        return outputs

    def fetch_weights(self) -> None:
        if _TRAINING in self._compiled:
            self._compiled[_TRAINING][0].copyWeightsToHostIfNeeded()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return {**optimizer.state_dict(), **NO_DEVICE_STATE, **self._present_optimizer_state()}

    def load_optimizer_state(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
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

    def state_dict(self) -> dict[str, Any]:
        live = {key: list(model.rng_state) for key, (model, _) in self._compiled.items()}
        return {"seed": self._seed, "random_states": {**self._random_states, **live}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seed, self._random_states = state["seed"], dict(state["random_states"])

    def tear_down(self) -> None:
        self._destroy_models()
        self._traceable = None
        while self._outer_engine_options:
            os.environ.pop(_ENGINE_OPTIONS, None)
            if (outer := self._outer_engine_options.pop()) is not None:
                os.environ[_ENGINE_OPTIONS] = outer

    def _run(self, step: Step, batch: Any, micro_batches: list[Any], batch_idx: int) -> list[Any]:
        # A Python number would be compiled in as a constant.
        numbers = torch.full((len(micro_batches),), batch_idx, dtype=torch.int32)
        for key, (other, _) in self._compiled.items():
            if key != step.key and other.isAttachedToDevice():
                other.detachFromDevice()
        if step.key not in self._compiled:
            self._compile(step, batch, numbers)
        model, trace = self._compiled[step.key]
        edited = self._changes is not None and self._changes.weights_were_edited()
        if not model.isAttachedToDevice():
            model.attachToDevice()
        elif edited:  # attaching uploads them too, as does a resume
            self.fetch_weights()
            model.copyWeightsToDevice()
        if step.is_training:  # only now, because attaching writes back the settings that went with the saved state
            assert self._changes is not None
            self._changes.refuse_switches()
            apply_settings(self._twin, settings_of(step.module.trainer.optimizers[0]))
            model.setOptimizer(self._twin)
        return trace.replay(model(trace.flattened(batch), numbers), micro_batches)

    def _compile(self, step: Step, batch: Any, numbers: torch.Tensor) -> None:
        import poptorch

        assert self._traceable is not None
        refusals.refuse_untraceable_batch(batch, step.name)
        layout, given = self._training if step.is_training else self._inference
        chosen, trace = options.completed(given, layout, self._seed), Trace(step, batch)
        if step.is_training:
            self._twin = self._restored_twin(step.module.trainer)
            model = poptorch.trainingModel(self._traceable, chosen, self._twin)
        else:
            model = poptorch.inferenceModel(self._traceable, chosen)
        self._traceable.compiling[:] = [trace]
        # A resumed run compiles at another moment than the unbroken one, so this must not move the host's generator.
        with trace.diverting(), torch.random.fork_rng(devices=[]):
            model.compile(trace.flattened(batch), numbers)
        if step.is_training:
            self._changes = Changes(step.module)
        self._compiled[step.key] = (model, trace)
        if step.key in self._random_states:
            model.rng_state = self._random_states[step.key]

    def _restored_twin(self, trainer: pl.Trainer) -> Any:
        optimizer, saved = trainer.optimizers[0], self._optimizer_state
        if any(parameter.grad is not None for parameter in trainer.lightning_module.parameters()):
            message = "The checkpoint's half-accumulated gradients cannot be put on an IPU, and are dropped."
            warnings.warn(message, ResumeWarning, stacklevel=2)
        trainer.lightning_module.zero_grad(set_to_none=True)
        optimizer.step()  # with no gradients it changes nothing, but schedulers warn if it is never called
        twin = twin_of(optimizer, trainer.gradient_clip_val)
        if saved:
            twin.load_state_dict({**twin.state_dict(), **saved})
            apply_settings(twin, saved["ipu_settings"])
        return twin

    def _present_optimizer_state(self) -> dict[str, Any]:
        if _TRAINING not in self._compiled:
            return self._optimizer_state
        state = self._twin.state_dict()
        return {**{key: state[key] for key in NO_DEVICE_STATE}, "ipu_settings": settings_of(self._twin)}

    def _destroy_models(self) -> None:
        self._optimizer_state, self._random_states = self._present_optimizer_state(), self.state_dict()["random_states"]
        while self._compiled:
            self._compiled.popitem()[1][0].destroy()
        self._twin = self._changes = None


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype == torch.float16 else tensor


@contextmanager
def _widened(module: torch.nn.Module) -> Iterator[None]:
    """The torch that poptorch demands has almost no float16 kernels for the CPU."""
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
