"""Names the attributes that training had changed, that later code reads, and that a resume has not brought back.

The self-check cannot see one that first matters at an epoch's end, such as a best value or an averaged model. They are
not restored, since one may stand for set-up that a new process must do again.
"""

import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from restrike.compat.lightning import pl
from restrike.data.errors import warn_resume
from restrike.data.sources import methods
from restrike.data.sources.changes import checksum
from restrike.data.sources.kinds import SCALARS, Kind, attributes_of, class_attributes, kind_of, members_of
from restrike.data.sources.parts import has_state
from restrike.plugins.tensors import local
from restrike.state import needed
from restrike.state.component import Component
from restrike.state.fit_state import FitState, Stage
from restrike.state.randomness import users_callbacks

Summary = int | dict[object, int]  # a checksum; for a dict, one for each of its first keys

_MEMBERS = 16  # that are read from each end of a collection
_BLANKS = (type(None), bool)
_NO_HELPERS = (Dataset, DataLoader, Sampler)  # the data's own state covers these
_FRAMEWORKS_OWN = {*vars(pl.LightningModule()), *vars(pl.LightningDataModule()), "state", "param_groups", "defaults"}


class LostAttributes(Component[dict[str, int]]):
    """Its state is a checksum of each such attribute, by its path."""

    incidental = ""

    def __init__(self, fit: FitState) -> None:
        super().__init__(fit)
        self._first: dict[str, Summary] = {}

    def watch(self) -> None:
        """Notes the first value of each new attribute. One that waits to be filled on first use has none yet."""
        for path, value, is_filled_later in self._watched():
            waits = is_filled_later and type(value) in _BLANKS
            if path not in self._first and not waits and (summary := self._summary(value)) != {}:
                self._first[path] = summary

    @contextmanager
    def around_train_start(self) -> Iterator[None]:
        """A number that is set there, such as the step at which this process began, is that attribute's first value."""
        before = {path: value for path, value, _ in self._watched()}
        yield
        for path, value, _ in self._watched():
            if type(value) in SCALARS and value is not before.get(path):
                self._first[path] = self._summary(value)

    def state_dict(self) -> dict[str, int]:
        self.watch()
        owners, fit = self._owners(), self.fit
        needs = _needed(owners, self._next_hook())
        runs_again = fit.stage is Stage.VALIDATION and fit.validation.event is None
        state = {}
        for path, _, value in _attributes(owners, needs.read - needs.in_validation_steps if runs_again else needs.read):
            if path in self._first and _has_changed(self._first[path], summary := self._summary(value)):
                state[path] = _checksum(summary)
        return state

    def load_state_dict(self, state: dict[str, int]) -> None:
        """There are no values to load."""

    def reshard(self, states: list[dict[str, int]]) -> dict[str, int]:
        return {}  # no rank has the values of one old rank

    def warn_if_inexact(self, state: dict[str, int]) -> None:
        if not state or self.fit.checkpoint is None or not self.fit.checkpoint.resume_data:
            return
        found = _attributes(self._owners(), {path.rpartition(".")[2] for path in state})
        if lost := [path for path, _, now in found if path in state and state[path] != _checksum(self._summary(now))]:
            warn_resume(
                f"Not restored: {', '.join(lost[:8]).replace('#0', '')}. The saved run had changed these attributes, "
                "and your code reads them, so what depends on them is not as in an unbroken run. Keep each in a buffer "
                "or in its owner's state_dict(), or save it in `on_save_checkpoint`."
            )

    def _watched(self) -> Iterator[tuple[str, object, bool]]:
        owners = self._owners()
        needs = [_needed(owners, hook) for hook in (needed.EPOCH, needed.BATCH, needed.VALIDATION)]
        for path, name, value in _attributes(owners, set().union(*(one.read for one in needs))):
            yield path, value, name in needs[0].set_after_reading

    def _next_hook(self) -> str:
        if self.fit.stage in (Stage.BETWEEN_EPOCHS, Stage.EPOCH_START, Stage.EPOCH_END):
            return needed.EPOCH
        return needed.VALIDATION if self.trainer.is_last_batch else needed.BATCH

    def _owners(self) -> dict[str, object]:
        """The module and its layers, the callbacks, the data module, the optimizers, and the helpers in those."""
        trainer, module = self.trainer, self.trainer.lightning_module
        callbacks = {name: one for name, one in users_callbacks(trainer).items() if _is_users(one)}
        others = {
            **{f"module.{name}": layer for name, layer in module.named_modules() if name},
            **{f"optimizer{number}": one for number, one in enumerate(trainer.optimizers)},
            "datamodule": getattr(trainer, "datamodule", None),
        }
        owners = [*callbacks.items(), ("module", module), *(one for one in others.items() if _is_users(one[1]))]
        seen = {id(owner) for _, owner in owners}
        for path, owner in owners:  # which grows
            for name, value in attributes_of(owner).items():
                if _is_helper(value) and _is_users(value) and id(value) not in seen and path.count(".") < 8:
                    seen.add(id(value))
                    owners.append((f"{path}.{name}", value))
        return dict(owners)

    def _summary(self, value: object) -> Summary:
        trainer = self.trainer
        saved = [*trainer.optimizers, *(config.scheduler for config in trainer.lr_scheduler_configs)]
        if any(value is one for one in saved):
            return 0
        if isinstance(value, dict):
            members = islice(dict.items(value), 2 * _MEMBERS)
            return {key: _checksum(member) for key, member in members if type(key) in SCALARS}
        return _checksum(value)


