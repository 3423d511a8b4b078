"""The state of optimizers and schedulers, at moments other than the one that Lightning saves."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypedDict

import torch

from restrike.compat.lightning import pl
from restrike.state.component import Component


class ScheduleState(TypedDict):
    groups: list[list[dict[str, object]]]  # each optimizer's `param_groups`, without the parameters
    schedulers: list[tuple[str, dict[str, object]]]  # class name and state


class Schedule(Component[ScheduleState]):
    """Learning rates and the optimizers' other settings, and the schedulers' states."""

    def state_dict(self) -> ScheduleState:
        groups = [
            [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
            for optimizer in self.trainer.optimizers
        ]
        schedulers = [config.scheduler for config in self.trainer.lr_scheduler_configs]
        states = [(type(scheduler).__name__, scheduler.state_dict()) for scheduler in schedulers]
        return copy.deepcopy(ScheduleState(groups=groups, schedulers=states))

    def load_state_dict(self, state: ScheduleState) -> None:
        for optimizer, groups in zip(self.trainer.optimizers, state["groups"], strict=False):
            for group, settings in zip(optimizer.param_groups, groups, strict=False):
                group.update(settings)
        for config, (kind, saved) in zip(self.trainer.lr_scheduler_configs, state["schedulers"], strict=False):
            if type(config.scheduler).__name__ == kind:
                config.scheduler.load_state_dict(saved)


@contextmanager
def preserving_optimizer_state(trainer: pl.Trainer) -> Iterator[None]:
    """Undo changes to what the optimizers keep for each parameter. The copy is held on the host."""
    saved = {
        (number, parameter): {key: _on_host(value) for key, value in state.items()}
        for number, optimizer in enumerate(trainer.optimizers)
        for parameter, state in optimizer.state.items()
        if isinstance(state, dict)
    }
    yield
    for number, optimizer in enumerate(trainer.optimizers):
        for parameter in (one for group in optimizer.param_groups for one in group["params"]):
            if state := saved.get((number, parameter)):
                optimizer.state[parameter] = {
                    key: value.to(device) if torch.is_tensor(value) else value for key, (value, device) in state.items()
                }


def _on_host(value: object) -> tuple[object, torch.device | None]:
    return (value.to("cpu", copy=True), value.device) if torch.is_tensor(value) else (copy.deepcopy(value), None)
