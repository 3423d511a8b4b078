"""What ties a checkpoint to the notes on the steps that followed it."""

from collections.abc import Callable
from numbers import Real
from typing import TypedDict

import torch

from restrike.compat.lightning import pl
from restrike.state.component import Component

_VALIDATION = ("val_check_interval", "check_val_every_n_epoch", "limit_val_batches")  # it may draw random numbers


class Conditions(TypedDict):
    """What may make the same step come out otherwise, with no state lost."""

    settings: dict[str, str]  # batches and losses
    limits: dict[str, str]  # losses, if a schedule or the module reads them
    platform: dict[str, str]  # rounding


class Mark(TypedDict):
    id: str
    conditions: Conditions


class SaveMark(Component[Mark | None]):
    """None in a run that takes no notes, and inside a step, from where no resume is exact."""

    incidental = ""
    on_save: Callable[[], str] | None = None  # has the next steps noted, and gives the id that they are noted under
    loaded: Mark | None = None

    def state_dict(self) -> Mark | None:
        if self.on_save is None or self.fit.step_before_batch is not None:
            return None
        return Mark(id=self.on_save(), conditions=conditions_of(self.trainer))

    def load_state_dict(self, state: Mark | None) -> None:
        self.loaded = state


def conditions_of(trainer: pl.Trainer) -> Conditions:
    device = trainer.strategy.root_device
    given = [group.get("lr") for optimizer in trainer.optimizers for group in optimizer.param_groups]
    rates = [float(rate) for rate in given if isinstance(rate, Real) or (torch.is_tensor(rate) and rate.numel() == 1)]
    settings = {"the number of ranks": trainer.world_size, "the device": device.type, "the learning rate": rates}
    settings |= {name: getattr(trainer, name) for name in _VALIDATION}
    platform = {"torch": str(torch.__version__), "the number of threads": str(torch.get_num_threads())}
    if device.type == "cuda":
        platform["the GPU"] = torch.cuda.get_device_name(device)
    return Conditions(
        settings={name: str(value) for name, value in settings.items()},
        limits={"max_epochs": str(trainer.max_epochs), "max_steps": str(trainer.max_steps)},
        platform=platform,
    )


def changes(before: dict[str, str], now: dict[str, str]) -> list[str]:
    return [f"{name} was {old} and is now {now[name]}" for name, old in before.items() if now.get(name, old) != old]
