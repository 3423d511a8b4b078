"""The running values of `self.log`, and what callbacks, loggers and the bar last saw of them."""

import functools

import torch

from restrike.compat.logger_connector import LoggedState
from restrike.compat.results import EntryState
from restrike.state.component import Component


class LoggedValues(Component[LoggedState]):
    def state_dict(self) -> LoggedState:
        return self.fit.facade.logs.state_dict()

    def load_state_dict(self, state: LoggedState) -> None:
        self.fit.facade.logs.load_state_dict(state)

    def reshard(self, states: list[LoggedState]) -> LoggedState:
        """Each partial sum goes to exactly one rank."""
        own, parts = super().reshard(states), [state["results"] for state in self.inherited(states)]
        results = {
            stage: {key: _merged(entry, [part[stage].get(key) for part in parts]) for key, entry in entries.items()}
            for stage, entries in own["results"].items()
        }
        return {**own, "results": results}


def _merged(entry: EntryState, parts: list[EntryState | None]) -> EntryState:
    sums = [(part["total"], part["weight"]) for part in parts if part is not None and part["total"] is not None]
    combine = {"max": torch.maximum, "min": torch.minimum}.get(entry["meta"]["reduction"], torch.add)
    total = functools.reduce(combine, [total for total, _ in sums]) if sums else None
    return {**entry, "total": total, "weight": sum(weight for _, weight in sums)}
