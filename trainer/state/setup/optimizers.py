"""Puts changed settings of optimizers and schedulers into effect, which loading their states would undo."""

import copy
import re
import warnings
from numbers import Number

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from restrike.compat.lightning import CheckpointDict, pl
from restrike.state.setup.description import group_name, optimizer_of
from restrike.state.setup.differences import Difference
from restrike.state.setup.values import Texts, texts_of

Group = dict[str, object]

_RATES = ("lr", "initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum")  # a schedule follows from these
_SCHEDULED = (*_RATES, "momentum", "betas")  # and may write to these


class OptimizerChanges:
    """Make it before the states are loaded, and call `apply` after."""

    def __init__(self, trainer: pl.Trainer, differences: list[Difference]) -> None:
        self._trainer, self._changed = trainer, {one.name: one for one in differences}
        self._schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        self._given_groups = [_groups_of(optimizer) for optimizer in trainer.optimizers]
        self._given_states = [copy.deepcopy(scheduler.state_dict()) for scheduler in self._schedulers]
        self._emptied: set[int] = set()  # the optimizers that start without the checkpoint's state
        self.notes: list[str] = []

    def drop_foreign_states(self, checkpoint: CheckpointDict) -> None:
        """The state of one class means nothing to another."""
        states = checkpoint["optimizer_states"]
        for number, optimizer in enumerate(self._trainer.optimizers[: len(states)]):
            regrouped = f"optimizer{number}.parameters" in self._changed and not _fits(optimizer, states[number])
            if regrouped or f"optimizer{number}" in self._changed:
                states[number] = optimizer.state_dict()
                self._emptied.add(number)
                self.notes.append(f"optimizer{number} starts with an empty state.")
        states = checkpoint["lr_schedulers"]
        for number, given in enumerate(self._given_states):
            if f"scheduler{number}" in self._changed:
                states[number : number + 1] = [copy.deepcopy(given)]
                self.notes.append(f"scheduler{number} starts from its beginning.")

    def apply(self) -> None:
        for number, optimizer in enumerate(self._trainer.optimizers):
            own = [place for place, one in enumerate(self._schedulers) if optimizer_of(self._trainer, one) == number]
            rates = []
            for place, (group, given) in enumerate(
                zip(optimizer.param_groups, self._given_groups[number], strict=False)
            ):
                if number in self._emptied:
                    group.update(copy.deepcopy(given))
                for key in (key for key in given if f"{group_name(number, place)}.{key}" in self._changed):
                    name = f"{group_name(number, place)}.{key}"
                    if key in _RATES:
                        rates.append(name)
                    elif _can_change(optimizer, key, group.get(key), given[key]):
                        group[key] = given[key]
                    else:
                        given[key] = group.get(key, given[key])
            settings = [name for name in self._changed if re.match(rf"scheduler(?:{'|'.join(map(str, own))})\.", name)]
            swapped = any(f" of optimizer{number}" in one.before + one.now for one in self._changed.values())
            if rates or settings or swapped or number in self._emptied:
                self._reschedule(number, own, rates, afresh=swapped)

    def _reschedule(self, number: int, own: list[int], rates: list[str], *, afresh: bool) -> None:
        """Give the optimizer the rates that the new set-up has at this step."""
        optimizer, given = self._trainer.optimizers[number], self._given_groups[number]
        loaded = _groups_of(optimizer)
        states = {place: copy.deepcopy(self._schedulers[place].state_dict()) for place in own}
        stepped = [place for place in own if _follows_its_count(self._schedulers[place])]
        for place, (group, wanted) in enumerate(zip(optimizer.param_groups, given, strict=False)):
            if stepped or afresh:
                for key in _SCHEDULED:
                    group.pop(key, None)
                group.update({key: copy.deepcopy(wanted[key]) for key in _SCHEDULED if key in wanted})
            elif f"{group_name(number, place)}.lr" in rates:
                _set_rate(group, wanted)
        try:
            for place in own:
                (self._step_again if place in stepped else self._set_attributes)(place)
        except (ValueError, TypeError, LookupError, ArithmeticError) as error:
            for place, state in states.items():
                self._schedulers[place].load_state_dict(state)
            given = []
            self.notes.append(f"The new schedule of optimizer{number} cannot be brought to this step: {error}")
        # Groups that were added during the run have no given rate.
        for group, settings in list(zip(optimizer.param_groups, loaded, strict=True))[len(given) :]:
            group.update(settings)

    def _step_again(self, place: int) -> None:
        scheduler = self._schedulers[place]
        assert isinstance(scheduler, LRScheduler)
        count = scheduler.last_epoch
        scheduler.load_state_dict(copy.deepcopy(self._given_states[place]))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the optimizer has not stepped
            for _ in range(count - scheduler.last_epoch):
                scheduler.step()

    def _set_attributes(self, place: int) -> None:
        scheduler, changed = self._schedulers[place], [f"{name}." for name in self._changed]
        given = self._given_states[place]
        keys = [key for key in given if any(one.startswith(f"scheduler{place}.{key.lstrip('_')}.") for one in changed)]
        scheduler.load_state_dict({**scheduler.state_dict(), **{key: given[key] for key in keys}})


def schedule_in(checkpoint: CheckpointDict) -> Texts:
    """By which to tell whether a load hook has edited the optimizers' settings or the schedulers."""
    groups = [state.get("param_groups") for state in checkpoint.get("optimizer_states", []) if isinstance(state, dict)]
    return texts_of("", [groups, checkpoint.get("lr_schedulers")])


def _groups_of(optimizer: torch.optim.Optimizer) -> list[Group]:
    groups = [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
    return copy.deepcopy(groups)


def _fits(optimizer: torch.optim.Optimizer, state: dict[str, list[dict[str, list[int]]]]) -> bool:
    saved, own = ([len(group["params"]) for group in one] for one in (state["param_groups"], optimizer.param_groups))
    return saved == own


def _follows_its_count(scheduler: object) -> bool:
    return isinstance(scheduler, LRScheduler) and not isinstance(scheduler, ReduceLROnPlateau)


def _set_rate(group: Group, given: Group) -> None:
    if group.get("initial_lr") and "initial_lr" in given:  # a scheduler of another library is part of the way along
        group["lr"] = group["lr"] * given["initial_lr"] / group["initial_lr"]  # type: ignore[operator]
        group["initial_lr"] = given["initial_lr"]
    else:
        group["lr"] = given["lr"]


def _can_change(optimizer: torch.optim.Optimizer, key: str, loaded: object, given: object) -> bool:
    """A switch such as `amsgrad`, or a first momentum, may need state that the checkpoint does not hold."""
    if key == "momentum" and not loaded and not isinstance(optimizer, torch.optim.SGD):
        return False
    if key in ("nesterov", "maximize"):
        return True
    return isinstance(given, Number | tuple | list | torch.Tensor) and not isinstance(given, bool)
