"""Hooks, resolved ahead of the steps that call them. A hook that nobody overrides costs nothing."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Literal

from restrike.compat.callbacks import STOCK_BARS, all_callbacks
from restrike.compat.lightning import HOOK_NAME_ATTRIBUTE, pl

# "savers" are the checkpoint callbacks; "monitors" are those and EarlyStopping.
Group = Literal["callbacks", "savers", "non-savers", "monitors", "non-monitors", "module", "strategy"]
Owner = pl.Callback | pl.LightningModule | pl.strategies.Strategy

# Lightning's own empty hooks. Taken now, so that a hook patched onto a base class later counts as an override.
_EMPTY_HOOKS = frozenset(
    function
    for base in (pl.Callback, pl.core.hooks.ModelHooks, pl.strategies.Strategy)
    for name, function in vars(base).items()
    if name.startswith("on_") and "_model_" not in name
)
_MODULE_METHODS = frozenset(name for name, _ in inspect.getmembers(pl.LightningModule, inspect.isfunction))
_BAR_SHOWS_METRICS = ("on_train_batch_end", "on_validation_end", "on_train_epoch_end")
_NOT_PROFILED = nullcontext()


@dataclass(frozen=True, eq=False)
class Listener:
    owner: Owner
    call: Callable[..., object]


def is_override(hook: object) -> bool:
    return callable(hook) and getattr(hook, "__func__", None) not in _EMPTY_HOOKS


def only_displays(owner: object) -> bool:
    return isinstance(owner, pl.callbacks.ProgressBar | pl.callbacks.ThroughputMonitor)


def profiler_of(trainer: pl.Trainer) -> pl.profilers.Profiler:
    return trainer.profiler  # type: ignore[attr-defined]


def is_profiled(trainer: pl.Trainer) -> bool:
    return type(profiler_of(trainer)) is not pl.profilers.PassThroughProfiler


def profile(trainer: pl.Trainer, action: str) -> AbstractContextManager[object]:
    return profiler_of(trainer).profile(action) if is_profiled(trainer) else _NOT_PROFILED


class Event:
    """One hook, on each of its listeners in order. Returns what the module, or else the strategy, returned."""

    def __init__(self, trainer: pl.Trainer, name: str, *groups: Group) -> None:
        self.name = name
        self._trainer = trainer
        self._module_attributes = vars(trainer.lightning_module)  # nn.Module's __setattr__ is slow
        self._result_owner = trainer.strategy if groups == ("strategy",) else trainer.lightning_module
        self.listeners = [
            self._listener(owner, hook)
            for group in groups or ("callbacks", "module")
            for owner in self._owners(group)
            if callable(hook := getattr(owner, name)) and (is_profiled(trainer) or is_override(hook))
        ]
        self.current: Listener | None = None

    def __call__(self, *args: object, **kwargs: object) -> object:
        if not self.listeners:
            return None
        attributes, returned = self._module_attributes, None
        outer_hook = attributes[HOOK_NAME_ATTRIBUTE]
        attributes[HOOK_NAME_ATTRIBUTE] = self.name
        for listener in self.listeners:
            self.current = listener
            result = listener.call(*args, **kwargs)
            if listener.owner is self._result_owner:
                returned = result
        self.current = None
        attributes[HOOK_NAME_ATTRIBUTE] = outer_hook
        return returned

    @property
    def current_owner(self) -> Owner | None:
        return self.current.owner if self.current else None

    def names(self) -> list[str]:
        """The listeners, by names that are the same in another process."""
        return [self._name_of(listener.owner) for listener in self.listeners]

    def pending_hooks(self) -> list[str]:
        """The names of the listeners that come after the one now running."""
        return [] if self.current is None else self.names()[self.listeners.index(self.current) + 1 :]

    def only(self, names: list[str]) -> "Event":
        return self.where(lambda owner: self._name_of(owner) in names)

    def without(self, names: list[str]) -> "Event":
        return self.where(lambda owner: self._name_of(owner) not in names)

    def where(self, keep: Callable[[Owner], bool]) -> "Event":
        self.listeners = [listener for listener in self.listeners if keep(listener.owner)]
        return self

    def _owners(self, group: Group) -> Iterator[Owner]:
        if group in ("module", "strategy"):
            yield self._trainer.lightning_module if group == "module" else self._trainer.strategy
            return
        for callback in all_callbacks(self._trainer):
            saves = isinstance(callback, pl.callbacks.Checkpoint)
            monitors = saves or isinstance(callback, pl.callbacks.EarlyStopping)
            member = {"savers": saves, "non-savers": not saves, "monitors": monitors, "non-monitors": not monitors}
            if member.get(group, True):
                yield callback

    def _listener(self, owner: Owner, hook: Callable[..., object]) -> Listener:
        trainer = self._trainer
        if owner is not trainer.lightning_module and owner is not trainer.strategy:
            hook = partial(hook, trainer, trainer.lightning_module)
        if self.name in _BAR_SHOWS_METRICS and isinstance(owner, STOCK_BARS):
            hook = partial(trainer.fit_loop.logs.show_data_wait, hook)  # type: ignore[attr-defined]
        if is_profiled(trainer):
            hook = partial(_call_profiled, profiler_of(trainer), f"{self._label(owner)}.{self.name}", hook)
        return Listener(owner, hook)

    def _label(self, owner: Owner) -> str:
        """As Lightning's profilers name it."""
        if isinstance(owner, pl.Callback) and owner is not self._trainer.lightning_module:
            return f"[Callback]{owner.state_key}"
        return f"[{'Strategy' if owner is self._trainer.strategy else 'LightningModule'}]{type(owner).__name__}"

    def _name_of(self, owner: Owner) -> str:
        if owner is self._trainer.lightning_module:
            return "module"
        if not isinstance(owner, pl.Callback):
            return "strategy"
        same_key = [other for other in all_callbacks(self._trainer) if other.state_key == owner.state_key]
        return f"{owner.state_key}#{same_key.index(owner) if owner in same_key else 0}"


def with_epoch(trainer: pl.Trainer, name: str) -> Callable[..., object]:
    """Calls a hook of the module whose first argument is the epoch."""
    event = Event(trainer, name, "module")
    return lambda *arguments: event(trainer.current_epoch, *arguments)


class HookWatcher:
    """Notices that resolved hooks are out of date: the callbacks changed, or a hook was assigned to the module."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer = trainer
        self._attributes = vars(trainer.lightning_module)
        self._record()

    def changed(self) -> bool:
        """True once for each change. Any new attribute counts, as that is much quicker to see."""
        attributes = self._attributes
        if (
            len(attributes) == self._count
            and next(reversed(attributes)) is self._newest  # another may have been deleted
            and self._trainer.callbacks == self._callbacks  # type: ignore[attr-defined]
            and (not self._assigned or all(attributes.get(name) is hook for name, hook in self._assigned))
        ):
            return False
        self._record()
        return True

    def _record(self) -> None:
        self._callbacks, self._count = all_callbacks(self._trainer), len(self._attributes)
        self._newest = next(reversed(self._attributes))
        self._assigned = [(name, hook) for name, hook in self._attributes.items() if name in _MODULE_METHODS]


def _call_profiled(
    profiler: pl.profilers.Profiler, action: str, hook: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    with profiler.profile(action):
        return hook(*args, **kwargs)
