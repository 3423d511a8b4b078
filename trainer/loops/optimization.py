"""The three ways to train on one batch: automatic, manual, and by the plugin."""

from collections.abc import Mapping

import torch
from torch import Tensor

from restrike.compat.fit_loop import FitFacade, first_optimizer
from restrike.compat.lightning import MisconfigurationException, WarningCache, pl, without_gradient_sync
from restrike.loops.direct import DirectStep, can_go_direct, zero_grad_of
from restrike.loops.hooks import Event, Listener, with_epoch
from restrike.plugins import StepResult, TrainingTypePlugin

StepOutputs = dict[str, object]  # what the `on_train_batch_end` hooks get


def taken_over_by(trainer: pl.Trainer) -> TrainingTypePlugin | None:
    strategy = trainer.strategy
    return strategy if isinstance(strategy, TrainingTypePlugin) and strategy.takes_over_optimization else None


class AutomaticOptimization:
    def __init__(self, facade: FitFacade, warnings: WarningCache) -> None:
        trainer = self._trainer = facade.trainer
        self._facade, self._strategy = facade, trainer.strategy
        self._warnings = warnings
        direct = DirectStep(trainer) if can_go_direct(trainer) else None
        self._training_step = direct.training_step if direct else Event(trainer, "training_step", "strategy")
        self._backward = direct.backward if direct else Event(trainer, "backward", "strategy")
        self._optimizer_step = direct.optimizer_step if direct else with_epoch(trainer, "optimizer_step")
        self._before_zero_grad = Event(trainer, "on_before_zero_grad")
        self._zero_grad = zero_grad_of(trainer)

    def run(self, arguments: tuple[object, ...], batch_idx: int) -> object:
        facade, strategy = self._facade, self._strategy
        outputs: list[StepOutputs] = []

        def closure(*_: object, **__: object) -> object:
            if torch.is_grad_enabled():
                outputs.append(self._forward_and_backward(arguments, batch_idx))
            else:
                with torch.enable_grad():
                    outputs.append(self._forward_and_backward(arguments, batch_idx))
            return outputs[-1].get("loss")

        accumulating = facade.accumulating
        if accumulating and not strategy.handles_gradient_accumulation:
            with without_gradient_sync(strategy):
                closure()
        else:
            self._optimizer_step(batch_idx, first_optimizer(strategy), closure)
            facade.count_updates(0 if accumulating else 1)
        if not outputs:
            raise MisconfigurationException(
                "The closure hasn't been executed. HINT: did you call `optimizer_closure()` in your `optimizer_step` "
                "hook? It could also happen because the `optimizer.step(optimizer_closure)` call did not execute it "
                "internally."
            )
        return outputs[-1]

    def skip(self, batch_idx: int) -> None:
        """Lightning would add the batches after this one to the last update's gradients, which no checkpoint holds."""
        accumulation = self._trainer.accumulate_grad_batches
        if accumulation != 1 and batch_idx % accumulation == 0:
            self._clear_gradients(self._trainer.optimizers[0], batch_idx)

    def _clear_gradients(self, optimizer: torch.optim.Optimizer, batch_idx: int) -> None:
        if not self._facade.keeps_gradients:
            if self._before_zero_grad.listeners:
                self._before_zero_grad(optimizer)
            self._zero_grad(batch_idx, optimizer)
            self._facade.count_zero_grad()

    def _forward_and_backward(self, arguments: tuple[object, ...], batch_idx: int) -> StepOutputs:
        optimizer, accumulation = self._strategy.optimizers[0], self._trainer.accumulate_grad_batches
        output = self._training_step(*arguments)
        loss, extra = (output, {}) if isinstance(output, Tensor) else self._loss_and_extra(output)
        self._strategy.post_training_step()
        if loss is not None and accumulation != 1:
            loss = loss / accumulation
        outputs: StepOutputs = {} if loss is None else {"loss": loss.detach().clone(), **extra}
        if self._facade.skips_backward():
            return outputs
        if batch_idx % accumulation == 0:
            self._clear_gradients(optimizer, batch_idx)
        if loss is not None:
            self._backward(loss, optimizer)
        return outputs

    def _loss_and_extra(self, output: object) -> tuple[Tensor | None, StepOutputs]:
        if isinstance(output, Mapping):
            if output.get("loss") is None:
                raise MisconfigurationException(
                    "In automatic_optimization, when `training_step` returns a dict, the 'loss' key needs to be present"
                )
            return output["loss"], {key: value for key, value in output.items() if key != "loss"}
        if output is not None:
            raise MisconfigurationException(
                "In automatic optimization, `training_step` must return a Tensor, a dict, or None (where the step will "
                "be skipped)."
            )
        if self._trainer.world_size > 1:
            raise RuntimeError(
                "Skipping the `training_step` by returning None in distributed training is not supported: the other "
                "ranks would wait for this one's gradients. Return a loss multiplied by zero instead."
            )
        self._warnings.warn("`training_step` returned `None`. If this was on purpose, ignore this warning...")
        return None, {}


def optimize_manually(facade: FitFacade, training_step: Event, arguments: tuple[object, ...], batch_idx: int) -> object:
    with facade.counting_manual_steps():
        output = training_step(*arguments)
        facade.trainer.strategy.post_training_step()
    if output is None:
        return {}
    if isinstance(output, Tensor):
        return {"loss": output.detach()}
    if not isinstance(output, Mapping):
        raise MisconfigurationException(
            "In manual optimization, `training_step` must either return a Tensor or have no return."
        )
    return {key: value.detach() if key == "loss" else value for key, value in output.items()}


class PluginOptimization:
    def __init__(self, facade: FitFacade, plugin: TrainingTypePlugin) -> None:
        self._facade, self._plugin = facade, plugin
        # As the hook `training_step`, so that `self.log` works in the steps that it runs.
        self._optimize = Event(facade.trainer, "training_step", "strategy")
        self._optimize.listeners = [Listener(plugin, plugin.optimize)]

    def run(self, arguments: tuple[object, ...], batch_idx: int) -> object:
        result = self._optimize(arguments[0], batch_idx)
        if not isinstance(result, StepResult) or result.updates < 0:
            raise TypeError(
                f"{type(self._plugin).__name__}.optimize returned {result!r}. Return a "
                "`StepResult(outputs=..., updates=...)` with the number of weight updates that it made."
            )
        self._facade.count_plugin_updates(result.updates)
        return result.outputs