def _needed(owners: dict[str, object], first_hook: str) -> needed.Needed:
    return needed.needed_by(tuple(dict.fromkeys(map(type, owners.values()))), first_hook)


def _attributes(owners: dict[str, object], names: set[str]) -> Iterator[tuple[str, str, object]]:
    for path, owner in owners.items():
        # A layer's other attributes are mostly caches. If they are not, the self-check sees them in the next loss.
        is_layer = isinstance(owner, torch.nn.Module) and not isinstance(owner, pl.LightningModule)
        watched = names & methods.counters_of(type(owner)) if is_layer else names
        for name, value in {**class_attributes(type(owner)), **attributes_of(owner)}.items():
            if name in watched and name not in _FRAMEWORKS_OWN:
                yield f"{path}.{name}", name, value


def _is_users(value: object) -> bool:
    return not methods.is_installed(type(value)) or type(value).__module__ in ("types", "argparse")


def _is_helper(value: object) -> bool:
    return kind_of(type(value)) in (Kind.PART, Kind.HELPER) and not isinstance(value, _NO_HELPERS)


def _has_changed(first: Summary, now: Summary) -> bool:
    """A dict that has only grown is taken for a cache."""
    if isinstance(first, dict) and isinstance(now, dict):
        return any(now.get(key) != member for key, member in first.items())
    return first != now


def _checksum(value: object) -> int:
    return zlib.crc32(repr(_sample(value, 4)).encode(errors="replace"))


def _sample(value: object, depth: int) -> object:
    """Plain values that stand for `value`, at a cost that does not grow with it."""
    if type(value) in SCALARS or isinstance(value, np.number):
        return value.item() if isinstance(value, np.number) else value
    if isinstance(value, np.ndarray):
        return checksum(np.asarray(value)) if value.size and value.dtype.kind in "biufc" else None
    if isinstance(value, torch.Tensor):
        value = local(value)
        wraps_others = type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if wraps_others or torch.nn.parameter.is_lazy(value) or value.layout is not torch.strided:
            return None
        has_values = not (value.is_meta or value.is_nested or value.is_quantized) and value.numel()
        return checksum(value.detach().as_subclass(torch.Tensor)) if has_values else None
    if isinstance(value, list | tuple | deque | dict):
        members = members_of(value)
    elif isinstance(value, torch.nn.Module):
        members = [*value.parameters(), *value.buffers()]
    elif isinstance(value, torch.optim.Optimizer):
        members = members_of(getattr(value, "state", {}))
    elif _is_helper(value) and not _is_users(value) and has_state(type(value)):  # such as a scheduler
        members = [member for name, member in attributes_of(value).items() if not name.startswith("_")]
    else:
        return len(value) if type(value) is set else None
    ends = members if len(members) <= 2 * _MEMBERS else members[:_MEMBERS] + members[-_MEMBERS:]
    return len(members), [_sample(member, depth - 1) for member in ends] if depth else None
