"""What training leaves on the module and its optimizers that no `state_dict` holds, or that a hook may undo."""

import copy
from typing import Any

import torch

from restrike.compat.fit_loop import FitFacade
from restrike.compat.lightning import is_overridden, pl
from restrike.loops.steps import StepSignature

_CLEARING_HOOKS = ("optimizer_step", "optimizer_zero_grad")


def capture_gradients(facade: FitFacade) -> dict[str, torch.Tensor]:
    """The gradients that a later update may still use."""
    trainer, module = facade.trainer, facade.trainer.lightning_module
    cleared_by_user = not module.automatic_optimization or any(is_overridden(hook, module) for hook in _CLEARING_HOOKS)
    open_batch = facade.batch_progress.current.ready > facade.batch_progress.current.processed
    half_accumulated = facade.accumulating or (open_batch and facade.batch_idx % trainer.accumulate_grad_batches)
    # Lightning gives a step that takes the iterator the previous batch's index, and so clears its gradients late.
    cleared_late = trainer.accumulate_grad_batches != 1 and StepSignature(module, "training_step").takes_iterator
    if not (cleared_by_user or half_accumulated or cleared_late) or _shards_parameters(trainer):
        return {}
    return {name: parameter.grad for name, parameter in module.named_parameters() if parameter.grad is not None}


def restore_gradients(module: pl.LightningModule, gradients: dict[str, torch.Tensor]) -> None:
    for name, parameter in module.named_parameters():
        if name in gradients:
            saved = gradients[name].to(parameter.device, parameter.dtype)
            # The parameter's own memory format, as autograd would have made it.
            parameter.grad = saved.clone() if saved.is_sparse else torch.empty_like(parameter).copy_(saved)


def _shards_parameters(trainer: pl.Trainer) -> bool:
    return type(trainer.strategy).__name__ in ("FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy")


def capture_switches(module: pl.LightningModule) -> dict[str, bool]:
    """Which parameters are frozen, and which submodules are in eval mode."""
    return {
        **{f"requires_grad {name}": parameter.requires_grad for name, parameter in module.named_parameters()},
        **{f"training {name}": submodule.training for name, submodule in module.named_modules()},
    }


def restore_switches(module: pl.LightningModule, switches: dict[str, bool]) -> None:
    for name, parameter in module.named_parameters():
        parameter.requires_grad = switches.get(f"requires_grad {name}", parameter.requires_grad)
    for name, submodule in module.named_modules():
        submodule.training = switches.get(f"training {name}", submodule.training)


def capture_schedule(trainer: pl.Trainer) -> dict[str, Any]:
    """Learning rates and the other settings of the optimizers, and the schedulers' states."""
    groups = [
        [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
        for optimizer in trainer.optimizers
    ]
    schedulers = [(type(c.scheduler).__name__, c.scheduler.state_dict()) for c in trainer.lr_scheduler_configs]
    return copy.deepcopy({"groups": groups, "schedulers": schedulers})


def restore_schedule(trainer: pl.Trainer, schedule: dict[str, Any]) -> None:
    for optimizer, groups in zip(trainer.optimizers, schedule["groups"], strict=False):
        for group, settings in zip(optimizer.param_groups, groups, strict=False):
            group.update(settings)
    for config, (kind, state) in zip(trainer.lr_scheduler_configs, schedule["schedulers"], strict=False):
        if type(config.scheduler).__name__ == kind:
            config.scheduler.load_state_dict(state)


def capture_moments(trainer: pl.Trainer) -> dict[Any, dict[str, tuple[Any, Any]]]:
    """A copy, on the host, of what the optimizers keep for each parameter, with the device that each value was on."""
    return {
        (number, parameter): {
            key: (value.to("cpu", copy=True), value.device) if torch.is_tensor(value) else (copy.deepcopy(value), None)
            for key, value in state.items()
        }
        for number, optimizer in enumerate(trainer.optimizers)
        for parameter, state in optimizer.state.items()
        if isinstance(state, dict)
    }


def restore_moments(trainer: pl.Trainer, moments: dict[Any, dict[str, tuple[Any, Any]]]) -> None:
    for number, optimizer in enumerate(trainer.optimizers):
        for parameter in (one for group in optimizer.param_groups for one in group["params"]):
            if saved := moments.get((number, parameter)):
                optimizer.state[parameter] = {
                    key: value if device is None else value.to(device) for key, (value, device) in saved.items()
                }
