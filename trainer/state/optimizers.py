"""The state of optimizers and schedulers that Lightning does not save, or at other moments than it does."""

import copy
import inspect
from typing import TypedDict

import torch

from restrike.compat.lightning import CheckpointDict, pl
from restrike.state.component import Component
from restrike.state.tensors import on_devices_of, same_values

Settings = dict[str, object]  # one of an optimizer's `param_groups`, without the parameters


class ScheduleState(TypedDict):
    groups: list[list[Settings]]  # for each optimizer
    schedulers: list[tuple[str, dict[str, object]]]  # class name and state


class Schedule(Component[ScheduleState]):
    """Learning rates, other settings and the schedulers' states, as they were when a limit ended an epoch early."""

    def state_dict(self) -> ScheduleState:
        return _schedule(self.trainer)

    def load_state_dict(self, state: ScheduleState) -> None:
        """Into the checkpoint, where `on_load_checkpoint` may edit it. Modes stay, as they go with the weights."""
        assert self.fit.checkpoint is not None
        contents = self.fit.checkpoint.contents
        for optimizer, groups in zip(contents.get("optimizer_states", []), state["groups"], strict=False):
            for group, settings in zip(optimizer.get("param_groups", []), groups, strict=False):
                group.update({key: value for key, value in settings.items() if not isinstance(value, bool | str)})
        for saved, (_, earlier) in zip(contents.get("lr_schedulers", []), state["schedulers"], strict=False):
            if saved.keys() == earlier.keys():  # else a hook has replaced the scheduler since
                saved.update(copy.deepcopy(earlier))


class OptimizerModes(Component[list[dict[str, object]]]):
    """The modes that optimizers keep in attributes, which their `state_dict` leaves out."""

    def state_dict(self) -> list[dict[str, object]]:
        return [_modes(optimizer, vars(optimizer)) for optimizer in self.trainer.optimizers]

    def load_state_dict(self, state: list[dict[str, object]]) -> None:
        for optimizer, modes in zip(self.trainer.optimizers, state, strict=False):
            vars(optimizer).update({name: value for name, value in modes.items() if name in vars(optimizer)})


class OptimizerSnapshot:
    """The optimizers and schedulers before a hook, to see what it changed or to undo that. It is held on the host."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer = trainer
        self._schedule, self._modes = _schedule(trainer), self._present_modes()
        self._states = {
            (number, parameter): {key: _on_host(value) for key, value in state.items()}
            for number, optimizer in enumerate(trainer.optimizers)
            for parameter, state in optimizer.state.items()
            if isinstance(state, dict)
        }

    def mode_changed(self) -> bool:
        """Whether a mode was switched, as `train()` and `eval()` of a schedule-free optimizer do."""
        pairs = zip(self._modes, self._present_modes(), strict=False)
        return any(now.get(key, value) != value for (_, before), (_, now) in pairs for key, value in before.items())

    def changes(self) -> list[str]:
        """What differs, in words. Modes do not count."""
        before, now, found = self._schedule, _schedule(self._trainer), []
        modes = {key for _, one in self._modes for key in one}
        for key in sorted({key for groups in before["groups"] for group in groups for key in group} - modes):
            old, new = ([group.get(key) for groups in one["groups"] for group in groups] for one in (before, now))
            if not same_values(old, new):
                found.append(f"{'learning rates' if key == 'lr' else key} from {old} to {new}")
        if not same_values(before["schedulers"], now["schedulers"]):
            found.append("schedulers")
        if not self.mode_changed() and not all(self._has_state(*place) for place in self._states):
            found.append("optimizer state")
        return found

    def restore_schedule(self) -> None:
        """All settings but the modes."""
        trainer = self._trainer
        for optimizer, groups in zip(trainer.optimizers, self._schedule["groups"], strict=False):
            for group, settings in zip(optimizer.param_groups, groups, strict=False):
                group.update({**settings, **_modes(optimizer, group)})
        for config, (kind, saved) in zip(trainer.lr_scheduler_configs, self._schedule["schedulers"], strict=False):
            if type(config.scheduler).__name__ == kind:
                config.scheduler.load_state_dict(saved)

    def restore_states(self) -> None:
        """The modes, and what the optimizers keep for each parameter."""
        for (_, modes), (holder, _) in zip(self._modes, self._present_modes(), strict=False):
            holder.update({key: value for key, value in modes.items() if key in holder})
        for number, optimizer in enumerate(self._trainer.optimizers):
            for parameter in (one for group in optimizer.param_groups for one in group["params"]):
                if state := self._states.get((number, parameter)):
                    optimizer.state[parameter] = {
                        key: value.to(device) if torch.is_tensor(value) else value
                        for key, (value, device) in state.items()
                    }

    def _has_state(self, number: int, parameter: torch.Tensor) -> bool:
        optimizers = self._trainer.optimizers
        present = optimizers[number].state.get(parameter, {}) if number < len(optimizers) else {}
        return same_values({key: value for key, (value, _) in self._states[number, parameter].items()}, present)

    def _present_modes(self) -> list[tuple[Settings, Settings]]:
        """Each dict that may hold modes, and the modes in it."""
        holders = [(one, holder) for one in self._trainer.optimizers for holder in (vars(one), *one.param_groups)]
        return [(holder, _modes(optimizer, holder)) for optimizer, holder in holders]


def place_settings(trainer: pl.Trainer, checkpoint: CheckpointDict) -> None:
    """A learning rate may be a tensor on the device. Loading would leave it on the CPU, where it rounds otherwise."""
    if trainer.strategy.root_device.type == "cpu":
        return
    present = {
        "optimizer_states": [{"param_groups": optimizer.param_groups} for optimizer in trainer.optimizers],
        "lr_schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
    }
    checkpoint.update({key: on_devices_of(checkpoint[key], like) for key, like in present.items() if key in checkpoint})


def _schedule(trainer: pl.Trainer) -> ScheduleState:
    groups = [
        [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
        for optimizer in trainer.optimizers
    ]
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    states = [(type(scheduler).__name__, scheduler.state_dict()) for scheduler in schedulers]
    return copy.deepcopy(ScheduleState(groups=groups, schedulers=states))


def _modes(optimizer: torch.optim.Optimizer, values: Settings) -> Settings:
    """The flags and names that the optimizer sets for itself, as opposed to its constructor's options."""
    constructors = [vars(kind)["__init__"] for kind in type(optimizer).__mro__ if "__init__" in vars(kind)]
    options = {name for constructor in constructors for name in inspect.signature(constructor).parameters}
    return {
        name: value
        for name, value in values.items()
        if isinstance(value, bool | str) and name not in options and not name.startswith("_")
    }


def _on_host(value: object) -> tuple[object, torch.device | None]:
    return (value.to("cpu", copy=True), value.device) if torch.is_tensor(value) else (copy.deepcopy(value), None)
